"""Error handling of the OpenAI-compatible engine, against a mock server. `test_served.py` uses a real server."""

import base64
import io
import json
import logging
import math
import threading
from dataclasses import replace

import pytest
from helpers import collect_responses, make_dataset, read_rows, save_noise_image
from openai_server import evaluate_served_model, list_image_urls, make_completion
from PIL import Image

import vicl
from vicl.core.records import Decoding, Request, Response
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines import openai_engine
from vicl.engines.models import resolve_model
from vicl.engines.openai_protocol import build_completion_arguments, encode_data_url, read_completion

KEY = "sk-made/up-for-the-tests-0123456789"
QUESTIONS = [Request((), (f"Question {number}",), ("2", "3"), number) for number in range(12)]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (500, {"error": {"message": "Out of memory."}}, "status 500: Out of memory"),
        (429, {"error": {"message": "Slow down"}}, "status 429: Slow down"),
        (401, {}, "set OPENAI_API_KEY"),
        (0, "", "dropped the connection"),
        (200, "", "not a finished chat completion"),
        (200, "<html>Log in</html>", "not a finished chat completion"),
        (200, {"choices": []}, "not a finished chat completion"),
        (200, {"error": {"message": "Busy"}}, "not a finished chat completion"),
        (200, make_completion(ending=None), "not a finished chat completion"),
        (200, make_completion(content=3), "not a finished chat completion"),
        (200, make_completion(None), "empty response"),
        (200, make_completion(" \n"), "empty response"),
        (200, make_completion("", "length"), "raise --max-tokens"),
        (200, make_completion(ending="abort"), r"aborted a response \(abort\)"),
    ],
)
def test_engine_yields_received_responses_before_raising(mock, status, body, message):
    mock.respond, received = lambda number, _: (status, body) if number == 2 else (200, make_completion()), {}
    with pytest.raises(vicl.ViclError, match=message):
        for batch in mock.engine().answer(QUESTIONS, Decoding()):
            received |= batch
    assert received == dict.fromkeys([0, 1], Response("{2}", None)) and len(mock.seen) == 3


def test_evaluate_rerun_requests_only_failed_rows(mock, birds, tmp_path):
    job = {"shots": [0], "out": tmp_path / "run", "engine": "openai", "engine_options": mock.options, "progress": False}
    mock.respond = lambda number, _: (503, "") if number == 6 else (200, make_completion("I see 3 legs."))
    with pytest.raises(vicl.ViclError, match="status 503"):
        vicl.evaluate("m", birds, **job)
    results = vicl.evaluate("m", birds, **job)
    assert len(results) == 12 and set(results["reply"]) == {"I see 3 legs."} and set(results["choice"]) == {"3"}
    assert len(mock.seen) == 12 + 1 + 2  # 12 rows, 1 failed request, 1 server check per run


@pytest.mark.parametrize(
    "refusal",
    [
        (200, make_completion(ending="content_filter")),
        (200, make_completion(None, refusal="No.")),
        (400, {"error": {"message": "The image was filtered", "code": "content_filter"}}),
    ],
)
def test_evaluate_records_filtered_image_and_continues(mock, birds, tmp_path, caplog, refusal):
    first_query = vicl.load_data(birds).query("role == 'query'").iloc[0]  # the query that the server check uses
    filtered_url = encode_data_url(make_image_ref(first_query["image"]))
    mock.respond = lambda _, body: refusal if filtered_url in list_image_urls(body) else (200, make_completion())
    results = evaluate_served_model(mock, birds, out=tmp_path)
    refused = results[results["status"] == "refused"]
    assert len(results) == 36 and list(refused["id"]) == [first_query["id"]] * 3 and refused["choice"].isna().all()
    assert f"3 requests, on {first_query['id']}" in caplog.text
    mock.seen.clear()
    assert evaluate_served_model(mock, birds, out=tmp_path).equals(results) and not mock.seen


def test_engine_stops_on_persistent_400_and_retries_transient_400(mock):
    credit_error, received = (400, {"error": {"message": "Your credit balance is too low"}}), {}
    mock.respond = lambda number, _: credit_error if number in (1, *range(5, 99)) else (200, make_completion())
    with pytest.raises(vicl.ViclError, match="credit balance"):
        for batch in mock.engine().answer(QUESTIONS, Decoding()):
            received |= batch
    assert received == dict.fromkeys(range(3), Response("{2}", None))


