"""Linear probes: on planted models with known behaviour, in the store, and in the verdict."""

import numpy as np
import pytest
from helpers import read_rows, write_rows
from simulated import STUCK, make_policy, predict_uniformly, simulate_results

import vicl
from vicl.engines.models import ModelSpec

COLORS = {"tasks": "color", "settings": "complex", "queries": 48, "max_tokens": 6, "progress": False}
SMALL = {"shots": 2, "max_tokens": 2, "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["habit", "stubborn", "blind"])
def test_linear_probe_decodes_label_except_in_blind_model(kind, tmp_path):
    probe_table = vicl.linear_probe(f"planted:{kind}", out=tmp_path, shots=2, pool=60, **COLORS)
    assert probe_table.groupby("shots")["depth"].unique().map(list).to_dict() == {0: [0, 1, 2, 3, 4], 2: [1, 2, 3, 4]}
    counterfactual, real = (probe_table[probe_table["subset"] == subset] for subset in ("counterfactual", "real"))
    assert counterfactual["accuracy"].max() < 0.4 if kind == "blind" else counterfactual["accuracy"].iloc[0] > 0.9
    assert (
        real["accuracy"].iloc[0] > 0.7
        and probe_table["shuffled"].max() < 0.35
        and counterfactual["replies"].iloc[0] == 0
    )
    [diagnosis] = vicl.diagnose(tmp_path).itertuples()
    assert "A failed probe is weak evidence" in diagnosis.notes if kind == "blind" else diagnosis.probe_0 > 0.9


def test_linear_probe_rescores_query_labels_and_refits_on_pool_labels(tiny, birds, tmp_path, monkeypatch):
    rows = [row | {"role": "demo" if index < 16 else "query"} for index, row in enumerate(read_rows(birds))]
    first = vicl.linear_probe(tiny(), write_rows(birds, rows), tmp_path, **SMALL).query("subset == 'all'")
    monkeypatch.setattr(ModelSpec, "load", lambda *_: pytest.fail("loaded", pytrace=False))

    swapped = [row | {"label": 5 - int(row["label"])} for row in rows]
    relabelled_table = vicl.linear_probe(tiny(), write_rows(birds, rows[:16] + swapped[16:]), tmp_path, **SMALL)
    assert np.allclose(relabelled_table.query("subset == 'all'")["accuracy"], 1 - first["accuracy"])
    with pytest.raises(pytest.fail.Exception, match="loaded"):
        vicl.linear_probe(tiny(), write_rows(birds, swapped[:1] + rows[1:]), tmp_path, **SMALL | {"shots": 0})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3.5", "gemma-4-e4b"])
def test_linear_probe_responses_match_evaluate(kind, tiny, birds):
    options = SMALL | {"shots": [0, 2], "contexts": 1, "seed": 3}
    vicl.linear_probe(tiny(kind), birds, birds / "run", **options)
    probe_results, evaluate_results = vicl.load_results(birds / "run"), vicl.evaluate(tiny(kind), birds, **options)
    assert list(probe_results["reply"]) == list(evaluate_results["reply"]) and np.allclose(
        probe_results["p_label"], evaluate_results["p_label"], atol=1e-5
    )
    assert (
        probe_results["probe_choice"].notna().equals(probe_results["shots"] == 0)
        and evaluate_results["probe_choice"].isna().all()
    )


def test_diagnose_includes_probe_when_engine_supports_it(tiny, birds):
    options = SMALL | {"contexts": 1, "until_verdict": True}
    assert vicl.diagnose(vicl.evaluate(tiny(), birds, **options))["probe_0"].notna().all()
    assert vicl.diagnose(vicl.evaluate(lambda messages: "{2}", birds, **options))["probe_0"].isna().all()


def test_linear_probe_rejects_callable_model_and_small_pool(tiny, birds):
    with pytest.raises(vicl.ViclError, match="reads a network's states"):
        vicl.linear_probe(lambda messages: "{2}", birds, **SMALL)
    with pytest.raises(vicl.ViclError, match="five groups"):
        vicl.linear_probe(tiny(), birds, pool=4, **SMALL)


def add_probe_choices(rows, real, counterfactual):
    """Add `probe_choice`, correct at the given rate for each subset and otherwise an invalid label."""
    probe_accuracy = np.where(rows["subset"] == "real", real, counterfactual)
    is_correct = np.random.default_rng(0).random(len(rows)) < probe_accuracy
    return rows.assign(probe_choice=rows["label"].where(is_correct, "z").where(rows["shots"] == 0))


@pytest.mark.parametrize(
    ("model", "real", "odd", "verdict", "words"),
    [
        (predict_uniformly, 0.95, 0.95, "evidence-unused", "a linear probe reads 9"),
        (predict_uniformly, 0.2, 0.2, "capability-limited", "weak evidence"),
        (predict_uniformly, 1, 0, "capability-limited", "weak evidence"),  # the probe predicts the prior label
        (predict_uniformly, 0, 1, "no-change", "0% on ordinary ones"),  # the probe only avoids the prior label
        (STUCK, 1, 1, "prior-persists", "there to be read"),
        (
            make_policy(0.75, 0.75, mood=0),
            0.75,
            0.75,
            "no-change",
            "A linear probe",
        ),  # the probe is no more accurate than the responses
    ],
)
def test_verdict_uses_probe_accuracy(model, real, odd, verdict, words):
    [diagnosis] = vicl.diagnose(add_probe_choices(simulate_results(0, model, model, pairs=240), real, odd)).itertuples()
    assert diagnosis.verdict == verdict and words in diagnosis.sentence + diagnosis.notes


def test_probe_with_inconclusive_interval_is_not_reported_as_failed():
    [diagnosis] = vicl.diagnose(
        add_probe_choices(simulate_results(0, predict_uniformly, predict_uniformly, pairs=30), 0.7, 0.95)
    ).itertuples()
    assert diagnosis.real_probe_0_low < 0.6 < diagnosis.real_probe_0 and diagnosis.verdict != "evidence-unused"
    assert "not clearly above 60%" in diagnosis.notes and "failed" not in diagnosis.notes


def test_capability_limited_notes_state_whether_probe_ran():
    rows = simulate_results(0, predict_uniformly, predict_uniformly, pairs=240)
    [unprobed], [failed] = (
        vicl.diagnose(results).itertuples() for results in (rows, add_probe_choices(rows, 0.2, 0.2))
    )
    assert unprobed.verdict == failed.verdict == "capability-limited"
    assert "No linear probe" in unprobed.notes and "No linear probe" not in failed.notes
