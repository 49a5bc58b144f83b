from dataclasses import replace

import pytest
from typer.testing import CliRunner

from vicl.engines import attention
from vicl.run import doctor, machine_checks
from vicl.run.cli import app

pytestmark = pytest.mark.slow


def test_doctor_passes_with_working_engine(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "TINY", ["smolvlm", "qwen3.5", "gemma-4-e4b"])  # test_engines.py covers every family
    result = CliRunner().invoke(app, ["doctor", "--engine", "hf", "--out", str(tmp_path), "--model", str(tiny())])
    assert result.exit_code == 0, result.output
    assert result.output.count("equals the plain path") == len(doctor.TINY) + 1 and "s a query" in result.output


def test_doctor_fails_with_incorrect_attention(monkeypatch, tmp_path):
    original_attention = attention._compute_attention

    def attend_without_prefix(metadata, *arguments):
        return original_attention(replace(metadata, shared={}), *arguments)

    monkeypatch.setattr(attention, "_compute_attention", attend_without_prefix)
    monkeypatch.setattr(doctor, "TINY", ["smolvlm"])
    monkeypatch.setattr(machine_checks, "execute_notebook", lambda *_: 1 / 0)
    result = CliRunner().invoke(app, ["doctor", "--engine", "hf", "--out", str(tmp_path)])
    kernel_failure, tiny_failure, planted_failure = (
        output_line for output_line in result.output.splitlines() if output_line.startswith("FAILED")
    )
    assert result.exit_code == 1 and "Install vicl again" in kernel_failure
    assert (
        "tiny smolvlm" in tiny_failure
        and "plain=true" in tiny_failure
        and "expected verdict is prior-corrected" in planted_failure
    )
