"""Loading a run directory: every stored result is listed, and a corrupt file affects no other file."""

import errno
import json
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_dataset, read_rows, save_noise_image, write_rows

import vicl
from vicl.analysis.summary import format_series_names
from vicl.core.store import Store
from vicl.engines import models
from vicl.run.submissions import Submission, get_status

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(fake, birds, out):
    defaults = {"model": fake.model, "data": birds, "shots": [0, 2], "contexts": 2, "out": out, "progress": False}
    return lambda **changes: vicl.evaluate(**defaults | changes)


def count_rows(out, column):
    return vicl.load_results(out).groupby(column).size().to_dict()


def make_other_dataset(directory):
    make_dataset(directory, pairs=12)
    for index in range(24):
        save_noise_image(directory / f"{index:02}.png", 100 + index)
    return directory


def test_directories_with_same_name_get_distinct_data_names(run, out, tmp_path):
    birds, cars = make_dataset(tmp_path / "birds" / "test", pairs=12), make_other_dataset(tmp_path / "cars" / "test")
    assert set(run(data=birds)["data"]) == {"test"} and set(run(data=cars)["data"]) == {"cars/test"}
    run(data=birds / "metadata.csv")
    assert count_rows(out, "data") == {"birds/test": 36, "cars/test": 36}
    assert not any(str(cars) in path.read_text() for path in out.rglob("*.json"))


def test_same_name_tables_stay_distinct_and_subset_joins_its_table(run, birds, out, tmp_path):
    first, second = vicl.load_data(birds), vicl.load_data(make_other_dataset(tmp_path / "other" / "birds"))
    run(data=first), run(data=second), run(data=first[first["role"] == "query"][:4], shots=0)
    assert count_rows(out, "data") == {"birds": 36, "birds (2)": 36}


def test_moved_data_directory_keeps_its_identity(run, birds, out, tmp_path):
    first = run()
    (tmp_path / "elsewhere").mkdir()
    run(data=birds.rename(tmp_path / "elsewhere" / "birds"))
    assert vicl.load_results(out).equals(first)


@pytest.mark.parametrize("smaller", [{"queries": 2}, {"contexts": 1}, {"shots": 2}])
def test_smaller_job_keeps_rows_of_larger_job(run, out, smaller):
    large = run()
    assert len(run(**smaller)) < len(large) and vicl.load_results(out).equals(large)


def test_load_results_returns_union_of_overlapping_jobs(run, out):
    run(contexts=1), run(contexts=3, queries=4)
    assert count_rows(out, ["shots", "context"]) == {(0, 0): 12, (2, 0): 12, (2, 1): 4, (2, 2): 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "column"),
    [
        ({}, {"seed": 1}, "seed"),
        ({}, {"dtype": "bfloat16"}, "precision"),
        ({}, {"frame": {"instruction": "Hi."}}, "prompt"),
        ({"frame": {"name": "a", "instruction": "Hi."}}, {"frame": {"name": "a", "instruction": "Ho."}}, "prompt"),
        ({}, {"engine_options": {"plain": True}}, "engine"),
    ],
)
def test_different_job_settings_form_distinctly_named_series(run, out, first, second, column):
    run(**first), run(**second)
    assert (
        list(count_rows(out, column).values()) == [36, 36]
        and format_series_names(vicl.load_results(out)).nunique() == 2
    )
    assert len(vicl.diagnose(vicl.load_results(out))) == 2


def test_hub_model_revisions_get_distinct_model_names(run, fake, out, tmp_path, monkeypatch):
    for letter in "ab":
        config = shutil.copytree(fake.model, tmp_path / (letter * 40)) / "config.json"
        monkeypatch.setattr(models, "_fetch_hub_config", lambda *_, config=config: config)
        run(model="lab/model")
    assert count_rows(out, "model") == {"lab/model@aaaaaaa": 36, "lab/model@bbbbbbb": 36}


@pytest.fixture
def fixed(birds):
    """The rows of `birds` with explicit roles, so that editing the data does not change the split."""
    roles = vicl.load_data(birds).set_index("id")["role"]
    rows = [row | {"role": roles[row["file_name"]]} for row in read_rows(birds)]
    write_rows(birds, rows)
    return rows


def test_changed_query_image_excludes_and_counts_only_its_rows(run, birds, fixed, out):
    before, query = run(), next(row["file_name"] for row in fixed if row["role"] == "query")
    save_noise_image(birds / query, 999)
    run(shots=0)
    after = vicl.load_results(out).query("shots > 0")
    assert after["id"].tolist() == before.query("shots > 0 and id != @query")["id"].tolist()
    assert "3 stored replies" in (summary := vicl.make_report(out).summary) and "pictures have been changed" in summary


def test_changed_demonstration_invalidates_only_its_contexts(run, birds, fixed, out):
    run()
    first, second = vicl.sample_contexts(vicl.load_data(birds), 2, n=2)
    save_noise_image(birds / next(name for name in first if name not in second), 999)
    run(shots=0)
    assert count_rows(out, ["shots", "context"]) == {(0, 0): 12, (2, 1): 12}


