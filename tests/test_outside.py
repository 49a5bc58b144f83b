"""Importing results that other tools produced."""

import json

import pandas as pd
import pytest
from simulated import make_policy, simulate_results
from typer.testing import CliRunner

import vicl
from vicl.run.cli import app


@pytest.fixture(scope="module")
def rows():
    return simulate_results(0, make_policy(0.9, 0.3), make_policy(0.9, 0.8), contexts=4)


def test_load_results_round_trips_dataframe_csv_and_parquet(birds, fake, tmp_path):
    expected = vicl.evaluate(fake.model, birds, shots=[0, 2], contexts=2, progress=False)
    expected.to_csv(tmp_path / "own.csv")
    expected.to_parquet(tmp_path / "own.parquet")
    for source in (expected, tmp_path / "own.csv", tmp_path / "own.parquet"):
        pd.testing.assert_frame_equal(vicl.load_results(source).fillna({"thought": ""}), expected)


def test_report_needs_only_five_columns(rows, tmp_path):
    minimal_rows = rows[["model", "shots", "id", "label"]].assign(reply="It is {" + rows["choice"] + "}")
    minimal_rows.to_csv(tmp_path / "few.csv", sep=";", index=False, encoding="utf-8-sig")
    result = CliRunner().invoke(app, ["report", str(tmp_path / "few.csv")])
    assert "general-gain" in result.output and "name no context" in result.output
    assert (tmp_path / "few-report" / "report.html").exists()
    assert list(vicl.load_results(minimal_rows)["correct"]) == list(rows["choice"] == rows["label"])


@pytest.mark.usefixtures("skip_figure_rendering")
def test_make_report_does_not_overwrite_another_run(rows, birds, fake, tmp_path):
    vicl.evaluate(fake.model, birds, shots=0, out=tmp_path / "run", progress=False)
    with pytest.raises(vicl.ViclError, match="holds another run"):
        vicl.make_report(rows, out=tmp_path / "run")
    with pytest.raises(vicl.ViclError, match="Give a path"):
        vicl.make_report(rows)
    assert vicl.make_report(tmp_path / "run", tmp_path / "elsewhere").path.parent.name == "elsewhere"


@pytest.mark.usefixtures("skip_figure_rendering")
def test_load_results_imports_paper_output_format(rows, tmp_path):
    for shots, shot_rows in rows.groupby("shots"):
        directory = tmp_path / f"formal_icl_scale/visual-reasoning/color_identification/M/npl40_complex/shots_{shots}"
        records = [
            {"image_id": row.id, "task": "color_identification", "split": "complex", "ground_truth": row.label}
            | {"n_shots": shots, "demo_set_idx": row.context, "predicted_label": row.choice}
            | {
                "correct": row.choice == row.label,
                "distribution": {name: 0.1 + 0.4 * (name == row.choice) for name in "abcdef"},
            }
            | {"expected_bias": row.prior_label, "alignment": "original" if row.subset == "real" else "perturbed"}
            for row in shot_rows.itertuples()
        ]
        directory.mkdir(parents=True)
        (directory / "results.jsonl").write_text("\n".join(map(json.dumps, records)))
        (directory / "summary.json").write_text(json.dumps({"label_order": list("abcdef")}))
    results = vicl.load_results(tmp_path)
    for column in ("shots", "context", "id", "label", "choice", "prior_label", "subset"):
        assert list(results[column]) == list(rows[column])
    assert list(results["p_label"] == 0.5) == list(rows["choice"] == rows["label"])
    assert vicl.make_report(tmp_path / "formal_icl_scale").summary.startswith("M on color: prior-corrected")
    (directory / "results.jsonl").write_text('{"image_id": "a"')
    with pytest.raises(vicl.ViclError, match=r"Cannot read .*shots_16"):
        vicl.diagnose(tmp_path)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("model,shots,id,label\nm,0,a,2", "are missing the columns reply or choice"),
        ("model,shots,id,label,reply\nm,0,a,2,Well, {2}", "row 2 has 6 cells"),
        ('model,shots,id,label,reply\nm,0,a,2,"{2}\nm,0,b,3,{3}\nm,0,c,3,{3}', "misplaced or unclosed"),
        ("model,shots,id,label,choice\nm,few,a,2,2", "Row 2: the shots is 'few'"),
        ("model,shots,id,label,choice\nm,0,a,,2", "Row 2: the label is empty"),
        ("model,shots,id,label,choice\nm,0,a,2,2\nm,0,a,3,2", "has several labels"),
        ("model,shots,id,label,choice,prior_lable\nm,0,a,2,2,2", "looks like 'prior_label'"),
        (
            "model,shots,id,label,choice,prompt\n" + "".join(f"m,0,{n},2,2,Is it {n}?\n" for n in range(30)),
            "Rename yours",
        ),
    ],
)
def test_load_results_rejects_malformed_csv(tmp_path, lines, message):
    (tmp_path / "rows.csv").write_text(lines)
    with pytest.raises(vicl.ViclError, match=message):
        vicl.load_results(tmp_path / "rows.csv")


def load_one_cell(directory, header, cell):
    path = directory / "results.csv"
    path.write_text(f"model;shots;id;label;reply;{header}\nm;0;a;2;{{2}};{cell}\n", encoding="utf-8")
    return vicl.load_results(path).iloc[0]


@pytest.mark.parametrize(
    ("header", "cell", "column", "expected"),
    [
        ("p_label", "0,844", "p_label", 0.844),
        ("p_label", "\uff10\uff0e\uff18", "p_label", 0.8),
        ("P Label", "0.844", "p_label", 0.844),
        ("p-prior", "84,4 %", "p_prior", 0.844),
        ("Label Mass", "8,44E-01", "label_mass", 0.844),
        ("Chance", "1,000", "chance", 1),
        ("Prompt Tokens", "1,234", "prompt_tokens", 1234),
        ("cached_tokens", "1.234", "cached_tokens", 1234),
        ("cached_tokens", "1234.0", "cached_tokens", 1234),
        ("Mask Seed", "2,0", "mask_seed", 2),
        ("Follow Up", "{3}", "follow_up", "{3}"),
    ],
)
def test_load_results_parses_spreadsheet_formats(tmp_path, header, cell, column, expected):
    assert load_one_cell(tmp_path, header, cell)[column] == pytest.approx(expected)


@pytest.mark.parametrize(("header", "cell"), [("p_label", "84.4"), ("p_label", "high"), ("prompt_tokens", "1,5")])
def test_load_results_rejects_invalid_number(tmp_path, header, cell):
    with pytest.raises(vicl.ViclError, match=f"Row 2: the {header} is '{cell}'"):
        load_one_cell(tmp_path, header, cell)
