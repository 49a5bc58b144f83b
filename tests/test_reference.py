"""The reference run's stored rows, and the tables and figures that are committed beside them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import vicl
from vicl.analysis.summary import summarize_results

pytestmark = pytest.mark.slow

FIGURES = Path(__file__).parents[1] / "figures"
WORDS = ["sentence", "notes"]


def test_committed_tables_and_figures_match_stored_rows(tmp_path, skip_figure_rendering):
    shutil.copytree(FIGURES / "store", tmp_path / "store")
    report = vicl.make_report(tmp_path)
    assert "unfinished" not in report.summary
    figure_bytes = sum(path.stat().st_size for path in FIGURES.glob("fig*.png"))
    assert report.path.stat().st_size + figure_bytes * 4 / 3 < 20e6  # the page embeds each figure in base64

    tables = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("tables/*.csv"))
    assert len(tables) > 20 and tables == sorted(path.relative_to(FIGURES) for path in FIGURES.glob("tables/*.csv"))
    for table in tables:  # text columns are excluded, since ties can round differently on another CPU
        actual, expected = (
            pd.read_csv(directory / table).drop(columns=WORDS, errors="ignore") for directory in (tmp_path, FIGURES)
        )
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4, obj=str(table))
    families = pd.read_csv(tmp_path / "tables" / "fig10_families.csv").query("setting == 'overall'")
    assert set(families["data"]) == {"builtin"} and families["rows"].equals(families["queries"] * families["contexts"])
    assert families["contexts"].tolist() == [1, 4, 1, 2, 2]  # the minimum over a model's settings
    assert {path.stem for path in tmp_path.glob("fig*")} == {path.stem for path in FIGURES.glob("fig*")}


def test_pooled_summary_ignores_extra_contexts_of_one_task():
    rows = vicl.load_results(FIGURES).query("condition == 'standard' and data == 'builtin' and setting == 'complex'")
    balanced = rows[rows["context"] < 2]
    unbalanced = rows[(rows["context"] < 2) | (rows["task"] == "color")]
    assert len(unbalanced) > len(balanced) and summarize_results(unbalanced, pool_tasks=True).equals(
        summarize_results(balanced, pool_tasks=True)
    )


def test_reference_run_has_expected_verdicts():
    verdicts = vicl.diagnose(vicl.load_results(FIGURES).query("data == 'builtin'"))
    verdict_rows = {
        (row.model.split("-")[1], row.task): row for row in verdicts.query("prompt == 'default'").itertuples()
    }
    color, shape, legs = verdict_rows["256M", "color"], verdict_rows["500M", "shape"], verdict_rows["500M", "counting"]
    assert color.verdict == "made-worse" and color.all_0 == 42 / 48
    assert shape.verdict == "evidence-unused" and shape.probe_0 == 1
    assert legs.leans_on_prior and "83% on ordinary pictures and 6% on unusual ones" in legs.notes


def test_verdict_and_summary_have_equal_gain_intervals():
    rows = vicl.load_results(FIGURES).query("condition == 'standard' and setting == 'complex' and task == 'shape'")
    summary = summarize_results(rows, pool_tasks=True).query("shots == 16")
    for subset, name in [("all", "gain"), ("real", "real_gain"), ("counterfactual", "counterfactual_gain")]:
        bounds = summary.loc[summary["subset"] == subset, ["choice_gain_low", "choice_gain_high"]]
        assert bounds.to_numpy().tolist() == vicl.diagnose(rows)[[f"{name}_low", f"{name}_high"]].to_numpy().tolist()


def test_attention_interval_width_scales_with_baseline():
    shifts = pd.read_csv(FIGURES / "tables" / "table13a_attention.csv")
    assert (shifts["change_high"] - shifts["change_low"] < 2 * shifts["at_0"]).all()
