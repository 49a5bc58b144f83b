"""Expected tables and figures for fixed responses."""

from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest

import vicl
from vicl.analysis.run import Run
from vicl.icl.series import SERIES
from vicl.paper import answers, attention, controls, counterfactuals, masking, published, scaling
from vicl.report.page import SECTIONS, list_exhibits

DEFAULT_SERIES = dict(zip(SERIES, ["m", "d", "default", "standard", "hf", "float32", "greedy", False, 0], strict=True))


def make_rows(*contexts, shots=16, **changes):
    """Make one row per letter: R is correct, r is correct without braces, w is incorrect. Half the queries are real."""
    records = [
        {
            "context": context,
            "id": str(n),
            "group": str(n),
            "subset": "real" if n < len(letters) / 2 else "counterfactual",
        }
        | {"correct": letter == "R", "choice": "2" if letter == "w" else "3", "answer": None if letter == "r" else "x"}
        for context, letters in enumerate(contexts)
        for n, letter in enumerate(letters)
    ]
    constant_columns = {
        "task": "color",
        "setting": "complex",
        "label": "3",
        "prior_label": "2",
        "status": "ok",
        "picture": "",
    }
    constant_columns |= {"mask": None, "lens": None, "probabilities": None}
    return pd.DataFrame(records).assign(
        **DEFAULT_SERIES | constant_columns | {"shots": shots, "chance": 0.5, "p_label": 0.5, "p_prior": 0.5} | changes
    )


def make_run(*tables):
    return Run(pd.concat(tables, ignore_index=True))


def make_output(exhibit, run):
    return exhibit.make(run).made


STANDARD = make_rows("Rrww", shots=0), make_rows("RRRw", "RwRw")


def test_table_7_reports_scores_and_gains():
    [record] = make_output(scaling.table_7, make_run(*STANDARD)).table.to_dict("records")
    assert (record["paper's score, 0 shots"], record["paper's score, k shots"]) == ("25.0", "62.5 ± 17.7")
    assert record["gain in paper's score"].startswith("+37.5") and record["gain in choice"].startswith("+12.5")
    assert record["no brackets"] == "25.0 to 0.0"


def test_table_1_is_a_micro_average():
    larger_task = make_rows("wwwwwwww", shots=0, task="shape"), make_rows("RRRRRRRR", "RRRRRRRR", task="shape")
    [record] = make_output(scaling.table_1, make_run(*STANDARD, *larger_task)).numbers.to_dict("records")
    assert (record["score_0"], record["score"]) == (pytest.approx(1 / 12), pytest.approx(21 / 24))


def test_error_reductions_match_published_values():
    def encode_outcomes(real, counterfactual):
        return "".join("R" * correct_count + "w" * (1000 - correct_count) for correct_count in (real, counterfactual))

    table = make_output(
        counterfactuals.error_reductions,
        make_run(make_rows(encode_outcomes(917, 700), shots=0), make_rows(encode_outcomes(879, 967))),
    ).table
    assert list(table["paper's score, errors removed"]) == ["-45.8", "+89.0"]


def test_table_8_reports_agreement_between_models():
    other = make_rows("wRRw", shots=0, model="n"), make_rows("RwwR", "Rwww", model="n")
    numbers = make_output(answers.table_8, make_run(*STANDARD, *other)).numbers.set_index(["by", "subset", "shots"])
    proportion_columns = ["both right", "first only", "second only", "both wrong", "agree"]
    assert numbers.loc[("choice", "counterfactual", 16), proportion_columns].tolist() == [0, 0.5, 0.25, 0.25, 0.25]
    assert numbers.loc[("paper's score", "real", 0), proportion_columns].tolist() == [0, 0.5, 0.5, 0, 0]
    assert set(numbers["first"]) == {"m on d"}


def test_control_uses_baseline_with_same_contexts_and_decoding():
    blank, sampled = make_rows("Rwww", condition="blank-pictures"), make_rows("wwww", decoding="T=1")
    numbers = make_output(controls.table_10c, make_run(*STANDARD, blank, sampled)).numbers
    assert numbers[["condition", "shots", "choice"]].to_numpy().tolist() == [
        ["standard", 0, 0.5],
        ["standard", 16, 0.75],
        ["blank-pictures", 16, 0.25],
    ]
    assert numbers.iloc[2][["choice_from_zero", "choice_from_same"]].tolist() == [-0.25, -0.5]


def make_probes(shots, prior, **changes):
    records = pd.DataFrame(
        {"id": list("0123"), "group": list("0123"), "attention_prior": prior, "mask_prior": [[1, 2]] * 3 + [[]]}
    )
    constant_columns = {
        "task": "color",
        "setting": "complex",
        "lens": "latent",
        "context": 0,
        "shots": shots,
        "tokens": 4,
        "layers": 2,
    }
    constant_columns |= {
        "attention_grounding": None,
        "attention_other": 0.25,
        "layers_grounding": 0,
        "layers_other": 2,
        "matched": True,
    }
    return records.assign(
        **DEFAULT_SERIES | constant_columns | changes, layers_prior=[2, 2, 1, 0], mask_grounding=[[]] * 4
    )


