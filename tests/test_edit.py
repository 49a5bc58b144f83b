"""Image editing: the real Gemini client against a loopback server, and a tiny diffusers pipeline."""

import io
import json
import signal
import subprocess
import sys
import threading
from importlib.metadata import distribution
from pathlib import Path

import pytest
from filelock import FileLock
from gemini_server import KEY, REFUSALS, make_error, make_image_response, make_inline_part, make_png, make_response
from helpers import save_noise_image, write_rows
from PIL import Image
from typer.testing import CliRunner
from workshops import annotate_all, write_recipe

import vicl
from vicl import ViclError
from vicl.core.files import compute_hash
from vicl.editing.synthetic import DiscPainter
from vicl.editing.workshop import Workshop
from vicl.run.cli import app
from vicl.testing import save_tiny_editor

VICL = Path(sys.executable).parent / "vicl"
TWO = {"labels": ["green", "pink"], "subjects": {"frog": "green", "flamingo": "pink"}}


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contains_key(directory):
    return any(KEY.encode() in path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr("tenacity.wait_exponential_jitter", lambda **_: lambda _: 0)


@pytest.fixture
def small(tmp_path):
    """A recipe of four base images, each with one edit."""
    return write_recipe(tmp_path, pictures=2, **TWO)


@pytest.mark.slow
def test_edit_annotate_finalize_and_evaluate_end_to_end(gemini, tiny, tmp_path):
    recipe, out = write_recipe(tmp_path, pictures=6, **TWO), tmp_path / "animals"
    error_responses = [
        make_error(429, "RESOURCE_EXHAUSTED", "Slow down."),
        None,
        make_error(503, "UNAVAILABLE", "Overloaded."),
        None,
    ]
    error_responses += [(200, body) for body in REFUSALS.values()]
    gemini.respond = lambda request: (
        dict(enumerate(error_responses)).get(request.number) or make_image_response(request)
    )

    output = run_command("data", "edit", recipe, "--out", out, "--workers", 1)
    assert "Of 20 calls, 16 are done, 4 were refused and 0 are missing." in output
    assert all(f"1 refused: {reason}\n" in output for reason in REFUSALS)
    assert len(gemini.seen) == 22 and [gemini.seen[n].prompt for n in (0, 2)] == [gemini.seen[n].prompt for n in (1, 3)]
    assert {(request.model, request.key) for request in gemini.seen} == {("gemini-nano-banana-2.1", KEY)}
    assert gemini.seen[0].config["imageConfig"] == {"aspectRatio": "1:1", "imageSize": "1K"}

    records = {path.stem: json.loads(path.read_text()) for path in (out / "calls").iterdir()}
    assert sorted(record["refusal"] for record in records.values() if "refusal" in record) == sorted(REFUSALS)
    for call, path in Workshop(out).list_completed_calls():
        (request,) = (
            request for request in gemini.seen if make_png(request.number, request.prompt) == path.read_bytes()
        )
        assert (call.prompt, call.model) == (request.prompt, request.model)
        assert call.example["source_type"] == ("edited" if request.picture else "generated")
        if request.picture:
            assert (
                Image.open(io.BytesIO(request.picture)).tobytes()
                == Image.open(Workshop(out).find_image(call.base)).tobytes()
            )
    assert "This run made 0." in run_command("data", "edit", recipe, "--out", out) and len(gemini.seen) == 22

    annotate_all(out, "first script")
    annotate_all(out, "second script")
    assert "counterfactual  color  8         0         8           100.0" in run_command("data", "finalize", out)
    assert "No problems." in run_command("data", "check", tmp_path / "animals-final", "--shots", 2)
    results = vicl.evaluate(tiny(), tmp_path / "animals-final", 2, 2, tmp_path / "run", max_tokens=2, progress=False)
    assert len(results) == 8 * 2 and set(results["subset"]) == {"real", "counterfactual"}
    assert vicl.make_report(tmp_path / "run").path.exists() and not contains_key(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT], ids=lambda sign: sign.name)
