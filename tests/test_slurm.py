"""A sweep on a real Slurm. Set VICL_TEST_SLURM to a partition that may be used, with a shared --basetemp."""

import json
import os
import shutil
import subprocess
import time

import pytest
from test_run import run_command, start_slow_run, wait_until

import vicl
from vicl.core.store import Store
from vicl.run.submissions import get_status

PARTITION = os.environ.get("VICL_TEST_SLURM")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PARTITION, reason="VICL_TEST_SLURM names no partition")]


def read_job_id(out):
    return next(out.glob("jobs/*shot*.slurm")).read_text()


@pytest.mark.parametrize("blow", [["scontrol", "requeue"], ["scancel", "--signal=USR2"]], ids=["pre-empted", "warned"])
def test_interrupted_slurm_job_resumes(tiny, birds, tmp_path, blow):
    slurm = {"partition": PARTITION, "gpus": 0, "time": 10}
    process, _ = start_slow_run(tiny, birds, out := tmp_path / "run", "--slurm", "--wait", slurm=slurm, contexts=30)
    subprocess.run([*blow, job_id := read_job_id(out)], check=True)

    def has_resumed():  # Slurm delays a requeued job by two minutes unless StartTime is reset
        subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], capture_output=True)
        return len(Store(out).read_manifests()) == 2

    wait_until(has_resumed)
    assert process.wait() == 0, process.stderr.read()
    results = vicl.load_results(out)
    assert len(results) == 360 and results["job"].nunique() == 2 and list(get_status(out)["state"]) == ["done"]


def test_sigterm_to_command_cancels_slurm_jobs(tiny, birds, tmp_path):
    slurm = {"partition": PARTITION, "gpus": 0}
    process, _ = start_slow_run(tiny, birds, out := tmp_path / "run", "--slurm", "--wait", slurm=slurm, contexts=500)
    process.terminate()
    assert process.wait() != 0
    squeue_command = ["squeue", "--noheader", "--jobs", read_job_id(out)]
    wait_until(lambda: not subprocess.run(squeue_command, capture_output=True).stdout, seconds=90)
    assert list(get_status(out)["state"]) == ["stopped"] * 2


def test_slurm_sweep_is_submitted_once_and_runs_detached(tiny, birds, tmp_path):
    broken, out = shutil.copytree(tiny(), tmp_path / "broken"), tmp_path / "run"
    (broken / "model.safetensors").write_bytes(b"cut short")
    sweep = {"models": [str(broken), str(tiny())], "data": str(birds), "shots": [0, 2], "contexts": 1, "max_tokens": 2}
    slurm = {"partition": PARTITION, "gpus": 0, "sbatch": {"begin": "now+600"}}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(sweep | {"out": str(out), "slurm": slurm}))
    for _ in range(2):
        assert "vicl status" in run_command("run", file, "--slurm").stdout
    assert list(get_status(out)["state"]) == ["waiting"] * 7 and len(list(out.glob("jobs/slurm/*_submission.sh"))) == 7
    for path in out.glob("jobs/*.slurm"):
        subprocess.run(["scontrol", "update", f"JobId={path.read_text()}", "StartTime=now"], check=True)
    wait_until(lambda: time.sleep(2) or set(get_status(out)["state"]) == {"done", "failed"}, seconds=600)
    assert get_status(out)["error"].str.contains("failed its trial. Cannot load the weights").sum() == 2
    assert len(vicl.load_results(out)) == 24 and (out / "report.html").exists()
