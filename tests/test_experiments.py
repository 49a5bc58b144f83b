"""The experiment notebooks under papermill, at their smallest size."""

import inspect
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import pytest
from kernel import count_figures, read_outputs
from typer.main import get_command

import vicl
from vicl.engines.models import resolve_model
from vicl.icl.job import Job
from vicl.mechanism.experiments import ProbeJob
from vicl.run.cli import app
from vicl.run.experiments import EXPERIMENTS
from vicl.run.worker import experiment

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[1]


def run_papermill(notebook, directory, **parameters):
    arguments = [argument for name, value in parameters.items() for argument in ("-p", name, str(value))]
    return subprocess.run(
        [BIN / "papermill", notebook, "out.ipynb", *arguments], cwd=directory, capture_output=True, text=True
    )


@pytest.mark.slow
def test_evaluate_and_figures_notebooks_run_after_nbdev_clean(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    notebook = shutil.copy(experiment("evaluate"), tmp_path)
    subprocess.run([BIN / "nbdev-clean", "--fname", notebook], cwd=tmp_path, check=True)
    minimal_parameters = {"tasks": "shape", "settings": "complex", "contexts": 1, "queries": 2, "max_tokens": 8}
    process = run_papermill(notebook, tmp_path, model="planted:habit", shots="[0,1]", out="run", **minimal_parameters)
    assert process.returncode == 0, process.stderr
    results = vicl.load_results(tmp_path / "run")
    assert (
        list(results["shots"]) == [0, 0, 1, 1]
        and set(results["model"]) == {"planted:habit"}
        and count_figures(tmp_path) == 2
    )

    zero_shot = results.query("shots == 0")
    assert list(zero_shot["choice"]) == list(zero_shot["prior_label"])

    process = run_papermill(experiment("figures"), tmp_path, out="run")
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "run" / "report.html").exists() and count_figures(tmp_path) >= 1


SIGNS = {"model": "planted:habit", "tasks": "shape", "queries": 2}
STUDY = SIGNS | {"shots": 1, "contexts": 1, "max_tokens": 4, "out": "run"}


@pytest.fixture
def run_experiment(run_notebook, tmp_path):
    """Run an experiment notebook in `tmp_path`, and return the values of its `variables`."""
    (tmp_path / "corpus.txt").write_text("There is a sign by the road.\nWe see a cloud in the sky.\n")
    return lambda name, variables, **parameters: run_notebook(experiment(name), tmp_path, variables, **parameters)


def read_displayed_text(directory):
    return str(read_outputs(directory))


@pytest.mark.slow
def test_attention_notebook_tabulates_its_probes(run_experiment, tmp_path):
    variables = ["probes", "attention.table_13a.make(run).made.numbers"]
    probes, numbers = run_experiment("attention", variables, **STUDY, lens="logit")
    assert probes.groupby("shots").size().to_dict() == {0: 2, 1: 2}
    table = numbers.query("task == 'shape'").set_index("cue")
    for cue in ("prior", "grounding"):
        expected = probes.groupby("shots")[f"attention_{cue}"].mean().tolist()
        assert table.loc[cue, ["at_0", "at_k"]].tolist() == pytest.approx(expected, rel=1e-4)
    assert "layers left out (%)" in read_displayed_text(tmp_path) and count_figures(tmp_path) == 2


@pytest.mark.slow
def test_masking_notebook_tabulates_each_mask(run_experiment, tmp_path):
    variables = ["results", "masking.table_13b.make(run).made.numbers"]
    results, numbers = run_experiment("masking", variables, **STUDY, corpus="corpus.txt", mask_seeds=1)
    masks = {f"mask-{name} (latent, own corpus)" for name in ("prior", "random-1", "grounding")}
    assert set(results["condition"]) == {"unmasked", *masks}
    table = numbers.query("task == 'shape'")
    expected = results.groupby([results["condition"].str.replace("random-1", "random"), "shots"])["p_label"].mean()
    assert table.set_index(["condition", "shots"])["p_label"].to_dict() == pytest.approx(expected.to_dict(), rel=1e-4)
    assert all(mask.replace("random-1", "random") in read_displayed_text(tmp_path) for mask in masks)


@pytest.mark.slow
def test_lenses_notebook_compares_both_lenses(run_experiment, tmp_path):
    [rows] = run_experiment("lenses", ["rows"], **SIGNS, corpus="corpus.txt")
    assert rows.groupby(["lens", "cue"]).size().tolist() == [2] * 4 and set(rows["lens"]) == {"logit", "latent"}
    assert (rows["hits"] <= rows[["found", "subject"]].min(axis=1)).all()
    assert (rows.query("lens == 'logit' and cue == 'in the picture'")["hits"] > 0).all()
    assert "on the subject (%)" in read_displayed_text(tmp_path)


@pytest.mark.slow
def test_edit_notebook_lists_calls_and_makes_none(run_experiment, tmp_path):
    calls, call_count = run_experiment("edit", ["outcome.calls", "outcome.made"], recipe="shape", max_calls=5, out="ws")
    assert call_count == 0 and len(calls) > 5 and set(calls["state"]) == {"missing"}
    assert not (tmp_path / "ws").exists() and "up to 5 of them" in read_displayed_text(tmp_path)


