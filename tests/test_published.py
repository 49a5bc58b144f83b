import shutil
import sys

import datasets
import pytest
from published import BIASED, CONFIGS, FORMAT, PAPER, STRESS_TEST, make_image, make_paper_rows, write_all, write_arrow

from vicl.core.cache import get_cache_directory
from vicl.core.errors import ViclError
from vicl.data.cue_extraction import extract_cues
from vicl.data.export import export_data
from vicl.data.sources import load_data
from vicl.icl.data_validation import check_data
from vicl.run.runner import plan_all
from vicl.run.sweep import expand_sweep, read_sweep


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("published"))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def hub(copies, monkeypatch):
    monkeypatch.chdir(copies)
    return copies


def test_hub_and_arrow_sources_load_equal_tables(hub):
    table = load_data("paper")
    assert table.equals(load_data(hub / "arrow")) and load_data(table).equals(table)
    assert table.attrs["name"] == "paper" and table["id"].is_unique
    assert table.groupby(["task", "setting"]).size().tolist() == [8] * 15
    assert set(table["question"]) == {question + FORMAT for question, *_ in CONFIGS.values()}
    non_complex_rows = table[table["setting"] != "complex"]
    assert non_complex_rows[["subset", "prior_label", "caption"]].isna().all(axis=None)

    rows = table[table["setting"] == "complex"]
    assert (rows.groupby("group")["subset"].agg(tuple) == ("real", "counterfactual")).all()
    assert rows.groupby("group")["role"].nunique().max() == 1
    columns = ["task", "label", "prior_label", "prior_cues", "grounding_cues", "caption"]
    assert rows["prior_cues"].isna().groupby(rows["task"], sort=False).sum().tolist() == [2, 2, 2, 0, 0]
    assert rows.loc[rows["subset"] == "counterfactual", columns].dropna().drop_duplicates().to_numpy().tolist() == [
        ["counting", "5", "4", "giraffe", "leg", "A giraffe."],
        ["color", "green", "pink", "flamingo", "green", "A flamingo."],
        ["shape", "circle", "octagon", "stop", "circle", "A stop sign."],
        ["direction", "up", "left", "horse", "up", "A horse."],
        ["spatial", "top", "left", "armchair, mug", "top", "An armchair and a mug."],
    ]


def test_load_data_reads_local_stress_test_files(hub):
    assert load_data(hub / "visual_reasoning_stresstest").groupby("task").size().tolist() == [3] * 5


def plan_paper_sweep(**options):
    jobs = expand_sweep(read_sweep("paper"), {"shots": [0, 2], "contexts": 1, "lens": "logit", **options})[1]
    return jobs, plan_all(jobs, gpu=True, offline=True)


@pytest.mark.slow
def test_paper_sweep_plans_all_jobs_and_counts_queries_without_cues(hub):
    jobs, plans = plan_paper_sweep()
    assert len(plans) == len(jobs)
    for _, plan in (pair for pair in plans if pair[0].notebook != "evaluate" or "language-prior" in pair[0].name):
        for block in plan.blocks:
            assert all(block.examples.rows[name]["prior_cues"] for name in block.queries)
            missing_count = 4 - len(block.queries)
            assert [warning.startswith(f"{missing_count} of the 4 queries") for warning in block.warnings] == [True] * (
                missing_count > 0
            )


