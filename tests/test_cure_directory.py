"""A finished cure is replaced only on request, by one process, and atomically."""

import contextlib
import itertools
import json
import os
import shutil
import signal

import pytest
from helpers import get_true_label, save_noise_image

import vicl
from vicl.core.records import Response
from vicl.cures.card import make_card
from vicl.cures.serialization import save_cure

SMALL = {"remedies": "instruction,context", "shots": 2, "contexts": 1, "queries": 8, "progress": False}


def predict_after_demonstrations(request):
    return Response(f"{{{get_true_label(request) if len(request.pictures) > 1 else 2}}}", None)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*.*")}


@pytest.fixture
def out(fake, flock, tmp_path):
    """The directory of a finished cure, whose remedy is a context."""
    fake.reply = predict_after_demonstrations
    assert vicl.cure(fake.model, flock, tmp_path / "cure", **SMALL).remedy == "context"
    return tmp_path / "cure"


@pytest.fixture
def other_data(flock, tmp_path):
    """A data set with the same name and other images."""
    directory = shutil.copytree(flock, tmp_path / "other" / flock.name)
    for index in range(64):
        save_noise_image(directory / f"{index:02}.png", 100 + index)
    return directory


def test_cure_does_not_replace_a_finished_cure_unless_requested(fake, flock, other_data, out):
    (out / "notes.txt").write_text("mine")
    original_files = read_files(out)
    for data in (other_data, flock):
        with pytest.raises(vicl.ViclError, match=r"holds a cure for.*--overwrite"):
            vicl.cure(fake.model, data, out, **SMALL)
    assert read_files(out) == original_files

    assert vicl.cure(fake.model, other_data, out, overwrite=True, **SMALL | {"remedies": "instruction"}).remedy is None
    assert sorted(read_files(out)) == ["README.md", "cure.json", "notes.txt", "table.csv"]


def test_cure_protects_the_default_directory(fake, flock, other_data, tmp_path):
    with contextlib.chdir(tmp_path):
        vicl.cure(fake.model, flock, **SMALL)
        with pytest.raises(vicl.ViclError, match="holds a cure for"):
            vicl.cure(fake.model, other_data, **SMALL)


def test_cure_overwrite_rejects_directory_with_unrelated_files(fake, flock, tmp_path):
    vicl.evaluate(fake.model, flock, shots=0, out=tmp_path / "run", progress=False)
    for directory in (flock, tmp_path / "run"):
        names = sorted(directory.iterdir())
        with pytest.raises(vicl.ViclError, match="already holds files"):
            vicl.cure(fake.model, flock, directory, overwrite=True, **SMALL)
        assert sorted(directory.iterdir()) == names


def test_cure_rejects_concurrent_run_in_same_directory(fake, flock, tmp_path):
    def start_second_cure(request):
        fake.reply = predict_after_demonstrations
        with pytest.raises(vicl.ViclError, match="Another process"):
            vicl.cure(lambda messages: "{2}", flock, tmp_path / "cure", **SMALL)
        return fake.reply(request)

    fake.reply = start_second_cure
    vicl.cure(fake.model, flock, tmp_path / "cure", **SMALL)
    assert vicl.load_cure(tmp_path / "cure").card.model == fake.model


def save_and_kill(save_cure, operation_index):
    """Call `save_cure` in a child process that gets SIGKILL before a given rename or removal. Return whether it did."""
    child_id = os.fork()
    if child_id:
        return os.WIFSIGNALED(os.waitpid(child_id, 0)[1])
    counter = itertools.count()

    def wrap_operation(operation):
        def kill_or_call(*args, **kwargs):
            if next(counter) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return operation(*args, **kwargs)

        return kill_or_call

    try:
        for name in ("replace", "rename", "unlink", "rmdir"):
            setattr(os, name, wrap_operation(getattr(os, name)))
        save_cure()
    finally:
        os._exit(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_save_cure_is_atomic_under_sigkill(fake, other_data, out, tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr("vicl.cures.cure.save_cure", lambda *args: (searches.append(args[0]), save_cure(*args)))
    versions = [read_files(out), read_files(vicl.cure(fake.model, other_data, tmp_path / "new", **SMALL).folder)]
    assert versions[0]["shot-01.png"] != versions[1]["shot-01.png"]

    card = make_card(searches[0])
    monkeypatch.setattr("vicl.cures.serialization.make_card", lambda _: card)  # its statistics are slow
    loaded_versions = []
    for operation_index in itertools.count():
        directory = shutil.copytree(out, tmp_path / f"kill-{operation_index}", ignore=shutil.ignore_patterns("store"))
        was_killed = save_and_kill(lambda: save_cure(searches[0], tmp_path / "no-adapter", directory), operation_index)  # noqa: B023
        loaded_versions.append(versions.index(read_files(vicl.load_cure(directory).folder)))
        files = read_files(directory)
        if "cure.json" in files:  # a reader that bypasses vicl also sees files of only one version
            assert any(files.items() <= version.items() for version in versions)

        with pytest.raises(vicl.ViclError, match="holds a cure for"):
            vicl.cure(fake.model, other_data, directory, **SMALL)
        assert read_files(directory) == versions[loaded_versions[-1]]
        assert not [path for path in directory.glob(".*") if path.suffix != ".lock"]
        if not was_killed:
            break
    assert loaded_versions == sorted(loaded_versions) and set(loaded_versions) == {0, 1}
    assert json.loads(versions[1]["cure.json"])["remedy"] == "context"
