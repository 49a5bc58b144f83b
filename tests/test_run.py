"""The `vicl` command as a user runs it, with papermill, kernels and a tiny model."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

import vicl
from vicl.core.store import Store
from vicl.run.cli import app
from vicl.run.local import LocalLauncher, select_gpus
from vicl.run.schedule import run_submissions
from vicl.run.submissions import Submission, get_status
from vicl.run.worker import execute_notebook

VICL = Path(sys.executable).with_name("vicl")
SLOW = {"shots": 2, "contexts": 10, "max_tokens": 24, "engine_options": {"batch_size": 1}}
CONCURRENT_JOB = """
import pathlib, sys, time, vicl

data, shots, out = sys.argv[1:]

def predict(messages):
    time.sleep(0.02)
    return "{2}"

evaluate = vicl.evaluate
pathlib.Path(out, f"{shots}.ready").touch()
while len(list(pathlib.Path(out).glob("*.ready"))) < 2:  # so that both jobs start together
    time.sleep(0.01)
evaluate(predict, data, shots, 6, out, name="predict", revision="1")
"""


def run_command(*arguments):
    return subprocess.run([VICL, *map(str, arguments)], capture_output=True, text=True)


def invoke_command(*arguments):
    """Run the command in this process, which has already imported torch. Its jobs still get their own processes."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def filter_alive(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return alive


def start_slow_run(tiny, birds, out, *extra_arguments, **sweep):
    """Start a long run, and return once it has stored its first rows."""
    (file := out.with_suffix(".yaml")).write_text(
        json.dumps({"models": [str(tiny())], "data": str(birds), **SLOW, **sweep})
    )
    process = subprocess.Popen([VICL, "run", file, "--out", out, *extra_arguments], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(out.rglob("*.parquet")) or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process, file


@pytest.mark.slow
def test_run_isolates_failed_job_and_skips_finished_jobs(tiny, birds, tmp_path, monkeypatch):
    (stale := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)  # which no job may use
    (stale / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "old", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    broken, out = shutil.copytree(tiny(), tmp_path / "broken"), tmp_path / "my {run}"
    (broken / "model.safetensors").write_bytes(b"cut short")
    options = ["--data", birds, "--shots", "0,2", "--contexts", 2, "--max-tokens", 3, "--out", out]

    result = run_command("run", "--model", broken, "--model", tiny(), *options)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert (
        "broken_birds_0-shot" in result.stderr
        and "Cannot load the weights" in result.stderr
        and "report.html" in result.stdout
    )
    assert vicl.load_results(out).groupby("shots").size().to_dict() == {0: 12, 2: 24}
    assert (out / "fig04a_real_vs_counterfactual.png").exists() and len(list(out.glob("notebooks/*.ipynb"))) == 3
    status = get_status(out)
    assert set(status[status["job"].str.startswith("broken")]["state"]) == {"failed"}
    assert status[status["state"] == "done"][["stored", "wanted"]].sum().tolist() == [36, 36]

    mtimes = {path: path.stat().st_mtime_ns for path in out.glob("jobs/*shot*.log")}
    assert invoke_command("run", "--model", tiny(), *options).exit_code == 0
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items()) and mtimes


@pytest.mark.slow
def test_run_resumes_to_same_rows_after_sigkill(tiny, birds, tmp_path):
    process, file = start_slow_run(tiny, birds, out := tmp_path / "run", contexts=4)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert list(get_status(out)["state"]) == ["running"]
    for child in [process, *descendants]:
        child.kill()
    process.wait()
    wait_until(lambda: not filter_alive(descendants))
    assert 0 < (stored_count := len(vicl.load_results(out))) < 48 and list(get_status(out)["state"]) == ["stopped"]

    assert invoke_command("run", file, "--out", out).exit_code == 0
    resumed, uninterrupted = (
        vicl.load_results(out),
        vicl.evaluate(tiny(), birds, **SLOW | {"contexts": 4}, progress=False),
    )
    assert sorted(resumed["job"].value_counts()) == sorted([stored_count, 48 - stored_count])
    pd.testing.assert_frame_equal(*(rows.drop(columns=["job", "cached_tokens"]) for rows in (resumed, uninterrupted)))


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_to_run_command_terminates_child_processes(tiny, birds, tmp_path, sign):
    process, _ = start_slow_run(tiny, birds, out := tmp_path / "run", contexts=200)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert any("ipykernel" in " ".join(child.cmdline()) for child in descendants)
    process.send_signal(sign)
    assert process.wait() != 0 and "Traceback" not in process.stderr.read()
    wait_until(lambda: not filter_alive(descendants), seconds=30 if sign == signal.SIGKILL else 0)
    wait_until(lambda: list(get_status(out)["state"]) == ["stopped"], seconds=30)


def test_job_kernel_raises_gc_threshold_and_leaks_no_names(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # `make test` uses it to tune the GC of every process
    cell = nbformat.v4.new_code_cell("import gc\nassert gc.get_threshold()[2] == 1000 and 'configure_gc' not in dir()")
    nbformat.write(
        nbformat.v4.new_notebook(cells=[cell], metadata={"language_info": {"name": "python"}}), tmp_path / "in.ipynb"
    )
    execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {})
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[0].execution_count == 1


@pytest.mark.slow
def test_configure_gc_with_torch_dynamo_exits_without_warnings():
    script = (
        "from vicl.core.gc_tuning import configure_gc; configure_gc(); import torch._dynamo; raise SystemExit('end')"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "end\n"


@pytest.mark.slow
def test_concurrent_writers_neither_lose_nor_duplicate_rows(birds, tmp_path):
    (script := tmp_path / "job.py").write_text(CONCURRENT_JOB)
    jobs = [subprocess.Popen([sys.executable, script, birds, shots, tmp_path]) for shots in ("0,2", "2,4")]
    assert [job.wait() for job in jobs] == [0, 0]
    results, store = vicl.load_results(tmp_path), Store(tmp_path)
    assert results.groupby("shots").size().to_dict() == {0: 12, 2: 72, 4: 72}
    assert sum(
        store.get_partition(str(path.relative_to(store.folder))).count() for path in store.folder.glob("replies/*/*")
    ) == len(results)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "dmeo"], "Did you mean 'demo'"),
        (["run", "demo", "--tasks", "colour"], "Did you mean 'color'"),
        (["run", "demo", "--shots", "0,x"], "'shots' cannot be 'x'"),
        (["run", "demo", "--engine-option", "batch_size"], "KEY=VALUE"),
        (["run", "demo", "--engine", "openai", "--engine-option", "api_key=hunter2"], "OPENAI_API_KEY"),
        (["run", "demo", "--gpus", "99"], "not visible"),
        (["report", "nowhere"], "holds no results"),
        (["status", "nowhere"], "holds no jobs"),
    ],
)
def test_cli_rejects_invalid_arguments_before_starting_jobs(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, words).exception
    assert isinstance(error, vicl.ViclError) and message in str(error) and "hunter2" not in str(error)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_run_aborts_when_shots_exceed_context_length(tiny, birds, tmp_path):
    arguments = [
        "run",
        "--model",
        tiny(),
        "--data",
        birds,
        "--shots",
        "0,12",
        "--max-tokens",
        3600,
        "--out",
        tmp_path / "run",
    ]
    assert "Use fewer shots" in str(CliRunner().invoke(app, list(map(str, arguments))).exception)
    assert not any((tmp_path / "run").iterdir())


