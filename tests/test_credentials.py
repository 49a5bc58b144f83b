"""A credential in the engine options reaches the server, and no file."""

import json
import os
from dataclasses import replace

import pytest
from openai_server import evaluate_served_model, make_completion
from test_run import run_command

import vicl
from vicl.engines.models import resolve_model

BODY = {"extra_headers": {"Authorization": "Bearer first-credential"}, "client_secret": "second-credential"}
BODY |= {"tenant_pin": 918273645546, "reasoning_effort": "low"}
CREDENTIALS = (b"first-credential", b"second-credential", b"918273645546")


@pytest.fixture(autouse=True)
def restore_environment():
    yield
    for name in [name for name in os.environ if name.startswith("VICL_BODY_")]:
        del os.environ[name]


def find_leaks(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return [path.name for path in files if any(credential in path.read_bytes() for credential in CREDENTIALS)]


def has_received_body(mock):
    return bool(mock.seen) and all(BODY.items() <= body.items() for _, body in mock.seen)


@pytest.mark.slow
def test_vicl_run_writes_no_credential(mock, birds, tmp_path):
    options = ["--engine=openai", f"--base-url={mock.url}", f"--engine-option=body={json.dumps(BODY)}"]
    process = run_command("run", "--model=m", f"--data={birds}", "--shots=0", f"--out={tmp_path}/run", *options)
    assert process.returncode == 0, process.stderr
    assert (
        has_received_body(mock) and list(tmp_path.glob("run/notebooks/m_*.ipynb")) and not find_leaks(tmp_path / "run")
    )


def test_evaluate_redacts_a_server_that_echoes_its_request(mock, birds, tmp_path):
    mock.respond = lambda _, body: (200, make_completion(f"{{2}} {body['client_secret']}"))
    results = evaluate_served_model(mock, birds, options={"body": BODY}, out=tmp_path / "run")
    assert has_received_body(mock) and set(results["reply"]) == {"{2} [key]"} and not find_leaks(tmp_path / "run")
    mock.respond = lambda _, body: (500, {"error": {"message": json.dumps({name: body[name] for name in BODY})}})
    with pytest.raises(vicl.ViclError, match="status 500") as raised:
        evaluate_served_model(mock, birds, options={"body": BODY})
    assert not any(credential.decode() in str(raised.value) for credential in CREDENTIALS)


def test_cure_card_contains_no_credential(mock, flock, tmp_path):
    options = {"engine": "openai", "engine_options": mock.options | {"body": BODY}}
    vicl.cure("m", flock, tmp_path / "cure", remedies="instruction", progress=False, **options)
    assert has_received_body(mock) and not find_leaks(tmp_path / "cure")


def test_redaction_keeps_the_key_of_stored_rows(mock, birds, tmp_path):
    evaluate_served_model(mock, birds, options={"body": BODY}, shots=0, out=tmp_path)
    [manifest] = [json.loads(path.read_bytes()) for path in tmp_path.glob("store/manifests/*.json")]
    redacted, literal = manifest["parameters"]["engine_options"], mock.options | {"body": BODY}
    assert redacted != literal and redacted["body"]["reasoning_effort"] == "low"
    model = resolve_model("m", "openai", options=redacted)
    assert model.identity == replace(model, options=literal).identity


def test_body_field_expands_environment_variable(mock, birds, monkeypatch):
    options = {"body": {"client_secret": "$VICL_BODY_SECRET", "other": "$HOME"}}
    with pytest.raises(vicl.ViclError, match=r"\$VICL_BODY_SECRET, which is not set"):
        evaluate_served_model(mock, birds, options=options, shots=0)
    monkeypatch.setenv("VICL_BODY_SECRET", '"second-credential"')
    evaluate_served_model(mock, birds, options=options, shots=0)
    assert {(body["client_secret"], body["other"]) for _, body in mock.seen} == {("second-credential", "$HOME")}


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("vllm", {"model_loader_extra_config": {"client_secret": "x"}}),
        ("vllm", {"kv_transfer_config": {"endpoints": [{"Authorization": "x"}]}}),
        ("openai", {"base_url": "http://127.0.0.1/v1", "body": {"provider": {"api_key": "x"}}}),
    ],
)
def test_resolve_model_rejects_credential_in_persisted_option(engine, options):
    with pytest.raises(vicl.ViclError, match="would be saved"):
        resolve_model("m", engine, options=options, gpu=False, offline=True)
