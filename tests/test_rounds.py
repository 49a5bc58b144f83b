"""`vicl diagnose`: early stopping reaches the full grid's verdict from a fraction of its responses."""

import re

import numpy as np
import pytest
from simulated import DESERVING, EFFECTS, IMPOSTORS, compute_early_and_full_verdicts, simulate_results
from test_run import invoke_command

import vicl
from vicl.analysis.early_stopping import assign_rounds
from vicl.run.submissions import get_status

SMALL = {"shots": [0, 2], "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DESERVING, *IMPOSTORS])
def test_early_stopping_keeps_verdict_of_model_without_effect(name):
    for seed in range(2):
        early, full, _ = compute_early_and_full_verdicts((DESERVING | IMPOSTORS)[name], seed)
        assert early == full != "prior-corrected"


@pytest.mark.slow
@pytest.mark.parametrize("name", EFFECTS)
def test_early_stopping_detects_paper_effect_from_few_rows(name):
    early, full, proportions = zip(
        *(compute_early_and_full_verdicts(EFFECTS[name], seed) for seed in range(20)), strict=True
    )
    assert np.equal(early, full).sum() >= 17  # the stopping rule allows 5% to differ
    assert early.count("prior-corrected") >= 14
    assert np.mean(proportions) < 1 / 3


@pytest.mark.parametrize("contexts", [1, 2, 3, 10, 25])
def test_assign_rounds_covers_grid_and_keeps_groups_together(contexts):
    grid = simulate_results(0, *[lambda rng, label, *_: label] * 2, contexts=contexts)
    grid = grid.assign(round=assign_rounds(grid))
    assert ((grid["round"] == 0) == (grid["shots"] == 0)).all()
    assert (grid.groupby(["group", "shots", "context"])["round"].nunique() == 1).all()
    first_round = grid[grid["round"] == 1]
    assert set(first_round["id"].value_counts()) == {min(contexts, max(2, contexts // 5))}
    assert (
        first_round["context"].nunique() == contexts
        and np.ptp(first_round["context"].value_counts()) <= 0.5 * len(first_round) / contexts
    )


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_early_stopping_rows_are_reused_by_full_run(fake, birds, tmp_path):
    early = vicl.evaluate(fake.model, birds, out=tmp_path, until_verdict=True, **SMALL)
    assert len(fake.requests) == len(early) and fake.loads == 1
    assert vicl.evaluate(fake.model, birds, out=tmp_path, until_verdict=True, **SMALL).equals(early)
    assert fake.loads == 1
    full = vicl.evaluate(fake.model, birds, out=tmp_path, **SMALL)
    assert len(early) < len(full) == len(fake.requests) == 12 * 11
    assert vicl.evaluate(fake.model, birds, out=tmp_path, until_verdict=True, **SMALL).equals(full)
    assert "vicl diagnose" not in vicl.make_report(tmp_path).path.read_text()


def test_interrupted_early_stopping_resumes_to_same_rows(fake, birds, tmp_path):
    uninterrupted, respond = vicl.evaluate(fake.model, birds, until_verdict=True, **SMALL), fake.reply
    fake.requests.clear()
    fake.reply = lambda request: respond(request) if len(fake.requests) < 22 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        vicl.evaluate(fake.model, birds, out=tmp_path, until_verdict=True, **SMALL)
    fake.reply = respond
    resumed = vicl.evaluate(fake.model, birds, out=tmp_path, until_verdict=True, **SMALL)
    assert resumed.drop(columns="job").equals(uninterrupted.drop(columns="job"))


def test_early_stopping_rejects_control_condition(fake, birds):
    with pytest.raises(vicl.ViclError, match="a control gets no verdict"):
        vicl.evaluate(fake.model, birds, condition="shuffled-labels", until_verdict=True, **SMALL)


@pytest.mark.slow
def test_diagnose_command_prints_verdicts_and_writes_complete_report(tmp_path):
    models = ["--model=planted:habit", "--model=planted:grounded"]
    result = invoke_command(
        "diagnose",
        *models,
        "--tasks=shape",
        "--shots=4",
        "--queries=48",
        "--pool=24",
        "--max-tokens=6",
        "--out",
        tmp_path,
    )
    assert result.exit_code == 0, result.stderr
    assert re.search(r"habit +prior-corrected", result.stdout) and re.search(r"grounded +grounded", result.stdout)
    assert "unfinished" not in (page := (tmp_path / "report.html").read_text()) and "would add" in page
    assert "Planted models are controls" in result.stdout and "Planted models are controls" in page
    jobs = get_status(tmp_path)
    assert set(jobs["state"]) == {"done"} and jobs["stored"].equals(jobs["wanted"])
    assert jobs["stored"].sum() - 2 * 48 <= 2 * 2 * 48 * 11 / 5  # excluding the linear probe rows
