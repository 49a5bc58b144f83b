"""Result tables of simulated models, for tests only."""

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

import vicl
from vicl.analysis.early_stopping import assign_rounds, select_next_round
from vicl.analysis.verdict import compute_verdicts

LABELS = np.array(list("abcdef"))


def simulate_results(
    seed, zero_shot_policy, few_shot_policy, pairs=60, contexts=10, setting="complex", brackets=(1, 1)
):
    """Simulate image pairs at 0 and 16 shots. Each policy maps (rng, label, prior, image difficulty) to choices."""
    rng = np.random.default_rng(seed)
    prior = np.repeat(np.arange(pairs) % 6, 2)
    label = (prior + np.tile([0, 1], pairs) * (1 + np.repeat(np.arange(pairs) // 6 % 5, 2))) % 6
    difficulty, blocks = rng.normal(size=2 * pairs), []
    for shots, context in [(0, 0), *((16, context) for context in range(contexts))]:
        choice = (few_shot_policy if shots else zero_shot_policy)(rng, label, prior, difficulty)
        blocks.append(
            [
                np.full(2 * pairs, shots),
                np.full(2 * pairs, context),
                choice,
                rng.random(2 * pairs) < brackets[shots > 0],
            ]
        )
    shots, context, choice, bracketed = (np.concatenate(column) for column in zip(*blocks, strict=True))
    label, prior, image_index = (np.tile(values, 1 + contexts) for values in (label, prior, np.arange(2 * pairs)))
    rows = {"model": "m", "condition": "standard", "shots": shots, "context": context, "task": "t", "setting": setting}
    rows |= {
        "id": image_index.astype(str),
        "group": (image_index // 2).astype(str),
        "label": LABELS[label],
        "choice": LABELS[choice],
    }
    rows |= {"prior_label": LABELS[prior], "subset": np.where(label == prior, "real", "counterfactual")}
    return pd.DataFrame(rows | {"correct": bracketed & (choice == label)})


def make_policy(real_accuracy, counterfactual_accuracy, steady=0.7, mood=0.15, habit=0.85):
    """Return a policy with the given accuracies on real and counterfactual images.

    `steady` and `mood` weight the per-image and per-context noise. `habit` is the probability that an error on a
    counterfactual image is the prior label.
    """

    def sample_choices(rng, label, prior, difficulty):
        noise = (
            steady * difficulty + mood * rng.normal() + np.sqrt(1 - steady**2 - mood**2) * rng.normal(size=len(label))
        )
        other = (label + rng.integers(1, 6, len(label))) % 6
        wrong = np.where((label != prior) & (rng.random(len(label)) < habit), prior, other)
        return np.where(noise < ndtri(np.where(label == prior, real_accuracy, counterfactual_accuracy)), label, wrong)

    return sample_choices


def predict_constant(rng, label, prior, difficulty):
    return np.full(len(label), 3)


def predict_one_label_per_context(rng, label, prior, difficulty):
    return np.full(len(label), rng.integers(6))


def predict_uniformly(rng, label, prior, difficulty):
    return rng.integers(6, size=len(label))


def predict_non_prior(rng, label, prior, difficulty):
    return (prior + rng.integers(1, 6, len(label))) % 6


def add_probabilities(rows, seed, sight):
    """Add label probabilities with a logit bias of 9 for the label "d" and of `sight` for the true label."""
    rng = np.random.default_rng(seed)
    logits = (
        rng.normal(size=(len(rows), 6)) + sight * (rows["label"].to_numpy()[:, None] == LABELS) + 9 * (LABELS == "d")
    )
    probabilities = softmax(logits, axis=1)
    argmax_labels = LABELS[probabilities.argmax(axis=1)]
    return rows.assign(
        probabilities=[dict(zip(LABELS, row, strict=True)) for row in probabilities.tolist()], choice=argmax_labels
    )


def mask_unparsed_rows(rows, seed, proportion):
    """Simulate a server that changes only its format: a proportion of its zero-shot non-prior answers is unparsed."""
    is_non_prior = (rows["shots"] == 0) & (rows["choice"] != rows["prior_label"])
    is_unparsed = is_non_prior & (np.random.default_rng(seed).random(len(rows)) < proportion)
    return rows.assign(choice=rows["choice"].mask(is_unparsed), correct=rows["correct"] & (rows["shots"] > 0))


LEANING, STUCK, SHARP = (
    make_policy(0.89, 0.5, mood=0),
    make_policy(0.97, 0.02, mood=0, habit=1),
    make_policy(0.98, 0.97),
)
EVEN = make_policy(0.7, 0.7, habit=0)


def make_simulator(zero_shot_policy, few_shot_policy, **options):
    return lambda seed: simulate_results(seed, zero_shot_policy, few_shot_policy, **options)


def simulate_incapable_model(seed):
    simple = simulate_results(seed + 10**6, predict_uniformly, predict_uniformly, setting="simple").assign(
        subset=None, prior_label=None
    )
    return add_probabilities(
        pd.concat([simulate_results(seed, predict_constant, predict_constant), simple]), seed, sight=0
    )


def add_simple_setting(rows, seed):
    """Add rows with high accuracy in the simple setting, unless `rows` already has that setting."""
    if "simple" in set(rows["setting"]):
        return rows.reset_index(drop=True)
    simple = simulate_results(seed + 10**6, SHARP, SHARP, setting="simple").assign(subset=None, prior_label=None)
    return pd.concat([rows, simple], ignore_index=True)


def simulate_early_stopping(all_rows):
    """Return the rows of a result table that `vicl diagnose` would have requested."""
    rounds = [
        pd.Series(assign_rounds(setting_rows), setting_rows.index) for _, setting_rows in all_rows.groupby("setting")
    ]
    grid = all_rows.assign(round=pd.concat(rounds), stored=False)
    while len(requested_index := select_next_round(grid, all_rows[grid["stored"]], "complex")):
        grid.loc[requested_index, "stored"] = True
    return all_rows[grid["stored"]]


def compute_early_and_full_verdicts(model, seed):
    """Return the verdict with early stopping, that of the full grid, and the proportion of rows that the first used."""
    all_rows = vicl.load_results(add_simple_setting(model(seed), seed))
    requested_rows = simulate_early_stopping(all_rows)
    early, full = (compute_verdicts(rows)["verdict"].item() for rows in (requested_rows, all_rows))
    return early, full, len(requested_rows) / len(all_rows)


# Each model is a function from a seed to a result table.
EFFECTS = {
    "each picture has its own difficulty": make_simulator(LEANING, make_policy(0.89, 0.77)),
    "every row is independent": make_simulator(
        make_policy(0.89, 0.5, steady=0, mood=0), make_policy(0.89, 0.77, steady=0)
    ),
}
IMPOSTORS = {
    "does not change": make_simulator(LEANING, make_policy(0.89, 0.5)),
    "only learns the brackets": make_simulator(LEANING, make_policy(0.89, 0.5), brackets=(0.3, 1)),
    "a server that is right, and only changes its format": lambda seed: mask_unparsed_rows(
        simulate_results(seed, SHARP, SHARP), seed, 0.9
    ),
    "a server that leans, and only changes its format": lambda seed: mask_unparsed_rows(
        simulate_results(seed, LEANING, LEANING), seed, 0.6
    ),
    "one answer always": make_simulator(STUCK, predict_constant),
    "one answer a context": make_simulator(STUCK, predict_one_label_per_context),
    "guesses": make_simulator(STUCK, predict_uniformly),
    "only avoids the usual answer": make_simulator(STUCK, predict_non_prior),
    "does not change, in one moody context": make_simulator(LEANING, make_policy(0.89, 0.5, mood=0.45), contexts=1),
}
DESERVING = {
    "grounded": make_simulator(SHARP, SHARP),
    "general-gain": make_simulator(make_policy(0.4, 0.4, habit=0), make_policy(0.75, 0.75, habit=0)),
    "answer-shift": make_simulator(STUCK, predict_non_prior),
    "capability-limited": simulate_incapable_model,
    "prior-persists": make_simulator(STUCK, STUCK),
    "evidence-unused": lambda seed: add_probabilities(
        simulate_results(seed, predict_constant, predict_constant), seed, sight=2.7
    ),
    "made-worse": make_simulator(EVEN, make_policy(0.45, 0.45, habit=0)),
    "no-change": make_simulator(
        make_policy(0.7, 0.7, 0.99, mood=0, habit=0), make_policy(0.7, 0.7, 0.99, mood=0.03, habit=0)
    ),
}
