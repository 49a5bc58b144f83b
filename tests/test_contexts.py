import itertools
import random
from collections import Counter

import pandas as pd
import pytest

import vicl
from vicl.icl.contexts import choose_queries, compute_shot_limit


def make_pool(sizes, role="demo"):
    rows = [
        {"id": f"{label}-{subset}-{n}", "label": label, "subset": subset, "role": role}
        for (label, subset), size in sizes.items()
        for n in range(size)
    ]
    return pd.DataFrame(rows).assign(task="t", setting="complex")


def compute_min_subset_gap(sizes, shots):
    """Return the minimum real/counterfactual count difference of any label-balanced context, by exhaustive search."""
    gaps = []
    for stratum_counts in itertools.product(*(range(size + 1) for size in sizes.values())):
        labels, gap = Counter(), 0
        for (label, subset), count in zip(sizes, stratum_counts, strict=True):
            labels[label] += count
            gap += count if subset == "real" else -count
        if sum(stratum_counts) == shots and max(labels.values()) - min(labels.values()) <= 1:
            gaps.append(abs(gap))
    return min(gaps)


@pytest.mark.parametrize("seed", range(25))
def test_sample_contexts_balances_labels_and_subsets(seed):
    rng = random.Random(seed)
    sizes = {
        (label, subset): rng.randint(1, 3)
        for label in "abcd"[: rng.randint(2, 4)]
        for subset in rng.choice([["real"], ["counterfactual"], ["real", "counterfactual"]])
    }
    data = make_pool(sizes)
    examples, shots = data.set_index("id"), rng.randint(1, compute_shot_limit(data)[0])
    for context in vicl.sample_contexts(data, shots, n=4, seed=seed):
        counts = examples.loc[context, "label"].value_counts().reindex(data["label"].unique(), fill_value=0)
        assert len(set(context)) == shots and counts.max() - counts.min() <= 1
        assert abs(2 * (examples.loc[context, "subset"] == "real").sum() - shots) == compute_min_subset_gap(
            sizes, shots
        )


def test_sample_contexts_depends_on_seed_not_row_order_or_count():
    data = make_pool({(label, subset): 6 for label in "abc" for subset in ("real", "counterfactual")})
    contexts = vicl.sample_contexts(data, 4, n=10)
    assert contexts[:3] == vicl.sample_contexts(data.sample(frac=1, random_state=0), 4, n=3)
    assert contexts != vicl.sample_contexts(data, 4, n=10, seed=1) and len(set(map(tuple, contexts))) == 10
    assert vicl.sample_contexts(data, 0, n=2) == [[], []]


def test_sample_contexts_has_no_label_bias_in_remainder_or_last_index():
    data = make_pool({(label, None): 5 for label in "abc"})
    contexts = vicl.sample_contexts(data, 4, n=300)
    remainder_counts = Counter(Counter(name[0] for name in context).most_common(1)[0][0] for context in contexts)
    last_label_counts = Counter(context[-1][0] for context in contexts)
    assert all(70 < counts[label] < 130 for counts in (remainder_counts, last_label_counts) for label in "abc")


def test_sample_contexts_exhausts_rare_label_and_rejects_excess_shots():
    data = make_pool({("common", None): 20, ("rare", None): 2})
    for context in vicl.sample_contexts(data, 8):
        assert data.set_index("id").loc[context, "label"].value_counts().to_dict() == {"common": 6, "rare": 2}
    with pytest.raises(vicl.ViclError, match="0 to 22 shots"):
        vicl.sample_contexts(data, 23)


def test_sample_contexts_rejects_multiple_tasks():
    data = make_pool({("a", None): 4})
    with pytest.raises(vicl.ViclError, match="one task and setting"):
        vicl.sample_contexts(pd.concat([data, data.assign(task="other")]), 1)


def test_choose_queries_balances_labels_and_subsets():
    data = make_pool({(label, subset): 10 for label in "abcdef" for subset in ("real", "counterfactual")}, role="query")
    selected_queries = data[data["id"].isin(choose_queries(data, 24))]
    assert set(selected_queries.groupby(["label", "subset"]).size()) == {2} and len(selected_queries) == 24
    assert len(choose_queries(data, 1000)) == len(choose_queries(data, None)) == 120