FEWER_SUBJECTS = """
from vicl.planted import pictures
pictures.SPECIES = dict(list(pictures.SPECIES.items())[:2])
pictures.SIGNS = list(pictures.SIGNS)[:2]
"""


@pytest.mark.slow
def test_plant_notebook_trains_and_evaluates_a_control(run_experiment, tmp_path):
    sizes = {"rounds": 1, "tower_steps": 2, "answer_steps": 2, "queries": 4, "contexts": 2}
    directory, losses, results, table = run_experiment(
        "plant", ["folder", "seeing + answering", "results", "table"], setup=FEWER_SUBJECTS, **sizes
    )
    assert len(losses) == 4 and np.isfinite(losses).all()
    assert "planted model" in resolve_model(tmp_path / directory, "hf").note and set(results["model"]) == {
        str(directory)
    }
    assert results.groupby("shots").size().to_dict() == {0: 16, 1: 32, 2: 32, 4: 32, 16: 32}
    assert table.loc["counterfactual", "Equation 1"] > 0.5 > table.loc["none", "Equation 1"]
    assert "It deserves: prior-corrected" in read_displayed_text(tmp_path)


@pytest.mark.slow
def test_linear_probe_notebook_decodes_label_that_responses_miss(run_experiment, tmp_path):
    [table] = run_experiment("linear-probe", ["table"], **STUDY | {"queries": 12, "pool": 48})
    assert table.groupby("shots")["depth"].unique().map(list).to_dict() == {0: [0, 1, 2, 3, 4], 1: [1, 2, 3, 4]}
    [probe_row] = table.query("depth == 0 and subset == 'counterfactual'").itertuples()
    assert probe_row.accuracy > 0.8 and probe_row.replies == 0 and count_figures(tmp_path) == 1


@pytest.mark.slow
def test_cure_notebook_saves_and_uses_a_cure(run_experiment, tmp_path):
    parameters = STUDY | {"shots": 2, "pool": 36, "remedies": "context"}
    answer, example = run_experiment("cure", ["answer", "example"], **parameters)
    assert answer == example["label"] != example["prior_label"]
    assert vicl.load_cure(tmp_path / "run").remedy == "context"
    assert f"the cured model says {answer}" in read_displayed_text(tmp_path)


@pytest.mark.slow
def test_recognition_notebook_scores_the_names(run_experiment, tmp_path):
    [recognition_results] = run_experiment("recognition", ["named"], **SIGNS | {"queries": 4})
    assert recognition_results["subset"].value_counts().to_dict() == {"real": 2, "counterfactual": 2}
    assert recognition_results["right"].equals(recognition_results["named"] == recognition_results["subject"])
    assert len(vicl.load_results(tmp_path / "runs" / "naming")) == 4


@pytest.mark.slow
def test_dataset_notebook_counts_the_examples(run_experiment, tmp_path):
    [examples] = run_experiment("dataset", ["examples"], tasks="shape", settings="complex", out="run")
    counts = pd.read_csv(tmp_path / "run" / "tables" / "table02_data.csv")
    assert counts[["pictures", "real", "counterfactual", "queries"]].to_numpy().tolist() == [[240, 120, 120, 120]]
    assert len(examples) == 240 and count_figures(tmp_path) == 2
    assert "octagon, diamond" in read_displayed_text(tmp_path)


@pytest.mark.slow
def test_papermill_fails_on_unknown_parameter(tmp_path):
    process = run_papermill(experiment("evaluate"), tmp_path, shot=4)
    assert process.returncode != 0 and "Unknown parameter 'shot'" in process.stderr


@pytest.mark.parametrize("notebook", sorted(experiment("evaluate").parent.glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_notebook_rejects_unknown_parameter_before_writing(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [
        "".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
    ]
    with pytest.raises(vicl.ViclError, match="Unknown parameter 'shot'"):
        exec("\n".join(cells[:2]), {"In": ["# Parameters\nshot = 4"]})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_notebook_parameters_are_job_fields(name):
    notebook_parameters = set(papermill.inspect_notebook(experiment(name)))
    assert {"model", "shots", "data", "out"} < notebook_parameters <= set(EXPERIMENTS[name].job.model_fields)


def test_job_fields_are_cli_options_and_evaluate_parameters():
    options = {argument for parameter in get_command(app).commands["run"].params for argument in parameter.opts}
    documented_fields = [name for name, field in ProbeJob.model_fields.items() if field.description]
    assert documented_fields and {f"--{name.replace('_', '-')}" for name in documented_fields} <= options
    assert set(Job.model_fields) <= set(inspect.signature(vicl.evaluate).parameters)


@pytest.mark.slow
def test_wheel_contains_notebooks_and_assets(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "figures", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assets = {str(path.relative_to(ROOT)) for path in (ROOT / "vicl" / "assets").rglob("*.*")}
    notebooks = {f"vicl/experiments/{path.name}" for path in (ROOT / "nbs" / "experiments").glob("*.ipynb")}
    assert assets and notebooks and assets | notebooks | {"vicl/data/draw/signs.py"} <= names
