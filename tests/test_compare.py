"""Paired differences, on simulated models with known accuracy."""

import numpy as np
import pandas as pd
import pytest
from simulated import make_policy, simulate_results

import vicl
from vicl.analysis.compare import estimate_paired_difference
from vicl.paper.comparisons import describe_prompt_robustness, find_comparable_series


def simulate_two_models(seed, lead=0.0, contexts=10, pairs=60, **policy_options):
    """Simulate two models on the same images, with the same per-image difficulty for both."""
    rng = np.random.default_rng(seed + 10**6)

    def make_model(rate):
        return lambda _, *arguments: make_policy(rate, rate, **policy_options)(rng, *arguments)

    return [simulate_results(seed, make_model(rate), make_model(rate), pairs, contexts) for rate in (0.6 + lead, 0.6)]


def measure_rejection_rate(runs, shots=16, **options):
    """Return the proportion of `runs` with a significant difference (p < 0.05)."""
    result_pairs = (simulate_two_models(seed, **options) for seed in range(runs))
    differences = pd.DataFrame(
        estimate_paired_difference(*(rows[rows["shots"] == shots] for rows in result_pair))
        for result_pair in result_pairs
    )
    assert (differences["p_value"] < 0.05).equals(
        (differences["difference_low"] > 0) | (differences["difference_high"] < 0)
    )
    return (differences["p_value"] < 0.05).mean()


@pytest.mark.slow
def test_paired_difference_has_nominal_false_positive_rate_and_power():
    assert 0.02 <= measure_rejection_rate(200, shots=0, contexts=1, mood=0) <= 0.085
    assert 0.015 <= measure_rejection_rate(200) <= 0.085
    assert measure_rejection_rate(30, lead=0.1) > 0.8


def test_compare_subtracts_b_from_a_on_shared_queries():
    a, b = simulate_two_models(0, lead=0.2)
    b = b[b["id"].astype(int) < 50].sample(frac=1, random_state=0)
    differences, compute_accuracy = (
        vicl.compare(a, b.assign(model="other")),
        lambda rows: (rows["choice"] == rows["label"]).mean(),
    )
    assert list(differences["shots"]) == [0, 16] and set(differences["queries"]) == {50}
    few_shot_rows = [rows[(rows["shots"] == 16) & rows["id"].isin(b["id"])] for rows in (a, b)]
    assert differences["difference"][1] == pytest.approx(
        compute_accuracy(few_shot_rows[0]) - compute_accuracy(few_shot_rows[1])
    )
    assert vicl.compare(b, a)["difference"][1] == pytest.approx(-differences["difference"][1])
    [gain] = vicl.compare(a[a["shots"] == 16], a[a["shots"] == 0])["difference"]
    assert gain == pytest.approx(compute_accuracy(a[a["shots"] == 16]) - compute_accuracy(a[a["shots"] == 0]))
    self_comparison = vicl.compare(a, a, by="subset")
    assert (
        len(self_comparison) == 4
        and set(self_comparison["p_value"]) == {1}
        and (self_comparison["difference_high"] > 0).all()
    )
    with pytest.raises(vicl.ViclError, match="share no query"):
        vicl.compare(a, b.assign(id="x" + b["id"]))


def test_report_pairs_comparable_series_and_describes_prompt_effect():
    corrected_results, persistent_results = (
        simulate_results(0, make_policy(0.9, 0.3), make_policy(0.9, 0.8)),
        simulate_results(0, make_policy(0.9, 0.3), make_policy(0.9, 0.3)),
    )
    cases = [
        ("m", "default", corrected_results),
        ("m", "chat", persistent_results),
        ("n", "default", corrected_results),
        ("n", "chat", corrected_results),
    ]
    rows = vicl.load_results(pd.concat(rows.assign(model=model, prompt=prompt) for model, prompt, rows in cases))
    series = rows.drop_duplicates(["model", "prompt"]).reset_index(drop=True)
    assert set(find_comparable_series(series)) == {("model", 2, 0), ("model", 3, 1), ("prompt", 1, 0), ("prompt", 3, 2)}
    assert describe_prompt_robustness(vicl.diagnose(rows)) == [
        "The verdict holds under every prompt (default, chat) in 1 of 2 cases.",
        "It depends on the prompt for m on t: prior-corrected under default; prior-persists under chat.",
    ]
