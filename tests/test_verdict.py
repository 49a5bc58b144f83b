"""The verdict and the intervals, on simulated models with known ground truth."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from simulated import (
    DESERVING,
    EFFECTS,
    EVEN,
    IMPOSTORS,
    LEANING,
    SHARP,
    STUCK,
    add_probabilities,
    make_policy,
    mask_unparsed_rows,
    predict_constant,
    predict_uniformly,
    simulate_results,
)

import vicl
from vicl.analysis.bootstrap import ClusterBootstrap, estimate_difference, estimate_proportion
from vicl.analysis.calibration import score_calibrated


def count_verdicts(runs, model):
    return Counter(vicl.diagnose(model(seed))["verdict"].item() for seed in range(runs))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), list(zip(EFFECTS, [54, 45], strict=True)))
def test_diagnose_detects_paper_effect(name, least):
    verdict_counts = count_verdicts(60, EFFECTS[name])
    assert verdict_counts["prior-corrected"] >= least and verdict_counts["answer-shift"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", IMPOSTORS)
def test_diagnose_never_reports_prior_corrected_for_null_models(name):
    assert count_verdicts(20, IMPOSTORS[name])["prior-corrected"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("verdict", DESERVING)
def test_diagnose_recovers_each_simulated_verdict(verdict):
    assert count_verdicts(10, DESERVING[verdict])[verdict] >= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "verdict", ["general-gain", "capability-limited", "evidence-unused", "made-worse", "no-change"]
)
def test_diagnose_gives_subset_independent_verdicts_without_subsets(verdict):
    verdicts = pd.concat(
        vicl.diagnose(DESERVING[verdict](seed).drop(columns=["subset", "prior_label"])) for seed in range(5)
    )
    assert (verdicts["verdict"] == verdict).sum() >= 4
    assert not (verdicts["sentence"] + verdicts["notes"]).str.contains("unusual|nan").any()


def test_verdict_is_inconclusive_if_unparsed_responses_could_change_it():
    corrected = simulate_results(0, STUCK, make_policy(0.97, 0.9))
    is_zero_shot_counterfactual = (corrected["shots"] == 0) & (corrected["subset"] == "counterfactual")
    few_unparsed, most_unparsed = (
        corrected.assign(
            choice=corrected["choice"].mask(is_zero_shot_counterfactual & (is_zero_shot_counterfactual.cumsum() <= n))
        )
        for n in (5, 55)
    )
    [conclusive], [inconclusive] = (vicl.diagnose(rows).itertuples() for rows in (few_unparsed, most_unparsed))
    assert conclusive.verdict == "prior-corrected" and conclusive.unreadable == 5 / len(corrected)
    assert inconclusive.verdict == "inconclusive" and inconclusive.missing.startswith("readable replies")


def test_unparsed_response_is_not_counted_as_incorrect():
    [diagnosis] = vicl.diagnose(mask_unparsed_rows(simulate_results(0, SHARP, SHARP), 0, 0.5)).itertuples()
    assert diagnosis.counterfactual_0 > 0.9 and "unreadable" in diagnosis.notes


def test_diagnose_reports_proportion_of_prior_answers():
    rows = simulate_results(0, LEANING, SHARP)
    counterfactual_rows, [diagnosis] = rows.query("subset == 'counterfactual'"), vicl.diagnose(rows).itertuples()
    proportions = (
        (counterfactual_rows["choice"] == counterfactual_rows["prior_label"])
        .groupby(counterfactual_rows["shots"])
        .mean()
    )
    assert [diagnosis.follows_prior_0, diagnosis.follows_prior_k] == pytest.approx(
        list(proportions)
    ) and f"{proportions[0]:.0%}" in diagnosis.notes


def test_calibration_weights_labels_equally_and_excludes_query_group():
    rows = add_probabilities(
        simulate_results(0, predict_constant, predict_constant, pairs=9, contexts=2), 0, sight=1
    ).sample(frac=0.8, random_state=0)
    rows, expected = rows.reset_index(drop=True), []
    log_probabilities = np.log(pd.DataFrame(rows["probabilities"].tolist()))
    for row in rows.itertuples():
        other_groups = (rows["shots"] == row.shots) & (rows["context"] == row.context) & (rows["group"] != row.group)
        bias = log_probabilities[other_groups].groupby(rows["label"]).mean().mean()
        expected.append((log_probabilities.loc[row.Index] - bias).idxmax() == row.label)
    assert list(score_calibrated(rows)) == expected and 0 < np.mean(expected) < 1


def test_diagnose_assesses_capability_in_simple_setting():
    complex_rows, chance_level_rows = (
        simulate_results(0, STUCK, STUCK),
        simulate_results(1, predict_uniformly, predict_uniformly, setting="simple").assign(subset=None),
    )
    [complex_only], [with_simple] = (
        vicl.diagnose(rows).to_dict("records") for rows in (complex_rows, pd.concat([complex_rows, chance_level_rows]))
    )
    assert complex_only["verdict"] == "prior-persists" and "Capability untested" in complex_only["notes"]
    assert with_simple["verdict"] == "capability-limited" and "untested" not in with_simple["notes"]


def test_diagnose_notes_accuracy_drop_with_grounded_verdict():
    accurate_policy = make_policy(0.98, 0.97)
    degraded, unchanged = (
        vicl.diagnose(simulate_results(0, accurate_policy, few_shot_policy)).iloc[0]
        for few_shot_policy in (make_policy(0.6, 0.6), accurate_policy)
    )
    assert degraded["verdict"] == unchanged["verdict"] == "grounded"
    assert "Examples make it worse" in degraded["notes"] and "worse" not in unchanged["notes"]


def test_diagnose_reports_gain_due_to_answer_format():
    policy = make_policy(0.89, 0.5, steady=1, mood=0)
    [diagnosis] = vicl.diagnose(simulate_results(0, policy, policy, brackets=(0, 1))).to_dict("records")
    assert (
        diagnosis["paper_gain"]
        == pytest.approx(diagnosis["counterfactual_k"])
        == pytest.approx(diagnosis["format_gain"])
    )
    points = f"{100 * diagnosis['paper_gain']:.0f}"
    assert (
        diagnosis["counterfactual_gain"] == pytest.approx(0)
        and f"+{points} points, {points} of them only" in diagnosis["notes"]
    )


@pytest.mark.parametrize(
    ("keep", "missing"),
    [
        ("shots > 0", "zero-shot rows"),
        ("shots == 0", "rows with demonstrations"),
        ("(shots == 0) == (group < '3')", "the same queries"),
        ("group in ['0', '1', '2', '3']", "more queries: 4 independent ones are too few"),
        ("group < '2'", "more queries: about"),
    ],
)
def test_inconclusive_verdict_names_missing_data(keep, missing):
    [diagnosis] = vicl.diagnose(simulate_results(0, EVEN, EVEN).query(keep)).to_dict("records")
    assert (
        diagnosis["verdict"] == "inconclusive"
        and diagnosis["missing"].startswith(missing)
        and missing in diagnosis["sentence"]
    )


def test_inconclusive_verdict_requests_more_contexts():
    rows = simulate_results(0, EVEN, make_policy(0.55, 0.55, habit=0), pairs=300)
    [one_context], [ten_contexts] = (
        vicl.diagnose(selected_rows).itertuples() for selected_rows in (rows.query("context == 0"), rows)
    )
    assert one_context.missing.startswith("more contexts") and ten_contexts.verdict == "made-worse"


def test_diagnose_prefers_16_shots_and_separates_controls_and_series():
    rows = simulate_results(0, STUCK, make_policy(0.97, 0.9))
    worse = simulate_results(0, STUCK, predict_uniformly)
    extra_rows = [
        worse.query("shots > 0").assign(shots=32),
        worse.assign(condition="shuffled-labels"),
        worse.assign(model="other"),
    ]
    assert list(vicl.diagnose(pd.concat([rows, *extra_rows]))["verdict"]) == ["prior-corrected", "answer-shift"]
    assert vicl.diagnose(rows.replace({"shots": {16: 8}}))["shots"].item() == 8


def test_diagnose_accepts_numeric_labels_and_missing_prior():
    rows, label_indices = simulate_results(0, STUCK, make_policy(0.97, 0.9)), dict(zip("abcdef", range(6), strict=True))
    numeric_rows = rows.assign(
        label=rows["label"].map(label_indices), choice=rows["choice"].map(label_indices).astype(float), prior_label=None
    )
    assert vicl.diagnose(numeric_rows)["verdict"].item() == "prior-corrected"
    minimal_rows = rows[["model", "shots", "id", "label", "choice"]].assign(label=rows["label"].str.upper())
    assert vicl.diagnose(minimal_rows)["verdict"].item() == "general-gain"
    with pytest.raises(vicl.ViclError, match="shots is 'many'"):
        vicl.diagnose(minimal_rows.assign(shots="many"))
    with pytest.raises(vicl.ViclError, match="choice"):
        vicl.diagnose(rows.drop(columns="choice"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steady", "mood", "contexts"), [(0.9, 0.1, 10), (0.6, 0.6, 10), (0.6, 0.45, 1), (0.6, 0.45, 2), (0.6, 0.45, 3)]
)
def test_bootstrap_intervals_have_95_percent_coverage(steady, mood, contexts):
    covered, runs = Counter(), 300
    for seed in range(runs):
        rows = simulate_results(
            seed, make_policy(0.89, 0.5, steady, mood=0), make_policy(0.89, 0.7, steady, mood), contexts=contexts
        ).query("subset == 'counterfactual'")
        bootstrap, is_correct = ClusterBootstrap(rows), rows["correct"].to_numpy()
        is_zero_shot, is_few_shot = bootstrap.shots == 0, bootstrap.shots > 0
        estimates = {
            0.5: estimate_proportion(bootstrap.mean(is_correct, is_zero_shot)),
            0.7: estimate_proportion(bootstrap.mean(is_correct, is_few_shot)),
        }
        estimates[0.2] = estimate_difference(bootstrap.estimate_change(is_correct, is_zero_shot, is_few_shot))
        covered.update(truth for truth, estimate in estimates.items() if estimate.low <= truth <= estimate.high)
    print({truth: count / runs for truth, count in covered.items()})
    assert all(0.92 <= covered[truth] / runs <= 0.99 for truth in (0.5, 0.7, 0.2))