def test_engine_supports_reasoning_model_and_extra_body_fields(mock, birds):
    def handle_request(_, body):
        if field := next((name for name in ("temperature", "logprobs") if name in body), None):
            return 400, {"error": {"message": f"Unsupported parameter: '{field}' is not supported with this model."}}
        reasoning_token_count = min(2000, body["max_completion_tokens"])
        usage = {
            "completion_tokens": reasoning_token_count,
            "completion_tokens_details": {"reasoning_tokens": reasoning_token_count},
        }
        return 200, make_completion(
            "{2}" if reasoning_token_count == 2000 else "", "stop" if reasoning_token_count == 2000 else "length", usage
        )

    mock.respond = handle_request
    results = evaluate_served_model(mock, birds, options={"body": {"reasoning_effort": "low"}})
    assert set(results["choice"]) == {"2"} and set(results["decoding"]) == {"the server's own"}
    assert all(body["reasoning_effort"] == "low" for _, body in mock.seen) and len(mock.seen) < 36 + 15


@pytest.mark.parametrize("image_limit", [0, 1, 3, 4, 5])
def test_evaluate_detects_dropped_images_before_run(mock, birds, tmp_path, image_limit):
    def handle_request(_, body):
        text_token_count = sum(len(part.get("text", "")) for part in body["messages"][0]["content"]) // 4
        return 200, make_completion(
            usage={"prompt_tokens": text_token_count + 256 * min(image_limit, len(list_image_urls(body)))}
        )

    mock.respond = handle_request
    if image_limit == 5:
        assert len(evaluate_served_model(mock, birds, shots=4)) == 24
        return
    with pytest.raises(vicl.ViclError, match="silently drops images"):
        evaluate_served_model(mock, birds, shots=4, out=tmp_path)
    assert len(mock.seen) == 4 and vicl.load_results(tmp_path).empty


def test_engine_falls_back_to_legacy_max_tokens(mock):
    def handle_request(_, body):
        limit = body.get("max_tokens", 900)
        return 200, make_completion("x" * limit, "length", {"completion_tokens": limit})

    mock.respond = handle_request
    responses = collect_responses(mock.engine(), [replace(request, labels=()) for request in QUESTIONS], Decoding(8))
    assert {len(response.text) for response in responses} == {8} and len(mock.seen) == len(QUESTIONS) + 1


@pytest.mark.parametrize("known", [True, False])
def test_engine_sets_cache_breakpoint_at_end_of_context(mock, birds, known):
    refusal = 400, {"error": {"message": "Unknown parameter."}}
    mock.respond = lambda _, body: (200, make_completion()) if known or "breakpoint" not in str(body) else refusal
    assert set(evaluate_served_model(mock, birds, "gpt-5.6", shots=2)["status"]) == {"ok"}
    last_body = mock.seen[-1][1]
    has_breakpoint = ["prompt_cache_breakpoint" in part for part in last_body["messages"][0]["content"]]
    assert has_breakpoint == [False, False, False, known, False, False] and last_body["top_logprobs"] == 20


def test_engine_retries_transient_errors(mock):
    mock.respond = lambda number, _: ([429, 500, 200][number], make_completion())
    assert collect_responses(mock.engine(retries=2), QUESTIONS[:1], Decoding()) == [Response("{2}", None)]


def test_engine_times_out_on_unresponsive_server(mock):
    release_event = threading.Event()
    mock.respond = lambda *_: (release_event.wait(30) and 0, "")
    with pytest.raises(vicl.ViclError, match="did not answer in time"):
        collect_responses(mock.engine(timeout=0.1), QUESTIONS, Decoding())
    release_event.set()


def test_engine_bounds_concurrency_and_keeps_in_flight_responses(mock):
    barrier, failure_event, received = threading.Barrier(3, timeout=30), threading.Event(), {}
    engine = mock.engine(concurrency=3)
    send_request = engine.server.send_request

    def handle_request(_, body):
        question = body["messages"][0]["content"][0]["text"]
        barrier.wait()
        return (500, "") if question == "Question 3" else (200, make_completion(question))

    def send_after_failure(request, decoding):
        try:
            response = send_request(request, decoding)
        except vicl.ViclError:
            threading.Timer(0.3, failure_event.set).start()
            raise
        assert request.seed < 3 or failure_event.wait(30)
        return response

    mock.respond, engine.server.send_request = handle_request, send_after_failure
    with pytest.raises(vicl.ViclError, match="status 500"):
        for batch in engine.answer(QUESTIONS, Decoding()):
            received |= batch
    assert {index: response.text for index, response in received.items()} == {
        n: f"Question {n}" for n in (0, 1, 2, 4, 5)
    }
    assert len(mock.seen) == 6


