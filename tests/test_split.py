import numpy as np
import pandas as pd
import pytest
from helpers import read_rows, save_noise_image, write_rows

from vicl.core.errors import ViclError
from vicl.data.sources import load_data
from vicl.data.split import assign_roles, join_groups


def make_examples(groups, labels, roles=None):
    columns = {"group": [f"g{group}" for group in groups], "label": [str(label) for label in labels]}
    return pd.DataFrame(columns | {"subset": None, "role": roles}).astype("str")


def count_query_surplus(rows):
    return pd.Series(np.where(np.array(assign_roles(rows)) == "query", 1, -1)).groupby(rows["label"]).sum()


@pytest.mark.parametrize("seed", range(20))
def test_assign_roles_keeps_groups_and_roles_in_any_row_order(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 60, 150)
    preassigned_roles = {group: str(rng.choice(["query", "demo"])) for group in range(seed % 10)}
    rows = make_examples(
        groups, rng.integers(0, rng.integers(2, 7), 150), [preassigned_roles.get(group) for group in groups]
    )
    roles = pd.Series(assign_roles(rows))
    assert roles.groupby(groups).nunique().max() == 1
    assert (roles == rows["role"])[rows["role"].notna()].all()
    assert count_query_surplus(rows).abs().max() <= 2
    shuffled = rows.sample(frac=1, random_state=seed)
    assert assign_roles(shuffled) == list(roles[shuffled.index])
    assert assign_roles(rows.assign(role=roles)) == list(roles)


@pytest.mark.parametrize("seed", range(10))
def test_assign_roles_halves_singletons_with_remainder_as_query(seed):
    rng = np.random.default_rng(seed)
    rows = make_examples(range(101), rng.integers(0, 9, 101))
    assert count_query_surplus(rows).to_dict() == (rows["label"].value_counts() % 2).to_dict()


def test_assign_roles_balances_many_labels_and_group_types():
    rows = make_examples(np.arange(9000) // 3, np.random.default_rng(0).integers(0, 200, 9000))
    assert count_query_surplus(rows).abs().max() <= 3


def test_assign_roles_compensates_for_preassigned_roles():
    assert count_query_surplus(make_examples(range(6000), [0] * 6000, ["demo"] * 2900 + [None] * 3100)).tolist() == [0]


def test_join_groups_merges_transitively_by_shared_image():
    assert join_groups(list("ccbbad"), list("122334")) == list("aaaaad")


def test_duplicates_and_edits_of_one_image_get_same_role(birds):
    rows = read_rows(birds)
    copies = [
        rows[2 * n] | {"file_name": save_noise_image(birds / f"copy{n}.bmp", 2 * n).name, "group": f"copy {n}"}
        for n in range(12)
    ]
    edits = [rows[2 * n + 1] | {"file_name": save_noise_image(birds / f"edit{n}.png", 100 + n).name} for n in range(12)]
    role = load_data(write_rows(birds, rows + copies + edits)).set_index("id")["role"]
    for n in range(12):
        assert role[[f"{2 * n:02}.png", f"{2 * n + 1:02}.png", f"copy{n}.bmp", f"edit{n}.png"]].nunique() == 1
    assert role.value_counts().tolist() == [24, 24]


def test_load_data_rejects_group_with_conflicting_roles(birds):
    rows = read_rows(birds)
    rows[0]["role"], rows[1]["role"] = "query", "demo"
    with pytest.raises(ViclError, match="Row 3: This is a demo, but row 2"):
        load_data(write_rows(birds, rows))
