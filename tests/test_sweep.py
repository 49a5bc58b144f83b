import socket

import pytest
from typer.testing import CliRunner

import vicl
from vicl.icl.job import parse_record
from vicl.run.cli import app
from vicl.run.cost_estimate import estimate_cost
from vicl.run.sweep import SHIPPED, Slurm, expand_sweep, read_sweep

CLEAN = "models: [a/b]\nshots: [0, 4]\ntasks: [color, shape]\ncontexts: 3\n"


def expand_jobs(tmp_path, text, **overrides):
    (path := tmp_path / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [entry.job for entry in expand_sweep(read_sweep(str(path)), overrides)[1]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# mine\nmodels: a/b\nshots: 4, 0, 4\ntasks: color,shape\ncontexts: '3'\nqueries:\n",
        "model: a/b\nshots:\n  - 0\n  - 04\ntasks: [color, shape]\ncontexts: 3.0\n",
    ],
)
def test_read_sweep_accepts_encoding_and_syntax_variants(tmp_path, text):
    expected = expand_jobs(tmp_path, CLEAN)
    assert [(job.model, job.shots, job.out) for job in expected] == [("a/b", [n], "runs/study") for n in (0, 4)]
    assert expand_jobs(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "shots: [16]\n", "line 5: 'shots' is given twice"),
        (CLEAN + "querys: 4\n", "Did you mean 'queries'"),
        (CLEAN + "\tseed: 4\n", "line 5"),
        (CLEAN + "slurm: {partion: x}\n", "slurm.partion"),
        (CLEAN + "slurm: {time: soon}\n", "write minutes"),
        (CLEAN + "also: [{shot: 1}]\n", "Did you mean 'shots'"),
        ("models: [{model: a/b, gpu: 2}]\n", "Did you mean 'gpus'"),
        ("models: [{gpus: 2}]\n", "'model' is missing"),
        ("shots: [0]\n", "No model is named"),
        ("- a/b\n", "name: value"),
        ("", "name: value"),
        ("models: [é]".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_sweep_raises_specific_error(tmp_path, text, message):
    with pytest.raises(vicl.ViclError, match=message):
        expand_jobs(tmp_path, text)


def test_sweep_precedence_is_cli_then_model_entry_then_file(tmp_path):
    text = "models: [a, {model: b, seed: 2, contexts: 7, engine_options: {plain: true}}]\nseed: 1\ntogether: true\n"
    a, b = expand_jobs(tmp_path, text, contexts=5, engine_options={"batch_size": 2})
    assert (a.seed, a.contexts, b.seed, b.contexts, a.shots) == (1, 5, 2, 5, [0, 4, 16])
    assert b.engine_options == {"plain": True, "batch_size": 2}


@pytest.mark.parametrize(
    ("written", "minutes"), [(90, 90), ("4:00:00", 240), ("30:30", 31), ("1-12", 2160), ("2-0:30", 2910)]
)
def test_slurm_time_formats_parse_to_minutes(written, minutes):
    assert parse_record(Slurm, {"time": written}).time == minutes


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_sweep_dry_run_uses_no_network_and_writes_no_files(name, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    monkeypatch.setenv("VICL_CACHE", str(tmp_path / "cache"))
    result = CliRunner().invoke(app, ["run", name, "--dry-run", "--gpus", "4", "--out", str(tmp_path / "run")])
    assert result.exit_code == 0, result.exception
    assert "GPU-hours" in result.output and "They assume" in result.output and not any(tmp_path.iterdir())


def test_paper_sweep_has_published_grid():
    values = read_sweep("paper")
    _, entries = expand_sweep({key: value for key, value in values.items() if key != "also"}, {})
    assert len(entries) == 13 and {entry.job.data for entry in entries} == {"paper"}
    assert all((entry.job.shots, entry.job.contexts) == ([0, 1, 2, 4, 8, 16, 32], 10) for entry in entries)


@pytest.mark.slow
def test_estimate_cost_counts_stored_rows_and_approximates_tokens(tiny, birds, tmp_path):
    job = {"data": str(birds), "contexts": 2, "max_tokens": 1, "out": str(tmp_path / "run"), "engine": "hf"}
    results = vicl.evaluate(model := str(tiny("qwen3-vl")), shots=[0, 2], dtype="float32", progress=False, **job)

    def estimate_row(shots):
        return estimate_cost(*expand_sweep({"models": [model], "shots": shots, **job}, {}), gpu=False).table.iloc[0]

    assert estimate_row([0, 2, 4])[["jobs", "requests", "stored"]].tolist() == [3, 60, 36]
    estimate, prompt_token_count = estimate_row([0, 2]), results["prompt_tokens"].sum()
    assert estimate["hours"] == 0 and estimate["tokens, no reuse"] == pytest.approx(prompt_token_count, rel=0.2)
    assert estimate["tokens, reuse"] == pytest.approx(prompt_token_count - results["cached_tokens"].sum(), rel=0.2)


def test_expand_sweep_keeps_jobs_differing_in_seed_size_or_dtype(tmp_path):
    also = "also: [{seed: 1}, {queries: 2}, {dtype: bfloat16}, {engine_options: {batch_size: 2}}]\n"
    assert len(expand_jobs(tmp_path, CLEAN + also)) == 4 * len(expand_jobs(tmp_path, CLEAN))