def test_engine_yields_responses_while_request_is_pending(mock, monkeypatch):
    monkeypatch.setattr(openai_engine, "SECONDS_A_BATCH", 0.05)
    release_event = threading.Event()
    mock.respond = lambda number, _: (200 if number == 0 or release_event.wait(30) else 500, make_completion())
    batches = mock.engine().answer(QUESTIONS[:2], Decoding())
    assert list(next(batches)) == [0]
    release_event.set()
    assert [list(batch) for batch in batches] == [[1]]


@pytest.mark.parametrize(
    "error_response",
    [
        (401, {"error": {"message": f"Wrong key {KEY[:20]}***"}}),
        (400, {"error": {"message": f"{'long ' * 72}{KEY}"}}),
        (500, json.dumps({"detail": [KEY]}).replace("/", r"\/")),
        (502, f"<html>{KEY}</html>"),
        (200, {"choices": KEY}),
        (200, make_completion(ending=KEY)),
    ],
)
def test_api_key_is_sent_to_server_and_redacted_elsewhere(
    mock, birds, tmp_path, monkeypatch, caplog, capsys, error_response
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    mock.respond = lambda number, _: (
        error_response if number >= 13 else (200, make_completion(f"{KEY} {{2}}", reasoning=KEY))
    )
    job = {"shots": [0], "out": tmp_path / "run", "engine": "openai", "engine_options": mock.options, "thinking": True}
    with caplog.at_level(logging.DEBUG):
        results = vicl.evaluate("m", birds, **job)
        with pytest.raises(vicl.ViclError) as raised:
            vicl.evaluate("m", birds, seed=1, **job)
    assert {header for header, _ in mock.seen} == {f"Bearer {KEY}"} and set(results["reply"]) == {"[key] {2}"}
    assert raised.value.__cause__ is None and raised.value.__context__ is None
    files = [path.read_bytes().decode("latin-1") for path in job["out"].rglob("*") if path.is_file()]
    assert KEY[8:20] not in "".join([str(raised.value), caplog.text, *capsys.readouterr(), results.to_csv(), *files])


def test_placeholder_api_key_is_not_redacted_from_responses(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "2")
    assert collect_responses(mock.engine(), QUESTIONS[:1], Decoding())[0].text == "{2}"


def test_engine_rejects_invalid_api_key_without_printing_it(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(vicl.ViclError, match="Set it again") as raised:
        mock.engine()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("url", ["127.0.0.1:8000/v1", "http://", "http://127.0.0.1:port/v1", "ftp://127.0.0.1", ""])
def test_engine_rejects_invalid_base_url(url):
    with pytest.raises(vicl.ViclError, match="not an HTTP URL"):
        openai_engine.load(resolve_model("m", "openai", options={"base_url": url}))


def test_engine_sends_images_losslessly_and_encodes_each_once(mock, tmp_path):
    demonstration_image, query_image = (
        make_image_ref(save_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(2)
    )
    engine = mock.engine(concurrency=4)
    collect_responses(engine, [Request((demonstration_image, "{2}"), (query_image, "?"), ("2",))] * 8, Decoding())
    content = mock.seen[-1][1]["messages"][0]["content"]
    assert [part["type"] for part in content] == ["image_url", "text"] * 2
    for part, image in zip(content[::2], (demonstration_image, query_image), strict=True):
        data = base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,"))
        assert Image.open(io.BytesIO(data)).tobytes() == load_image_ref(image).tobytes()
    assert engine.server._data_url.cache_info().misses == 2


def resolve_served_model(name, thinking=False, **options):
    return resolve_model(name, "openai", thinking=thinking, options={"base_url": "http://127.0.0.1/v1", **options})


def test_build_completion_arguments_uses_family_fields():
    def get_fields(model):
        arguments = build_completion_arguments(model, QUESTIONS[7], model.get_decoding(), str)
        return {name: value for name, value in arguments.items() if name not in ("model", "messages")}

    assert get_fields(resolve_served_model("hosted")) == {
        "temperature": 0,
        "max_completion_tokens": 512,
        "extra_body": {},
    }
    assert get_fields(resolve_served_model("hosted", legacy_max_tokens=True)) == {
        "temperature": 0,
        "max_tokens": 512,
        "extra_body": {},
    }
    table_6 = {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5, "max_completion_tokens": 512, "seed": 7}
    assert get_fields(resolve_served_model("Qwen/Qwen3-VL-4B-Instruct")) == {**table_6, "extra_body": {"top_k": 20}}
    for name in ("Qwen/Qwen3.5-4B", "qwen3.5:35b-a3b", "google/gemma-4-12B-it"):
        assert get_fields(resolve_served_model(name))["extra_body"]["chat_template_kwargs"] == {
            "enable_thinking": False
        }
    assert get_fields(resolve_served_model("hosted", body={"temperature": None})) == {
        "max_completion_tokens": 512,
        "extra_body": {},
    }


USAGE = {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 64}}
HIDDEN = {"prompt_tokens_details": None, "completion_tokens_details": {"reasoning_tokens": 512}}


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("hosted", make_completion(usage=USAGE), Response("{2}", None, prompt_tokens=90, cached_tokens=64)),
        ("hosted", make_completion("It has", "length"), Response("It has", None, truncated=True)),
        ("hosted", make_completion(None, "length", HIDDEN), Response("", None, truncated=True)),
        ("hosted", make_completion(reasoning="{3}?"), Response("{2}", None, thought="{3}?")),
        ("hosted", make_completion(reasoning=None, reasoning_content="{3}?"), Response("{2}", None, thought="{3}?")),
        ("hosted", make_completion("<think>{3}?</think>\n{2}"), Response("{2}", None, thought="{3}?")),
        ("Qwen/Qwen3.5-4B", make_completion("{3}?</think>\n\n{2}"), Response("{2}", None, thought="{3}?")),
        ("Qwen/Qwen3.5-4B", make_completion("{3}?", "length"), Response("", None, True, "{3}?")),
        (
            "Qwen/Qwen3.5-4B",
            make_completion("{2} as", "length", reasoning="{3}?"),
            Response("{2} as", None, True, "{3}?"),
        ),
        (
            "google/gemma-4-E4B-it",
            make_completion("<|channel>{3}?<channel|>{2}"),
            Response("{2}", None, thought="{3}?"),
        ),
    ],
)
def test_read_completion_parses_reasoning_and_usage(name, body, expected):
    assert read_completion(resolve_served_model(name, thinking=name != "hosted"), json.dumps(body)) == expected


