"""The temporary files of a killed process are removed, and removing those of a live process is safe."""

import os

import pytest

import vicl
from vicl.core.cache import get_cache_directory, trim_cache
from vicl.core.files import write_atomic
from vicl.editing.workshop import Workshop

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")

TEMPORARY_NAME = f".{'0123456789abcdef' * 2}.tmp"


def add_temporary_files(root):
    """Create a temporary file in every directory under `root`."""
    for directory in [root, *root.rglob("*/")]:
        (directory / TEMPORARY_NAME).write_text("partial")


@pytest.mark.slow
def test_rerun_removes_temporary_files_from_run_directory(fake, birds, tmp_path):
    def run_and_report():
        vicl.evaluate(fake.model, birds, shots=0, out=tmp_path / "run", progress=False)
        vicl.make_report(tmp_path / "run")

    run_and_report()
    (tmp_path / "run" / "jobs").mkdir()
    add_temporary_files(tmp_path / "run")
    (tmp_path / "run" / ".mine.tmp").write_text("a user's file")
    run_and_report()
    assert [path.name for path in tmp_path.rglob("*.tmp")] == [".mine.tmp"]


def test_rerun_removes_temporary_files_from_unfinished_cure(fake, flock, tmp_path):
    (tmp_path / "cure" / "store" / "replies").mkdir(parents=True)
    add_temporary_files(tmp_path / "cure")
    vicl.cure(fake.model, flock, tmp_path / "cure", remedies="instruction", progress=False)
    assert not list(tmp_path.rglob("*.tmp"))


def test_temporary_files_are_removed_from_workspace_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    Workshop(tmp_path / "workshop").create()
    (get_cache_directory("encodings") / "model").mkdir(parents=True)
    for root in (tmp_path / "workshop", get_cache_directory("encodings")):
        add_temporary_files(root)
    Workshop(tmp_path / "workshop").create()
    trim_cache("encodings", cap=10**9)
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("removal_count", [1, 3])
def test_write_atomic_retries_when_temporary_file_is_removed(tmp_path, monkeypatch, removal_count):
    removals = iter(range(removal_count))

    def remove_during_write(_):
        if next(removals, None) is not None:
            next(tmp_path.glob(".*.tmp")).unlink()

    monkeypatch.setattr(os, "fsync", remove_during_write)
    write_atomic(tmp_path / "file", "content")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["content"]