def test_data_check_reports_missing_image_and_cache_clear_empties_cache(birds, tmp_path, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    runner, check = CliRunner(), ["data", "check", str(birds), "--shots", "4"]
    assert runner.invoke(app, check).exit_code == 0
    (birds / "03.png").unlink()
    assert (result := runner.invoke(app, check)).exit_code == 1 and "Row 5" in result.output
    assert (tmp_path / "vicl-fingerprints").exists() and "vicl-encodings" in runner.invoke(
        app, ["cache", "--clear"]
    ).output
    assert list(tmp_path.iterdir()) == [birds]


def test_local_launcher_assigns_disjoint_gpus(tmp_path):
    """Each job creates a lock file for each of its GPUs while it runs, and fails if one already exists."""
    launcher = LocalLauncher(["4", "5", "6", "7"])
    job = """if True:
        import json, os, pathlib, sys, time
        submission, cards = json.load(sys.stdin), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        held = [pathlib.Path(submission["out"], card) for card in cards]
        [path.touch(exist_ok=False) for path in held]
        time.sleep(0.3)
        [path.unlink() for path in held]
        done = json.dumps(submission | {"state": "done", "error": ",".join(cards)})
        pathlib.Path(submission["out"], "jobs", submission["name"] + ".json").write_text(done)"""
    launcher.command, gpu_counts = (sys.executable, "-c", job), [4, 2, 1, 2, 1, 1]
    submissions = [Submission(name=str(n), out=str(tmp_path), gpus=gpus) for n, gpus in enumerate(gpu_counts)]
    run_submissions(submissions, launcher)
    assert {submission.state for submission in submissions} == {"done"}
    assert [len(submission.error.split(",")) for submission in submissions] == gpu_counts
    assert [submission.error for submission in submissions[:3]] == ["4,5,6,7", "4,5", "6"]


def test_select_gpus_respects_cuda_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(
        "torch.cuda.get_device_properties", lambda n: type("Card", (), {"total_memory": (n + 1) * 40e9})
    )
    assert [select_gpus(requested) for requested in (None, "2", "5,6")] == [
        (["4", "5", "6"], 40),
        (["4", "5"], 40),
        (["5", "6"], 80),
    ]
    with pytest.raises(vicl.ViclError, match="Visible: 4, 5, 6"):
        select_gpus("0,1")


def test_local_launcher_runs_only_small_models_concurrently_on_cpu(tmp_path):
    (tmp_path / "jobs").mkdir()
    for sizes, expected_started in [("sss", [1, 1, 0]), ("ll", [1, 0]), ("sl", [1, 0]), ("ls", [1, 0])]:
        launcher = LocalLauncher([], cores=2)
        launcher.command = (sys.executable, "-c", "import time; time.sleep(60)")
        jobs = [Submission(name=str(n), out=str(tmp_path), small=size == "s") for n, size in enumerate(sizes)]
        assert list(map(launcher.start, jobs)) == expected_started
        launcher.stop()
