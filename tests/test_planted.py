"""The shipped planted models, with known ground truth, through the standard engine, store and verdict."""

import sys
from importlib.resources import files
from pathlib import Path

import pytest

import vicl
from vicl.data.draw.geometric_primitives import Figure
from vicl.engines import hf
from vicl.engines.models import resolve_model
from vicl.engines.prefix_caching import FastEngine
from vicl.planted.kinds import KINDS
from vicl.planted.pictures import BLANK, Sketch
from vicl.planted.plant import Effort

pytestmark = pytest.mark.slow

VICL = Path(sys.executable).with_name("vicl")
SUBJECTS = [("tiger", "orange"), ("tiger", "pink"), ("stop", "octagon"), ("stop", "circle")]
TASKS = {"tasks": "color,shape", "max_tokens": 8, "progress": False}


def compute_accuracy(rows, *columns):
    return (rows["choice"] == rows["label"]).groupby([rows[name] for name in columns]).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_planted_model_gets_expected_verdict_on_both_tasks(kind):
    rows = vicl.evaluate(f"planted:{kind}", shots=8, queries=96, pool=36, until_verdict=True, **TASKS)
    assert list(vicl.diagnose(rows)["verdict"]) == [KINDS[kind].verdict] * 2
    rows = vicl.evaluate(f"planted:{kind}", shots=0, settings="simple", queries=48, **TASKS)
    simple = compute_accuracy(rows.query("setting == 'simple'"), "task")
    assert simple.max() < 0.35 if kind == "blind" else simple.min() > 0.9


def test_plant_is_deterministic_per_seed_and_model_runs(tmp_path, monkeypatch):
    sketches = [Sketch(BLANK.pixels - 50 * n, BLANK.meanings, *subject) for n, subject in enumerate(SUBJECTS)]
    sketches.append(Sketch(BLANK.pixels, BLANK.meanings, figures=(Figure("circle", "red", 1),)))
    monkeypatch.setattr("vicl.planted.plant.draw_sketches", lambda *_: sketches)
    directories = [
        vicl.plant("habit", tmp_path / name, seed, Effort(1, 2, 2)) for name, seed in [("a", 0), ("b", 0), ("c", 1)]
    ]
    first, same_seed, other_seed = ((directory / "model.safetensors").read_bytes() for directory in directories)
    assert first == same_seed != other_seed and "planted model" in resolve_model(directories[0], "hf").note
    assert len(vicl.evaluate(directories[0], shots=0, settings="complex", queries=2, **TASKS)) == 4


def test_planted_models_are_small_and_load_with_hf_engine():
    assert sum(path.stat().st_size for path in Path(str(files("vicl") / "assets")).glob("planted/*/*")) < 8e6
    assert isinstance(hf.load(resolve_model("planted:habit", "hf")), FastEngine)
    with pytest.raises(vicl.ViclError, match="Did you mean 'planted:habit'"):
        resolve_model("planted:habbit", "hf")


@pytest.mark.parametrize(
    ("changes", "corrected"),
    [
        (
            {
                "frame": {
                    "instruction": "Kindly study these.",
                    "demonstration": " $question => {$answer};",
                    "query": " $question",
                }
            },
            True,
        ),
        ({"condition": "vision-only"}, True),
        ({"condition": "language-prior"}, True),
        ({"condition": "blank-pictures"}, False),
        ({"condition": "caption-only"}, False),
    ],
)
def test_planted_model_responds_to_frames_and_control_conditions(changes, corrected):
    rows = vicl.evaluate("planted:habit", shots=8, contexts=2, settings="complex", queries=48, **TASKS, **changes)
    accuracy = compute_accuracy(rows, "subset")
    assert accuracy["real"] > 0.9 and (
        accuracy["counterfactual"] > 0.8 if corrected else accuracy["counterfactual"] < 0.2
    )


def test_prior_mask_raises_accuracy_and_shots_raise_grounding_attention():
    job = {"shots": 16, "contexts": 1, "settings": "complex", "queries": 24, "lens": "logit", "mask_seeds": 1}
    rows, probes = vicl.probe("planted:habit", experiment="masking", **job, **TASKS)
    accuracy = compute_accuracy(rows.query("shots == 0 and subset == 'counterfactual'"), "condition")
    assert accuracy["mask-prior (logit)"] > accuracy["mask-random-1 (logit)"] + 0.3
    attention = probes.groupby("shots")[["attention_prior", "attention_grounding"]].mean()
    assert attention["attention_grounding"][16] > attention["attention_grounding"][0]
