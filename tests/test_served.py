"""A real server on loopback: `transformers serve`, with a planted model."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import run_card

import vicl
from vicl.engines.models import resolve_model

pytestmark = pytest.mark.slow

MODEL = str(resolve_model("planted:habit", "hf", "float32").folder)
SIGNS = {"tasks": "shape", "settings": "complex", "max_tokens": 6, "progress": False}


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host", "127.0.0.1", f"--port={port}"]
    server = psutil.Popen([*command, "--device=cpu", "--dtype=float32"], stdin=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 300
        while not any(
            connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
            for connection in server.net_connections()
        ):
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        for process in [*server.children(recursive=True), server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.fixture
def served(url, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    return {"engine": "openai", "engine_options": {"base_url": url, "concurrency": 1}}


def test_served_model_matches_transformers_engine(served):
    job = SIGNS | {"shots": [0, 2], "contexts": 1, "queries": 6}
    served_results, local_results = vicl.evaluate(MODEL, **job, **served), vicl.evaluate(MODEL, **job, engine="hf")
    assert served_results["reply"].str.strip().tolist() == local_results["reply"].str.strip().tolist()
    assert served_results[["id", "status", "prompt_tokens"]].equals(local_results[["id", "status", "prompt_tokens"]])
    assert served_results["p_label"].isna().all() and served_results["reply"].nunique() > 2
    with pytest.raises(vicl.ViclError, match=r"status 4\d\d.*another-model"):
        vicl.evaluate("another-model", **job, **served)


def test_cure_on_served_model_tries_prompt_remedies_and_exports_code(served, tmp_path):
    job = {"shots": 2, "contexts": 1, "pool": 36, "queries": 4}
    cure = vicl.cure(MODEL, out=tmp_path, **SIGNS, **job, **served)
    assert cure.remedy == "context" and list(cure.table["remedy"]) == ["none", "instruction", "context"]
    assert "no label probabilities" in repr(cure) and "adapter was not tried" in repr(cure)

    queries = vicl.load_data("builtin", "shape", "complex").query("role == 'query' and subset == 'counterfactual'")
    for query in queries.drop_duplicates("label").head(3).itertuples():
        assert run_card(tmp_path, query.image) == f"{{{query.label}}}"
        assert vicl.load_cure(tmp_path).ask(query.image) == query.label