def test_edit_resumes_after_signal_without_repeating_calls(sign, gemini, small, tmp_path):
    arrival_event, resume_event, billed_images = threading.Event(), threading.Event(), []

    def handle_request(request):
        if request.number == 3:
            arrival_event.set()
            resume_event.wait(60)
            if sign == signal.SIGKILL:
                return 0, None
        billed_images.append(make_png(request.number, request.prompt))
        return make_image_response(request)

    gemini.respond = handle_request
    arguments = [VICL, "data", "edit", small, "--out", tmp_path / "out", "--workers", "1"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert arrival_event.wait(120)
        process.send_signal(sign)
        assert sign == signal.SIGKILL or any("Waiting for" in output_line for output_line in process.stderr)
        resume_event.set()
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode and len(Workshop(tmp_path / "out").list_completed_calls()) == (
        3 if sign == signal.SIGKILL else 4
    )
    assert set(vicl.edit(small, tmp_path / "out").calls["state"]) == {"done"}
    assert len(billed_images) == 8 and sorted(billed_images) == sorted(
        path.read_bytes() for _, path in Workshop(tmp_path / "out").list_completed_calls()
    )


def test_edit_enforces_max_calls_across_threads_and_by_default(gemini, tmp_path):
    assert vicl.edit("color", tmp_path, max_calls=7, workers=8).made == len(gemini.seen) == 7
    outcome = vicl.edit("color", tmp_path)
    assert len(gemini.seen) == 107 and "253 are missing" in repr(outcome) and "raise --max-calls" in repr(outcome)


def test_edit_dry_run_lists_calls_without_key_or_writes(gemini, small, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("GEMINI_API_KEY")
        output = run_command("data", "edit", small, "--out", tmp_path / "out", "--dry-run")
    assert not gemini.seen and not (tmp_path / "out").exists() and "up to 8 of them" in output
    vicl.edit(small, tmp_path / "out", workers=1)
    assert [output_line.split(maxsplit=4)[4] for output_line in output.splitlines()[1:9]] == [
        request.prompt for request in gemini.seen
    ]


@pytest.mark.slow
def test_edit_reports_missing_api_key_in_one_line(gemini, tmp_path, monkeypatch):
    monkeypatch.delenv("GEMINI_API_KEY")
    result = subprocess.run([VICL, "data", "edit", "color", "--out", tmp_path / "out"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "") and not (tmp_path / "out").exists()
    assert result.stderr == "Error: Gemini needs a key. Set the environment variable GEMINI_API_KEY.\n"


@pytest.mark.parametrize(
    ("response", "requests", "message"),
    [
        (make_error(400, "INVALID_ARGUMENT", f"API key not valid: {KEY}"), 1, "API key not valid"),
        (make_error(400, "FAILED_PRECONDITION", "Turn on billing."), 1, "Turn on billing"),
        (make_error(403, "PERMISSION_DENIED", f"Consumer {KEY} is suspended."), 1, "status 403"),
        (make_error(404, "NOT_FOUND", "No such model."), 1, "get retired"),
        (make_error(429, "RESOURCE_EXHAUSTED", "Slow down."), 8, "run again later"),
        (make_error(429, "RESOURCE_EXHAUSTED", "Quota exceeded, limit: 0, model: x"), 1, "Turn on billing"),
        (make_error(503, "UNAVAILABLE", "Overloaded."), 8, "status 503"),
        ((307, {}), 1, "status 307"),
        ((200, f"<html>Log in, {KEY}</html>"), 1, "No response from"),
        ((0, None), 1, "No response from"),
    ],
)
def test_edit_stops_on_error_and_keeps_completed_calls(response, requests, message, gemini, small, no_waits, tmp_path):
    gemini.respond = lambda request: make_image_response(request) if request.number < 3 else response
    with pytest.raises(ViclError, match=message) as raised:
        vicl.edit(small, tmp_path, workers=1)
    assert len(gemini.seen) == 3 + requests and KEY not in str(raised.value) and raised.value.__suppress_context__
    gemini.respond = make_image_response
    assert vicl.edit(small, tmp_path).made == 5 and not contains_key(tmp_path)


def test_edit_continues_after_rejected_request(gemini, small, tmp_path):
    gemini.respond = lambda request: (
        make_error(400, "INVALID_ARGUMENT", "Bad.") if "frog" in request.prompt else make_image_response(request)
    )
    with pytest.raises(ViclError, match=r"2 of the calls were turned away.*Bad"):
        vicl.edit(small, tmp_path, max_calls=4, workers=1)
    assert len(Workshop(tmp_path).list_completed_calls()) == 4


@pytest.mark.parametrize(
    ("respond", "reason"),
    [
        (
            lambda request: make_response({"text": f"Not with {KEY}\x1b[2J"}),
            "it answered in words: Not with [the key]\x1b[2J",
        ),
        (lambda request: make_response(make_inline_part(make_png(1), thought=True)), "it stopped: STOP"),
        (lambda request: make_response(make_inline_part(request.picture)), "the picture came back unchanged"),
        (lambda request: make_response(make_inline_part(make_png(1)[:99])), "what came back is not a readable picture"),
    ],
)
def test_edit_retries_refusals_only_with_retry_refused(respond, reason, gemini, small, tmp_path):
    gemini.respond = lambda request: respond(request) if request.picture else make_image_response(request)
    outcome = vicl.edit(small, tmp_path)
    assert list(outcome.calls["reason"].dropna()) == [reason] * 4 and "\x1b" not in repr(outcome)
    gemini.respond = make_image_response
    assert not contains_key(tmp_path) and vicl.edit(small, tmp_path).made == 0
    assert (
        vicl.edit(small, tmp_path, retry_refused=True).made == 4 and len(Workshop(tmp_path).list_completed_calls()) == 8
    )


def test_edit_makes_only_new_calls_after_recipe_change(gemini, small, tmp_path, monkeypatch):
    vicl.edit(small, tmp_path)
    assert vicl.edit(write_recipe(tmp_path, pictures=3, **TWO), tmp_path).made == 4
    monkeypatch.delenv("GEMINI_API_KEY")
    assert vicl.edit(write_recipe(tmp_path, pictures=3, question="Which hue?", **TWO), tmp_path).made == 0
    assert [call.example["question"] for call, _ in Workshop(tmp_path).list_completed_calls()] == ["Which hue?"] * 12


def test_edit_defaults_to_a_model_that_the_sdk_lists(gemini, small, tmp_path):
    vicl.edit(small, tmp_path, max_calls=1)
    sdk_models = distribution("google-genai").locate_file("google/genai/_gaos/types/interactions/model.py").read_text()
    assert f'"{gemini.seen[0].model}"' in sdk_models and gemini.seen[0].model != "gemini-3.1-flash-image"


def test_edit_resumes_with_the_model_of_an_earlier_default(gemini, small, tmp_path):
    vicl.edit(small, tmp_path, model="gemini-3.1-flash-image", max_calls=1)
    assert vicl.edit(small, tmp_path).made == 7
    assert {request.model for request in gemini.seen} == {"gemini-3.1-flash-image"}


def test_edit_drops_a_seed_that_the_model_rejects(gemini, small, tmp_path):
    rejection = make_error(400, "INVALID_ARGUMENT", "Request contains an invalid argument.")
    gemini.respond = lambda request: rejection if "seed" in request.config else make_image_response(request)
    assert vicl.edit(small, tmp_path, workers=1).made == 8
    assert ["seed" in request.config for request in gemini.seen] == [True] + [False] * 8


def test_edit_rejects_model_change_and_concurrent_run(gemini, small, tmp_path):
    vicl.edit(small, tmp_path, model="gemini-3-pro-image", max_calls=1)
    with pytest.raises(ViclError, match="were made with --model gemini-3-pro-image"):
        vicl.edit(small, tmp_path, model="gemini-nano-banana-2.1")
    with FileLock(tmp_path / f".{compute_hash('color')}.lock"), pytest.raises(ViclError, match="Another run"):
        vicl.edit(small, tmp_path, model="gemini-3-pro-image")
    assert len(gemini.seen) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"editor": "gemnii"}, "Did you mean 'gemini'"),
        ({"options": {"api_key": KEY}}, "Set GEMINI_API_KEY"),
        ({"options": {"steps": 4}}, "Unknown gemini option 'steps'"),
        ({"max_calls": -1}, "'max_calls' cannot be -1"),
        ({"workers": 0}, "'workers' cannot be 0"),
    ],
)
def test_edit_rejects_invalid_argument_before_any_call(arguments, message, gemini, tmp_path):
    with pytest.raises(ViclError, match=message):
        vicl.edit("color", tmp_path / "out", **arguments)
    assert not gemini.seen and not (tmp_path / "out").exists()