def make_oracle_handler(birds, zero_shot, follow_up):
    """Return a handler that is always correct. It formats zero-shot answers by `zero_shot`, and others in braces."""
    labels = {encode_data_url(make_image_ref(birds / row["file_name"])): row["label"] for row in read_rows(birds)}

    def handle_request(_, body):
        first_message, *later_messages = body["messages"]
        image_labels = [
            labels[part["image_url"]["url"]] for part in first_message["content"] if part["type"] == "image_url"
        ]
        pattern = follow_up if later_messages else zero_shot if len(image_labels) == 1 else "{{{}}}"
        return 200, make_completion(pattern.format(image_labels[-1]))

    return handle_request


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero_shot", "follow_up", "read_from", "verdict"),
    [
        ("Birds usually have 2 legs, but this one has {}.", "", "prose", "grounded"),
        ("As many as the picture shows.", "{{{}}}", "follow-up", "grounded"),
        ("As many as the picture shows.", "I said so.", "unreadable", "inconclusive"),
    ],
)
def test_diagnose_reports_no_gain_for_format_only_change(mock, tmp_path, zero_shot, follow_up, read_from, verdict):
    birds = make_dataset(tmp_path / "many", pairs=36)
    mock.respond = make_oracle_handler(birds, zero_shot, follow_up)
    results = vicl.evaluate("m", birds, [0, 2], 1, engine="openai", engine_options=mock.options, progress=False)
    [diagnosis] = vicl.diagnose(results).itertuples()
    assert set(results.query("shots == 0")["read_from"]) == {read_from} and diagnosis.paper_gain == 1
    assert diagnosis.verdict == verdict and not diagnosis.counterfactual_gain > 0
    assert diagnosis.missing.startswith("readable replies") == (read_from == "unreadable")
    assert sum(len(body["messages"]) > 1 for _, body in mock.seen) == (0 if read_from == "prose" else 36)


@pytest.mark.parametrize("limit", [20, 5, 0])
def test_engine_lowers_top_logprobs_to_server_limit(mock, limit):
    def make_token(text, **others):
        top_logprobs = [{"token": f" {other}", "logprob": math.log(p)} for other, p in others.items()]
        return {"token": text, "logprob": math.log(0.6), "top_logprobs": top_logprobs}

    def handle_request(_, body):
        if body.get("top_logprobs", 0) > limit:
            return 400, {"error": {"message": "Too many top_logprobs"}}
        response = make_completion("I see 3")
        response["choices"][0]["logprobs"] = limit and {
            "content": [make_token("I"), make_token(" see"), make_token(" 3", two=0.2, many=0.1)]
        }
        return 200, response

    mock.respond = handle_request
    for response in collect_responses(mock.engine(), QUESTIONS, Decoding()):
        assert (*(response.probabilities or ()), response.label_mass) == (
            pytest.approx((0.25, 0.75, 0.8)) if limit else (None,)
        )
    assert len(mock.seen) == len(QUESTIONS) + [20, 5, 0].index(limit)
