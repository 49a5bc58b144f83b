"""The stores that released versions wrote, in `stored/`, load completely and resume without a request."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_dataset, read_rows, write_rows

import vicl
from vicl.core.store import Store
from vicl.engines.models import ModelSpec

STORED = Path(__file__).parent / "stored"
FRAME_OF_0_1 = vicl.Frame(
    instruction="Answer the question about the last picture. Any pictures before it are solved examples.\n\n",
    demonstration="\n$question\n{$answer}\n\n",
    query="\n$question",
)


def run_format_2_jobs(data_directory, out):
    """Run the jobs that `stored/store-2` holds. Commit edb51fa wrote it with this function."""
    birds = make_dataset(data_directory / "birds", pairs=12)
    write_rows(birds, [row | {"options": "2|3|4"} for row in read_rows(birds)])
    common = {"out": out, "queries": 6, "contexts": 2, "max_tokens": 6, "dtype": "float32", "progress": False}
    data_filter = {"tasks": "shape", "settings": "complex"}
    vicl.evaluate("planted:habit", shots=[0, 2], **data_filter, **common)
    vicl.evaluate("planted:habit", shots=2, condition="shuffled-labels", **data_filter, **common)
    Store(out).pack()
    vicl.evaluate("planted:stubborn", birds, shots=[0, 2], frame={"system": "Count.", "turns": True}, **common)
    vicl.probe("planted:habit", experiment="masking", shots=1, lens="logit", mask_seeds=1, **data_filter, **common)
    vicl.linear_probe("planted:habit", shots=0, pool=24, **data_filter, **common)


def assert_rows_equal(results, expected):
    columns = list(expected)
    actual = results[columns].sort_values(columns, ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected.sort_values(columns, ignore_index=True))


@pytest.fixture
def store_2(tmp_path):
    shutil.unpack_archive(STORED / "store-2" / "store.zip", tmp_path / "run")
    assert json.loads((tmp_path / "run" / "store" / "format.json").read_bytes()) == {"format": 2}
    return tmp_path / "run"


def test_format_2_store_loads_all_rows(store_2):
    results = vicl.load_results(store_2)
    assert_rows_equal(results, pd.read_parquet(STORED / "store-2" / "rows.parquet"))
    assert results["probe_choice"].notna().any() and results["mask"].notna().any()
    assert len(vicl.load_probes(store_2)) == 18


@pytest.mark.slow
def test_format_2_store_resumes_without_loading_model(store_2, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSpec, "load", lambda *_: pytest.fail("A model was loaded."))
    run_format_2_jobs(tmp_path, store_2)
    assert_rows_equal(vicl.load_results(store_2), pd.read_parquet(STORED / "store-2" / "rows.parquet"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["planted:habit", "planted:blind"], ids=["same model", "another model"])
def test_new_prompt_wording_keeps_format_1_rows(tmp_path, model):
    shutil.unpack_archive(STORED / "store-1" / "store.zip", tmp_path)
    old = vicl.load_results(tmp_path)
    job = {"tasks": "shape", "settings": "complex", "shots": 0, "max_tokens": 8, "dtype": "float32", "progress": False}
    new = vicl.evaluate(model, frame=FRAME_OF_0_1, queries=12, out=tmp_path, **job)
    results = vicl.load_results(tmp_path)
    assert len(results) == len(old) + len(new)
    assert set(results.loc[results["job"].isin(old["job"]), "prompt"]) == {f"{FRAME_OF_0_1.digest} (wording of 0.1)"}