def test_contexts_from_before_pool_growth_get_separate_indices(run, birds, fixed, out):
    run(shots=2)
    added_rows = [
        fixed[n % 2] | {"file_name": save_noise_image(birds / f"{n}.png", n).name, "group": n, "role": "demo"}
        for n in range(50, 99)
    ]
    write_rows(birds, fixed + added_rows)
    newest, loaded = run(shots=2), vicl.load_results(out)
    assert count_rows(out, "context") == dict.fromkeys(range(4), 12) and loaded[:24].equals(newest)


def test_changed_weights_exclude_old_rows_with_warning(run, fake, out):
    run()
    Path(fake.model, "model.safetensors").write_bytes(b"trained further")
    run(shots=0)
    assert "36 stored replies" in (summary := vicl.make_report(out).summary) and "weights have changed" in summary


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", ["manifests/*", "objects/*", "format.json", "thumbnails/*", "replies/*/*/*.parquet"]
)
def test_corrupt_store_file_is_reported_skipped_and_repaired_by_rerun(run, out, pattern, caplog):
    run(max_tokens=8, shots=0, data=make_other_dataset(out.with_name("cars")))
    existing_paths = set(out.rglob("*")) - {out / "store" / "format.json"}
    run(shots=0)
    expected, paths = (
        vicl.load_results(out).drop(columns="job"),
        sorted(set(out.glob(f"store/{pattern}")) - existing_paths),
    )
    for path in paths[:2]:
        truncate_file(path)
        assert f"{path.name} is damaged" in vicl.make_report(out).summary and count_rows(out, "data")["cars"] == 12
        run(shots=0)
        caplog.clear()
        pd.testing.assert_frame_equal(vicl.load_results(out).drop(columns="job"), expected)
        assert not caplog.text
    assert paths and "is damaged" not in vicl.make_report(out).summary


def test_get_status_reports_corrupt_status_file(out):
    submissions = [Submission(name=name, out=str(out), notebook="evaluate", parameters={}) for name in "ab"]
    for submission in submissions:
        submission.write_status("waiting")
    truncate_file(submissions[0].path("json"))
    assert submissions[0].read_status() is None and [
        "a.json is damaged" in error for error in get_status(out)["error"]
    ] == [
        True,
        False,
    ]


def raise_read_only_error(*_, **__):
    raise OSError(errno.EROFS, "Read-only file system")  # permissions would not stop a test that runs as root


def test_read_only_run_directory_raises_one_line_error(run, out, monkeypatch):
    run()
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only_error)
    with pytest.raises(vicl.ViclError, match=r"\ACannot write in .*Read-only file system.*\Z"):
        vicl.make_report(out)
    assert len(vicl.load_results(out)) == 36


def test_unwritable_cache_raises_one_line_error_without_row_number(birds, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(birds / "metadata.csv" / "cache"))
    with pytest.raises(vicl.ViclError, match=r"\ACannot write in .*set VICL_CACHE.*\Z"):
        vicl.load_data(birds)


def test_format_1_store_loads_all_rows_and_accepts_new_rows(run, out):
    fixture_directory = Path(__file__).parent / "stored" / "store-1"
    shutil.unpack_archive(fixture_directory / "store.zip", out)
    before = {path: path.read_bytes() for path in out.glob("store/*/**/*.*")}
    old, expected = vicl.load_results(out), pd.read_csv(fixture_directory / "rows.csv")  # as version 0.1 loaded them
    assert json.loads((out / "store" / "format.json").read_text()) == {"format": 1}
    pd.testing.assert_frame_equal(
        *(rows[list(expected)].sort_values(list(expected), ignore_index=True) for rows in (old, expected))
    )
    assert old["label_mass"].isna().all() and set(old["precision"]) == {"float32"} and len(vicl.load_probes(out)) == 12
    masks = old.loc[old["mask"].notna(), ["condition", "mask", "mask_seed", "lens"]].drop_duplicates()
    assert masks.astype(object).fillna(0).to_numpy().tolist() == [
        ["mask-prior (logit)", "prior", 0, "logit"],
        *([f"mask-random-{seed} (logit)", "random", seed, "logit"] for seed in (1, 2)),
        ["mask-grounding (logit)", "grounding", 0, "logit"],
    ]
    run()
    assert vicl.load_results(out).query("data != 'birds'").reset_index(drop=True).equals(old)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_packed_store_loads_resumes_and_accepts_new_rows(run, fake, out):
    first = run()
    assert Store(out).pack() > 20 and sorted(path.suffix for path in out.rglob("[!.]*.*")) == [".json", ".zip"]
    assert vicl.load_results(out).equals(first) and run().equals(first) and fake.loads == 1
    extended = run(contexts=3)
    assert len(fake.requests) == len(extended) == 48 and Store(out).pack() and Store(out).pack() == 0
    assert vicl.load_results(out).equals(extended) and "damaged" not in vicl.make_report(out).summary


def test_truncated_archive_is_reported_and_repaired_by_rerun(run, out):
    run(shots=2), Store(out).pack()
    [archive] = out.glob("store/*.zip")
    run(shots=0), truncate_file(archive)
    with pytest.raises(vicl.ViclError, match=f"{archive.name} is damaged"):
        vicl.make_report(out)
    expected = run()
    assert vicl.load_results(out).equals(expected) and "damaged" not in vicl.make_report(out).summary