def test_edit_regenerates_source_images_without_exif(gemini, tmp_path):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "a private camera"})
    (source_directory := tmp_path / "own").mkdir()
    Image.new("RGB", (2000, 1000), "tan").save(source_directory / "emu.jpg", exif=exif)
    write_rows(source_directory, [{"file_name": "emu.jpg", "subject": "emu", "label": 2, "prior_label": 2}])
    vicl.edit("counting", out := tmp_path / "out", source=source_directory, workers=1)
    assert (
        Image.open(io.BytesIO(sent_image := gemini.seen[0].picture)).size == (512, 1024)
        and b"private" not in sent_image
    )
    assert "emu, still with exactly two legs" in gemini.seen[0].prompt
    calls = {call.example["label"]: call for call, _ in Workshop(out).list_completed_calls()}
    assert (calls["2"].base, calls["2"].example["source_type"], calls["2"].example["subset"]) == (
        "emu.jpg",
        "regenerated",
        "real",
    )
    assert {(calls[label].base, calls[label].example["subset"]) for label in "1345"} == {
        (calls["2"].key, "counterfactual")
    }
    assert len({call.example["group"] for call in calls.values()}) == 1


@pytest.fixture
def pairs(tmp_path):
    rows = [("mug", "left", "table"), ("cat", "behind", "sofa")]
    names = (save_noise_image(tmp_path / "pairs" / f"{number}.png", 900 + number).name for number in range(2))
    columns = ("file_name", "subject", "label", "other")
    return write_rows(tmp_path / "pairs", [dict(zip(columns, (next(names), *row), strict=True)) for row in rows])


