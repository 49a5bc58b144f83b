import functools
import gc
import os
from pathlib import Path

import pytest
from gemini_server import serve_gemini
from helpers import FakeEngine, make_dataset, read_rows, write_rows
from kernel import start_shared_kernel

from vicl.data.images import make_thumbnail
from vicl.engines.models import ModelSpec
from vicl.engines.openai_protocol import encode_data_url


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """`make test` sets one VICL_CACHE for all its checks. If it is unset, use a temporary directory."""
    os.environ.setdefault("VICL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def cache_image_encoding():
    """Hundreds of tests use the same few images. A thumbnail or a data URL depends only on the pixel digest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vicl.icl.manifest.make_thumbnail", functools.cache(make_thumbnail))
        patch.setattr("vicl.engines.openai_engine.encode_data_url", functools.cache(encode_data_url))
        yield


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    """For tests that read only a report's text. Figures are still built, and saved as empty files."""
    monkeypatch.setattr("vicl.analysis.exhibits.save_figure", lambda _, path: Path(f"{path}.png").touch())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind) returns the directory of a tiny model with random weights."""

    @functools.cache
    def save(kind="smolvlm", **options):
        from vicl.testing import save_tiny_model

        return save_tiny_model(kind, tmp_path_factory.mktemp(kind), **options)

    return save


@pytest.fixture(scope="module")
def run_notebook():
    with start_shared_kernel() as run:
        yield run


@pytest.fixture
def birds(tmp_path):
    """An image directory of 12 pairs: a real image with label 2 and its counterfactual with label 3."""
    return make_dataset(tmp_path / "birds", pairs=12)


@pytest.fixture
def flock(tmp_path):
    """A dataset of 32 pairs, large enough for `vicl.cure`. Images 40.png and later are the queries."""
    directory = make_dataset(tmp_path / "flock", pairs=32)
    rows = [row | {"role": "demo" if index < 40 else "query"} for index, row in enumerate(read_rows(directory))]
    return write_rows(directory, rows)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """A fake engine that replaces every model and records requests. `fake.model` is its model directory."""
    engine = FakeEngine(tmp_path / "fake-model")
    monkeypatch.setattr(ModelSpec, "check", lambda *_: 0)
    monkeypatch.setattr(ModelSpec, "load", lambda *_: engine.record_load())
    monkeypatch.setattr("vicl.engines.models.has_cuda", lambda: False)
    return engine


@pytest.fixture
def gemini(monkeypatch):
    """A loopback server that the Gemini client is pointed at. `gemini.seen` records the requests."""
    with serve_gemini(monkeypatch) as server:
        yield server


@pytest.fixture
def mock(monkeypatch):
    """A loopback OpenAI-compatible server. `mock.seen` has the key and the body of each request."""
    from openai_server import serve_completions

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serve_completions() as server:
        yield server


def pytest_collection_finish():
    """Exclude the thousands of modules that collection imported from later garbage collections."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """Schedule the files with the longest tests first, so that the workers finish at about the same time."""
    items.sort(key=lambda item: item.path.stem not in ("test_paper_notebooks", "test_run", "test_experiments"))
