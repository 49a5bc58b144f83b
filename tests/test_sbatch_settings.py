"""The options that each kind of job gives to sbatch. These tests need no Slurm."""

import pytest

import vicl
from vicl.icl.job import parse_record
from vicl.run import slurm as slurm_module
from vicl.run.slurm import build_sbatch_settings, submit_all
from vicl.run.submissions import Submission
from vicl.run.sweep import Slurm

GPU_JOB = Submission(name="job", out="", gpus=4)
REPORT = Submission(name="figures", out="", notebook="figures")


def get_options(submission, **slurm):
    """The options as submitit merges them."""
    settings = build_sbatch_settings(parse_record(Slurm, slurm), submission)
    return settings | settings["additional_parameters"]


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({}, "gpu:4"),
        ({"gpu_type": "h100"}, "gpu:h100:4"),
        ({"sbatch": {"gres": "gpu:h100:1"}}, "gpu:h100:4"),
        ({"sbatch": {"--gres": "gpu:h100"}}, "gpu:h100:4"),
        ({"sbatch": {"gres": "gpu:1"}}, "gpu:4"),
        ({"sbatch": {"gres": "gpu:3g.40gb:1,tmpdisk:100"}}, "gpu:3g.40gb:4,tmpdisk:100"),
    ],
)
def test_gres_option_keeps_job_gpu_count(slurm, expected):
    assert get_options(GPU_JOB, **slurm)["gres"] == expected


def test_report_job_omits_gpu_node_options():
    gpu_options = {"constraint": "gpu80", "gres": "gpu:h100:1", "mem_per_gpu": "80G", "nodelist": "gpu01"}
    sbatch = gpu_options | {"qos": "long", "mail-type": "FAIL"}
    options = get_options(REPORT, sbatch=sbatch)
    assert not {"constraint", "gres", "mem_per_gpu", "mem-per-gpu", "nodelist"} & set(options)
    assert (options["qos"], options["mail-type"]) == ("long", "FAIL")
    assert get_options(GPU_JOB, sbatch=sbatch)["constraint"] == "gpu80"


def test_cpu_sbatch_applies_only_to_cpu_jobs():
    slurm = {"sbatch": {"qos": "gpu"}, "cpu_sbatch": {"qos": "short"}}
    assert [get_options(job, **slurm)["qos"] for job in (GPU_JOB, REPORT)] == ["gpu", "short"]


def test_cpu_only_sweep_keeps_constraint():
    assert get_options(REPORT, gpus=0, sbatch={"constraint": "avx512"})["constraint"] == "avx512"


def test_sbatch_gpus_per_node_is_rejected():
    with pytest.raises(vicl.ViclError, match="gpus-per-node conflicts"):
        parse_record(Slurm, {"sbatch": {"gpus_per_node": 1}})


def test_jobs_stay_queued_when_sbatch_rejects_report_job(tmp_path, monkeypatch):
    def submit(_, submission, dependency):
        if submission.notebook == "figures":
            raise vicl.ViclError("figures: Slurm refused it.")
        return "7"

    cancelled_ids = []
    monkeypatch.setattr(slurm_module, "_submit_job", submit)
    monkeypatch.setattr(slurm_module, "read_slurm_queue", dict)
    monkeypatch.setattr(slurm_module, "cancel_jobs", cancelled_ids.extend)
    job, report = (submission.model_copy(update={"out": str(tmp_path)}) for submission in (GPU_JOB, REPORT))
    with pytest.raises(vicl.ViclError, match="refused"):
        submit_all(Slurm(), [job], report)
    assert "7" not in cancelled_ids
