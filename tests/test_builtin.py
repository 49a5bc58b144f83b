"""Invariants of every built-in dataset. The `test_draw_*` files check each dataset's labels against its pixels."""

import contextlib
import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image

import vicl
from vicl.core.cache import get_cache_directory
from vicl.data import builtin
from vicl.data.builtin import BUILTIN_PARTS, read_builtin
from vicl.data.draw import canvas
from vicl.data.tasks import TASKS
from vicl.icl.contexts import compute_shot_limit

SIZES = {("counting", "simple"): 320, ("counting", "no-prior"): 320, ("counting", "complex"): 200}
SIZES |= {("counting", "high-count"): 450}
REAL = {"counting": 60, "color": 120, "shape": 120, "direction": 160, "spatial": 160}
COUNTS = {"simple": range(1, 9), "no-prior": range(1, 9), "complex": range(1, 6), "high-count": range(8, 17)}


def list_rows(task, setting, expanded=False):
    return read_builtin([(task, setting)], expanded, paint=False)


def assert_split_in_half(rows):
    role_counts = pd.crosstab([rows["label"], rows["subset"].fillna("")], rows["role"])
    assert (role_counts["query"] == role_counts["demo"]).all()
    assert rows["id"].is_unique and rows.groupby("group")["role"].nunique().max() == 1


@pytest.mark.parametrize(("task", "setting"), BUILTIN_PARTS)
def test_builtin_dataset_has_expected_size_labels_and_split(task, setting):
    rows = list_rows(task, setting)
    labels = [str(n) for n in COUNTS[setting]] if task == "counting" else TASKS[task].labels
    assert rows["label"].value_counts().to_dict() == dict.fromkeys(
        labels, SIZES.get((task, setting), 240) / len(labels)
    )
    assert_split_in_half(rows)
    assert compute_shot_limit(rows)[0] >= 32 and not rows["question"].str.contains("[{}]").any()


@pytest.mark.parametrize("task", TASKS)
def test_complex_dataset_pairs_counterfactual_with_real_image(task):
    rows, expanded_rows = list_rows(task, "complex"), list_rows(task, "complex", expanded=True)
    assert (rows["subset"] == "real").sum() == REAL[task] and len(expanded_rows) == 400
    assert list(expanded_rows["id"][: len(rows)]) == list(rows["id"]) and set(expanded_rows["subset"][len(rows) :]) == {
        "counterfactual"
    }
    assert_split_in_half(expanded_rows)
    assert ((expanded_rows["subset"] == "real").groupby(expanded_rows["group"]).sum() == 1).all()
    for row in expanded_rows.itertuples():
        assert row.prior_cues and row.grounding_cues and row.label not in row.caption.lower().strip(".").split()
    last_index = len(rows) - 1
    assert rows["paint"][last_index]().tobytes() == expanded_rows["paint"][last_index]().tobytes()


def test_leg_count_label_does_not_determine_subset():
    rows = list_rows("counting", "complex")
    assert pd.crosstab(rows["label"], rows["subset"]).loc[["2", "4"]].to_numpy().tolist() == [[10, 30], [10, 30]]


@pytest.mark.slow
def test_builtin_pixels_match_released_hashes():
    """Stored rows are keyed by pixels. Another process, with other libraries, wrote these hashes."""
    expected = json.loads((Path(__file__).parent / "stored" / "builtin-pixels.json").read_bytes())
    drawings = read_builtin(BUILTIN_PARTS, expanded=True, paint=False).set_index("id")["paint"]
    actual = {name: hashlib.sha256(drawings[name]().tobytes()).hexdigest()[:16] for name in expected}
    assert actual == expected and len(expected) > 30


@pytest.mark.slow
def test_load_data_renders_only_requested_images_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    data = vicl.load_data("builtin", "color", "simple")
    modification_times = {path: path.stat().st_mtime_ns for path in get_cache_directory("pictures").rglob("*.png")}
    assert set(map(str, modification_times)) == set(data["image"]) and len(data) == 240
    assert vicl.load_data("builtin", "color", "simple").equals(data)
    assert all(path.stat().st_mtime_ns == modification_time for path, modification_time in modification_times.items())


def test_render_missing_images_splits_work_between_concurrent_jobs(tmp_path):
    render_calls, barrier = [], threading.Barrier(2)

    def paint():
        render_calls.append(1)
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(timeout=1)  # both threads select an image before either saves one
        return Image.new("RGB", (1, 1))

    render_targets = [(SimpleNamespace(paint=paint), tmp_path / f"{number}.png") for number in range(200)]
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(builtin.render_missing_images, [render_targets] * 2))
    assert len(list(tmp_path.glob("*.png"))) == 200 and len(render_calls) < 250


def test_renderer_change_selects_new_cache_directory(tmp_path, monkeypatch):
    copied_directory = shutil.copytree(Path(canvas.__file__).parent, tmp_path / "draw")
    monkeypatch.setattr(canvas, "__file__", str(copied_directory / "canvas.py"))
    monkeypatch.setattr(builtin, "hash_rendering_code", builtin.hash_rendering_code.__wrapped__)
    original_path = list_rows("shape", "complex")["image"][0]
    assert list_rows("shape", "complex")["image"][0] == original_path
    with (copied_directory / "scenes.py").open("a") as source:
        source.write("SKY = 'green'\n")
    assert list_rows("shape", "complex")["image"][0] != original_path
