"""Stored responses are not reused after the weights of a served model change."""

import math
import random

import pytest
from openai_server import evaluate_served_model, make_completion
from typer.testing import CliRunner

import vicl
from vicl.run.cli import app


@pytest.fixture
def server(mock):
    """The mock server, with `check_model` at its default."""
    del mock.options["check_model"]
    return mock


def set_response(server, text, probability=None, **fields):
    response = make_completion(text) | fields
    if probability:
        top_logprobs = [
            {"token": "2", "logprob": math.log(probability)},
            {"token": "3", "logprob": math.log(1 - probability)},
        ]
        response["choices"][0]["logprobs"] = {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]}
    server.respond = lambda *_: (200, response)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["greedy-model", "Qwen/Qwen3-VL-4B-Instruct"])
@pytest.mark.parametrize("changes", [{}, {"shots": 4}, {"seed": 1}], ids=["same job", "other shots", "other seed"])
def test_changed_server_weights_abort_run_until_revision_changes(server, birds, tmp_path, name, changes):
    first = evaluate_served_model(server, birds, name, out=tmp_path)
    assert evaluate_served_model(server, birds, name, out=tmp_path).equals(first)
    set_response(server, "{3}")
    with pytest.raises(vicl.ViclError, match=r"has changed since.*8 of 8.*--revision"):
        evaluate_served_model(server, birds, name, out=tmp_path, **changes)
    assert vicl.load_results(tmp_path).equals(first)
    assert set(evaluate_served_model(server, birds, name, out=tmp_path, revision="v2", **changes)["reply"]) == {"{3}"}


def test_server_check_detects_probability_change_beyond_tolerance(server, birds, tmp_path):
    for probability in (0.95, 0.9):
        set_response(server, "2", probability)
        evaluate_served_model(server, birds, shots=0, out=tmp_path)
    set_response(server, "2", 0.6)
    with pytest.raises(vicl.ViclError, match="has changed"):
        evaluate_served_model(server, birds, shots=0, out=tmp_path)


def test_server_check_compares_snapshot_name_of_hosted_alias(server, birds, tmp_path):
    for text in ("{2}", "{3}"):  # hosted sampling is not reproducible, so response text is not compared
        set_response(server, text, model="gemini-3.6-flash")
        evaluate_served_model(server, birds, "gemini-flash-latest", shots=0, out=tmp_path)
    set_response(server, "{2}", model="gemini-3.8-flash")
    with pytest.raises(vicl.ViclError, match=r"reported 'gemini-3\.6-flash', and now reports 'gemini-3\.8-flash'"):
        evaluate_served_model(server, birds, "gemini-flash-latest", shots=0, out=tmp_path)


def test_server_check_uses_stored_rows_without_canaries(server, birds, tmp_path):
    evaluate_served_model(server, birds, out=tmp_path, options={"check_model": False})
    set_response(server, "{3}")
    with pytest.raises(vicl.ViclError, match="has changed"):
        evaluate_served_model(server, birds, out=tmp_path)


def test_server_check_tolerates_nondeterministic_responses(server, birds, tmp_path):
    generator = random.Random(0)
    server.respond = lambda *_: (200, make_completion("{3}" if generator.random() < 0.05 else "{2}"))
    first, *reruns = (evaluate_served_model(server, birds, shots=0, out=tmp_path) for _ in range(6))
    assert all(results.equals(first) for results in reruns)


def test_finished_run_loads_when_server_is_unreachable(server, birds, tmp_path, caplog):
    first = evaluate_served_model(server, birds, out=tmp_path)
    server.respond = lambda *_: (0, "")
    assert evaluate_served_model(server, birds, out=tmp_path).equals(first) and "without checking" in caplog.text


@pytest.mark.slow
def test_run_and_cure_commands_check_server_before_jobs(server, flock, tmp_path):
    evaluate_served_model(server, flock, shots=0, out=tmp_path / "run")
    options = ["--model=m", f"--data={flock}", "--engine=openai", f"--base-url={server.url}"]
    cure_command = ["cure", *options, f"--out={tmp_path}/cure", "--remedies=instruction"]
    assert CliRunner().invoke(app, cure_command).exit_code == 0
    set_response(server, "{3}")
    for command in (["run", *options, "--shots=0", f"--out={tmp_path}/run"], [*cure_command, "--overwrite"]):
        assert "has changed" in str(CliRunner().invoke(app, command).exception)
