import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from vicl.data import near_duplicates
from vicl.data.images import make_image_ref
from vicl.data.sources import load_data


def make_texture(seed, size=32):
    return np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)


def edit_pixels(pixels):
    return np.concatenate([pixels[:-6], make_texture(999)[:6] ^ pixels[-6:]])


def make_table(directory, images, **columns):
    paths = [directory / f"P{index:02}.png" for index in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        Image.fromarray(np.asarray(pixels)).save(path)
    return pd.DataFrame({"image": paths, "question": "Which?", "label": np.arange(len(paths)) % 2, **columns})


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    images = [image for seed in range(10) for image in (make_texture(seed), edit_pixels(make_texture(seed)))]
    return make_table(tmp_path_factory.mktemp("pairs"), images)


def list_group_members(table):
    return sorted(list(rows) for rows in table.groupby("group").indices.values())


def test_edits_are_grouped_with_base_image_in_any_row_order(pairs):
    table = load_data(pairs)
    assert list_group_members(table) == [[n, n + 1] for n in range(0, 20, 2)]
    assert table.groupby("group")["role"].nunique().max() == 1
    assert load_data(table).equals(table)
    assert load_data(pairs[::-1])[::-1].reset_index(drop=True).equals(table)


def test_resized_jpeg_copy_is_grouped_as_near_duplicate(pairs, tmp_path):
    Image.open(pairs["image"][0]).resize((200, 200), Image.Resampling.LANCZOS).save(tmp_path / "copy.jpg", quality=60)
    table = load_data(pd.concat([pairs, pairs[:1].assign(image=tmp_path / "copy.jpg")]))
    assert list_group_members(table)[0] == [0, 1, 20]


def test_explicit_groups_and_roles_override_inferred_groups(pairs):
    groups = ["a", "b", "zebra", None, *[None] * 16]
    roles = [*[None] * 4, "query", "demo", "demo", None, *[None] * 12]
    table = load_data(pairs.assign(group=groups, role=roles))
    assert list(table["group"][:4]) == ["a", "b", "zebra", "zebra"]
    assert list(table["role"][4:8]) == ["query", "demo", "demo", "demo"]
    assert load_data(table).equals(table)


def test_inferred_groups_leave_both_roles_and_labels_represented(pairs):
    assert list(load_data(pairs.assign(role=["demo", None] * 10))["role"]).count("query") == 5
    table = load_data(pairs.assign(label=["rare", "rare", *"ab" * 9]))
    assert set(table["role"][:2]) == {"query", "demo"}


def test_near_duplicate_search_skips_simple_and_grouped_images(pairs, monkeypatch):
    monkeypatch.delattr(near_duplicates, "compute_signature")
    assert load_data(pairs.assign(setting="simple"))["group"].is_unique
    assert load_data(pairs.assign(group=range(20)))["group"].is_unique


def test_signatures_are_cached_by_image_digest(pairs, tmp_path, monkeypatch):
    first = near_duplicates.compute_signature(make_image_ref(pairs["image"][0]))
    Image.open(pairs["image"][0]).save(tmp_path / "renamed.bmp")
    monkeypatch.delattr(near_duplicates, "load_image_ref")
    assert (near_duplicates.compute_signature(make_image_ref(tmp_path / "renamed.bmp")) == first).all()


def make_flat_image(index):
    return Image.new("RGB", (40, 30), (10 * index, 90, 90))


def make_shape_image(index):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).regular_polygon((256 + index % 3, 256, 120), 3 + index % 2, fill=(10 * index, 0, 90))
    return image


def make_studio_image(index):
    background = make_texture(50)
    background[10:22, 10:22] = make_texture(index, 12)
    return background


@pytest.mark.parametrize("draw", [make_flat_image, make_shape_image, make_studio_image])
def test_similar_unrelated_images_are_not_grouped(tmp_path, draw):
    assert load_data(make_table(tmp_path, [draw(index) for index in range(20)]))["group"].is_unique


def test_near_duplicate_chain_is_split_at_group_size_limit(tmp_path):
    frames = [make_texture(0)]
    for index in range(1, 40):
        frames.append(frames[-1].copy())
        frames[-1][index % 8 * 4 :][:4] = make_texture(index)[:4]
    table = load_data(make_table(tmp_path, frames))
    assert 1 < table["group"].value_counts().max() <= near_duplicates.CROWD
    assert table["role"].value_counts().min() >= 14


def test_batched_neighbor_search_bounds_batch_size_and_finds_pairs(monkeypatch):
    monkeypatch.setattr(near_duplicates, "BATCH", 32)
    rng = np.random.default_rng(0)
    layouts = rng.normal(size=(1000, 64)).repeat(2, axis=0) + rng.normal(0, 0.1, (2000, 64))
    details = rng.integers(-50, 50, (1000, 256)).repeat(2, axis=0) + rng.integers(-20, 20, (2000, 256))
    batches = list(near_duplicates._partition_candidates(np.arange(2000), layouts, rng))
    assert max(map(len, batches)) <= 32 and sorted(np.concatenate(batches)) == list(range(2000))
    nearest = near_duplicates._find_nearest_neighbors(details.astype(np.int8), layouts, 12).groupby("a")["b"].first()
    assert (nearest == nearest.index.to_numpy() ^ 1).mean() > 0.99