def test_table_13_reports_attention_and_masking_changes():
    masked = [("prior", "", "RRRw"), ("random", "-1", "Rwww"), ("random", "-2", "RRww")]
    run = make_run(
        make_rows("RRww", shots=0, condition="unmasked"),
        *(
            make_rows(outcomes, shots=0, condition=f"mask-{m}{n} (latent)", mask=m, lens="latent")
            for m, n, outcomes in masked
        ),
    )
    run.probes = pd.concat(
        [make_probes(0, [0.3, 0.2, 0.4, None]), make_probes(16, [0.1, 0.2, 0.3, None])], ignore_index=True
    )
    prior, grounding, _ = make_output(attention.table_13a, run).table.to_dict("records")
    assert (prior["0 shots"], prior["k shots"], prior["layers left out (%)"]) == ("300.00", "200.00", "37.5")
    assert prior["change"].startswith("-100.00") and prior["rests on"] == "6 tokens in 3 pictures: too few to trust"
    assert grounding["change"] == grounding["0 shots"] == ""
    assert make_output(masking.table_13b, run).numbers.set_index("mask")["choice_from_zero"][
        ["prior", "random"]
    ].tolist() == [
        0.25,
        -0.125,
    ]


def test_published_comparison_requires_paper_checkpoint_and_data():
    name = "Qwen/Qwen3-VL-32B-Instruct"
    assert make_output(published.beside_the_paper, make_run(*(table.assign(model=name) for table in STANDARD))) is None
    assert (
        make_output(published.beside_the_paper, make_run(*(table.assign(data="paper") for table in STANDARD))) is None
    )
    table = make_output(
        published.beside_the_paper, make_run(*(table.assign(model=name, data="paper") for table in STANDARD))
    ).table
    assert table[["table", "shots", "the paper's", "ours"]].to_numpy().tolist() == [
        ["7", 0, 80.8, 25],
        ["7", 16, 92.3, 62.5],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        make_rows("Rw", shots=0),
        make_rows("Rw", "wR"),
        make_rows("Rw", condition="vision-only"),
        pd.concat(STANDARD).assign(subset=None, prior_label=None),
        pd.concat(STANDARD).assign(setting="simple", subset=None),
        pd.concat(STANDARD).query("subset == 'counterfactual'").assign(task="counting", p_label=float("nan")),
    ],
    ids=["zero-shot only", "no zero-shot", "a control only", "no subsets", "simple only", "no real pictures"],
)
def test_every_exhibit_handles_partial_run(part):
    partial_run = make_run(part.astype(dict.fromkeys(["subset", "prior_label", "answer", "mask", "lens"], "str")))
    first, *others = [exhibit.make(partial_run) for section in SECTIONS for exhibit in list_exhibits(section)]
    assert first.made.figure and any(exhibit.needs for exhibit in others if not exhibit.made)


@pytest.mark.slow
def test_make_report_removes_figure_of_superseded_rows(fake, birds, tmp_path):
    for shots in ([0, 2], [0]):
        Path(fake.model, "model.safetensors").write_text(f"the weights for {shots}")
        vicl.evaluate(fake.model, birds, shots, 1, tmp_path, progress=False)
        page = vicl.make_report(tmp_path).path.read_text()
        assert (tmp_path / "fig04b_gains_by_task.png").exists() == (2 in shots) == ('id="fig04b' in page)


def test_other_conditions_compares_new_condition_with_baseline():
    run = make_run(*STANDARD, make_rows("Rwww", condition="upside-down"), make_rows("RRRR", condition="vision-only"))
    numbers = make_output(controls.other_conditions, run).numbers
    assert list(numbers["condition"]) == ["standard", "standard", "upside-down"]
    assert numbers["choice_from_same"].iloc[-1] == -0.5


def test_figure_respects_rcparams_and_embeds_truetype_fonts(tmp_path):
    with mpl.rc_context({"font.size": 15, "axes.grid": True, "axes.prop_cycle": mpl.cycler(color=["#123456"])}):
        output = make_output(scaling.figure_3, make_run(*STANDARD, *(table.assign(model="n") for table in STANDARD)))
        output.save(tmp_path, "figure")
    [axes] = output.figure.axes
    assert axes.title.get_fontsize() == axes.xaxis.label.get_fontsize() == 15
    assert axes.lines[0].get_color() == "#123456" and not axes.spines["top"].get_visible()
    assert b"/FontFile2" in (pdf := (tmp_path / "figure.pdf").read_bytes()) and b"/Type3" not in pdf


def test_figure_title_flags_planted_model():
    for model, has_warning in [("planted:habit", True), ("m", False)]:
        figure = make_output(
            counterfactuals.figure_4a, make_run(*(table.assign(model=model) for table in STANDARD))
        ).figure
        assert ("no evidence for the paper" in figure.get_suptitle()) == has_warning


def test_figure_11_pairs_shuffled_labels_with_same_model():
    simple = [table.assign(model="n", setting="simple") for table in STANDARD]
    shuffled = make_rows("Rwww", condition="shuffled-labels"), simple[1].assign(condition="shuffled-labels")
    numbers = make_output(
        controls.figure_11, make_run(*STANDARD, *(table.assign(model="n") for table in STANDARD), *simple, *shuffled)
    ).numbers
    assert set(zip(numbers["model"], numbers["setting"], strict=True)) == {("m", "complex"), ("n", "simple")}