def test_edit_uses_only_proposals_that_change_only_the_relation(gemini, pairs, tmp_path):
    proposals = ["a table on top of a mug", "the mug to the left of the table", "the mug underneath the table"]
    proposals += ["the broken mug behind the table", "The mug is behind the table.", "the mug on top of the table"]
    gemini.respond = lambda request: (
        make_image_response(request)
        if "imageConfig" in request.config
        else make_response({"text": "\n".join(proposals)})
    )
    assert len(vicl.edit("spatial", tmp_path, source=pairs, dry_run=True).calls) == 8
    calls = vicl.edit("spatial", tmp_path, source=pairs, workers=1).calls
    assert calls[["step", "label", "state"]].to_numpy().tolist() == [
        ["regenerate", "left", "done"],
        ["propose", "", "done"],
        ["edit", "bottom", "done"],
        ["edit", "behind", "done"],
        ["regenerate", "behind", "done"],
        ["propose", "", "refused"],
    ]
    assert "strangest: to the right of, in front of, behind, on top of, underneath." in gemini.seen[1].prompt
    assert "the mug is underneath the table" in gemini.seen[2].prompt
    assert vicl.edit("spatial", tmp_path, source=pairs).made == 0


@pytest.mark.slow
def test_diffusers_editor_runs_tiny_flux_pipeline(small, pairs, tmp_path):
    model = save_tiny_editor(tmp_path / "tiny")
    assert json.loads((model / "model_index.json").read_text())["_class_name"] == "Flux2KleinPipeline"
    arguments = ["--editor", "diffusers", "--model", model, "--option", "height=64", "--option", "width=64"]
    assert "8 are done" in run_command("data", "edit", small, "--out", tmp_path / "out", *arguments)
    images = [Image.open(path) for _, path in Workshop(tmp_path / "out").list_completed_calls()]
    assert len({image.tobytes() for image in images}) == 8 and {image.size for image in images} == {(64, 64)}

    output = run_command(
        "data",
        "edit",
        "spatial",
        "--out",
        tmp_path / "out",
        "--source",
        pairs,
        "--proposer",
        model / "text_encoder",
        *arguments,
    )
    assert "2 are done" in output and "2 refused: no proposal changed the relation alone" in output
    with pytest.raises(ViclError, match="Unknown diffusers option 'steps'"):
        vicl.edit(small, tmp_path / "other", editor="diffusers", model=model, options={"steps": 2})


def test_finalize_rejects_corrupt_record_and_newer_format(small, tmp_path):
    vicl.edit(small, tmp_path, editor=DiscPainter())
    next((tmp_path / "calls").iterdir()).write_text("{")
    with pytest.raises(ViclError, match=r"json is damaged"):
        vicl.finalize(tmp_path)
    (tmp_path / "workshop.json").write_text('{"format": 2}')
    with pytest.raises(ViclError, match="Upgrade vicl"):
        vicl.finalize(tmp_path)
