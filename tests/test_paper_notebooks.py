"""The paper's notebooks under papermill, on a small planted sweep. Their numbers are recomputed from the rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kernel import count_figures
from PIL import Image
from test_paper import EXHIBITS

import vicl
from vicl.run.sweep import expand_sweep, read_sweep

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("nbs/paper/*.ipynb"))


def run_small_sweep(out):
    overrides = {"queries": 12, "contexts": 1, "lens": "logit", "mask_seeds": 1, "out": str(out)}
    for submission in expand_sweep(read_sweep("planted"), overrides | {"models": ["planted:habit", "planted:blind"]})[
        1
    ]:
        job = submission.job
        parameters = job.model_dump() | {"shots": sorted({0, 16} & set(job.shots)), "progress": False}
        if job.data == "builtin-expanded":
            data = vicl.load_data("builtin", "shape", "complex")  # a stand-in, which saves rendering the added images
            data.attrs["name"] = job.data
            parameters |= {"data": data, "tasks": "shape"}
        if submission.notebook == "evaluate":
            vicl.evaluate(**parameters)
        elif submission.notebook == "linear-probe":
            vicl.linear_probe(**parameters | {"pool": 36})
        else:
            vicl.probe(experiment=submission.notebook, **parameters)


def assert_every_exhibit_is_saved(out):
    saved = {path.stem for path in [*out.glob("*.png"), *out.glob("tables/*.csv")]}
    beyond_color_and_shape = {"fig07a_gains_by_leg_count", "fig07b_gains_at_high_counts", "fig12_thinking"}
    without_rows = {"beside_the_paper", "other_conditions", "attention_on_other_tasks"}
    assert set(EXHIBITS) - saved == beyond_color_and_shape | without_rows
    for path in out.glob("*.png"):
        pixels = np.asarray(Image.open(path).convert("L"))
        assert (pixels < 240).mean() > 0.01, f"{path.name} is blank"


def compare_accuracies(results, table):
    """Assert that each summary row has the accuracies of its result rows. Return the number of summary rows."""
    summary_rows = table[table["setting"] != "overall"]
    for summary_row in summary_rows.itertuples():
        keys = {
            name: getattr(summary_row, name) for name in ("model", "data", "condition", "decoding", "setting", "shots")
        }
        rows = results[
            (results[list(keys)] == pd.Series(keys)).all(axis=1) & results["task"].isin(summary_row.task.split(", "))
        ]
        rows = rows if summary_row.subset == "all" else rows[rows["subset"] == summary_row.subset]
        parsed_rows = rows.dropna(subset="choice")
        expected = len(rows), rows["correct"].mean(), (parsed_rows["choice"] == parsed_rows["label"]).mean()
        assert (summary_row.rows, summary_row.score, summary_row.choice) == pytest.approx(
            expected, abs=1e-5, nan_ok=True
        ), summary_row
    return len(summary_rows)


def test_paper_notebook_outputs_match_stored_rows(run_notebook, tmp_path):
    run_small_sweep(out := tmp_path / "run")
    displayed_count = 0
    for notebook in NOTEBOOKS:
        run_notebook(notebook, tmp_path, out="run")
        displayed_count += count_figures(tmp_path)
    assert displayed_count >= len(list(out.glob("*.png"))) == 12
    assert_every_exhibit_is_saved(out)

    results, tables = vicl.load_results(out), {path.stem: pd.read_csv(path) for path in out.glob("tables/*.csv")}
    summary_columns = {"condition", "setting", "task", "subset", "rows", "score", "choice"}
    summaries = {name: table for name, table in tables.items() if summary_columns <= set(table)}
    assert len(summaries) == 10 and all(compare_accuracies(results, table) for table in summaries.values())

    curves = tables["fig04a_real_vs_counterfactual"].query("data == 'builtin' and subset == 'counterfactual'")
    accuracy = curves.set_index(["model", "shots"])["choice"]
    assert (
        accuracy["planted:habit", 0] < 0.2 < 0.8 < accuracy["planted:habit", 16] and accuracy["planted:blind", 16] < 0.4
    )
    probes = (
        tables["linear_probes"].query("depth == 0 and subset == 'counterfactual'").groupby("model")["accuracy"].mean()
    )
    assert probes["planted:habit"] > probes["planted:blind"] + 0.4
    masked = tables["table13b_masking"].query("shots == 0").groupby("condition")["p_label"].mean()
    assert masked["mask-prior (logit)"] > masked["unmasked"] + 0.2