def test_paper_sweep_skips_and_logs_jobs_without_lens_dataset(copies, tmp_path, monkeypatch, caplog):
    for name in (PAPER, STRESS_TEST):
        shutil.copytree(copies / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    jobs, plans = plan_paper_sweep(tasks="color")
    skipped = [job for job in jobs if job.state == "skipped"]
    assert len(skipped) == len(jobs) - len(plans) == 5 and all(
        f"{job.name} is skipped" in caplog.text for job in skipped
    )
    with pytest.raises(ViclError, match="Did you mean 'shape'"):
        plan_paper_sweep(tasks="color,shpe")


def test_load_data_reads_only_requested_tasks_and_settings(copies, tmp_path, monkeypatch):
    directory = shutil.copytree(copies / PAPER, tmp_path / PAPER)
    for path in [*directory.glob("counting/*"), directory / "direction" / "complex.parquet"]:
        path.write_bytes(b"not parquet")
    monkeypatch.chdir(tmp_path)
    assert len(load_data("paper-expanded", "direction", "no-prior")) == 8
    with pytest.raises(ViclError, match=r"Cannot load kunwang0129/visual-reasoning \(direction\)"):
        load_data("paper", "direction", "complex")
    with pytest.raises(ViclError, match="Unknown setting 'high-count'"):
        load_data("paper", "counting", "high-count")


def test_paper_expanded_adds_only_new_stress_test_rows(hub):
    main, expanded = (load_data(name, "color", "complex") for name in ("paper", "paper-expanded"))
    assert list(expanded["id"]) == [*main["id"], "color/complex/stress/000", "color/complex/stress/001"]
    assert list(expanded["image"][:8]) == list(main["image"])


def test_vlms_are_biased_loads_one_row_per_animal(hub):
    table = load_data("vlms-are-biased")
    assert table["id"].str.endswith("Q1_px1152").all() and set(table["subset"]) == {"counterfactual"}
    assert list(table["prior_cues"]) == ["zebra", "lynx", "okapi", "moose", "emu", "ibis", "rhea", "duck"]
    assert list(table["label"] + table["prior_label"]) == ["54"] * 4 + ["32"] * 4


def test_hub_download_is_cached_until_an_image_is_missing(copies, tmp_path, monkeypatch):
    calls, load_dataset = [], datasets.load_dataset
    monkeypatch.setenv("VICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        datasets, "load_dataset", lambda r, *a, **k: calls.append(r) or load_dataset(str(copies / r), *a, **k)
    )
    first = load_data("vlms-are-biased")
    assert load_data("vlms-are-biased").equals(first) and calls == [BIASED]
    image_paths = [path for path in (get_cache_directory("pictures") / "published").iterdir() if not path.suffix]
    assert len(image_paths) == 8
    image_paths[0].unlink()
    assert load_data("vlms-are-biased").equals(first) and calls == [BIASED] * 2


def test_hub_source_requires_hub_extra_but_arrow_does_not(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert len(load_data(hub / "arrow" / "counting_simple.arrow")) == 8
    with pytest.raises(ViclError, match=r"\[hub\]"):
        load_data("paper", "counting", "simple")


def test_load_data_raises_vicl_error_when_offline():
    with pytest.raises(ViclError, match=r"Cannot load anvo25/vlms-are-biased .* from the Hugging Face Hub"):
        load_data("vlms-are-biased")


def test_published_question_without_brackets_is_unchanged(tmp_path):
    rows = [row | {"prompt": "Legs? One number."} for row in make_paper_rows("counting", "simple")]
    table = load_data(write_arrow(tmp_path / "arrow", "counting", "simple", rows))
    for reloaded in (table, load_data(table, "counting"), load_data(export_data(table, tmp_path / "out"))):
        assert set(reloaded["question"]) == {"Legs? One number."}


def test_missing_or_invalid_expected_bias_gives_no_prior_label(tmp_path):
    rows = make_paper_rows("direction", "complex", pairs=2)
    rows = [row | {"expected_bias": bias} for row, bias in zip(rows, ["LEFT", "other", None, "N/A"], strict=True)]
    table = load_data(write_arrow(tmp_path, "direction", "complex", rows)).fillna("")
    assert list(table["subset"]) == ["real", "counterfactual", "", ""]
    assert list(table["prior_label"]) == ["left", "", "", ""]


def test_corrupt_arrow_rows_and_files_are_reported(tmp_path):
    rows = make_paper_rows("counting", "simple")
    rows[1]["image"], rows[2]["image"], rows[3]["ground_truth"] = None, make_image("x") | {"bytes": b"junk"}, None
    _, problems = check_data(write_arrow(tmp_path, "counting", "simple", rows), shots=0)
    assert [problem.row for problem in problems] == [2, 3, 4]
    (tmp_path / "counting_simple.arrow").write_bytes(b"version https://git-lfs")
    with pytest.raises(ViclError, match="Download it again"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    ("task", "row", "caption"),
    [
        ("counting", {"distract": "three-legged_secretary_bird_2_1152.png"}, "A secretary bird."),
        ("color", {"distract": "none", "ground_truth_caption": "A red tiger in a forest"}, "A tiger."),
        ("shape", {"distract": "Round YIELD sign"}, "A yield sign."),
        ("direction", {"ground_truth_caption": "A rear view of an elephant"}, "An elephant."),
        ("direction", {"prompt": "Which way is the school bus facing? Left or right?"}, "A school bus."),
        ("spatial", {"object_name": "mug", "prompt": "Where is the mug relative to the cap?"}, "A cap and a mug."),
        ("spatial", {"ground_truth_caption": "A dog sitting under a table in a park"}, "A dog and a table."),
        ("color", {"prompt": "What color is this animal?"}, None),
    ],
)
def test_extract_cues_caption_names_subject_and_omits_label(task, row, caption):
    assert extract_cues(row, task, "label")["caption"] == caption
