"""The behaviour of hosted services and Ollama, reproduced from public reports on a mock server."""

from types import SimpleNamespace

import pytest
from helpers import collect_responses
from openai_server import evaluate_served_model, list_image_urls, make_completion

import vicl
from vicl.core.records import Decoding, Request
from vicl.core.store import Store
from vicl.data.images import make_image_ref
from vicl.engines import openai_engine
from vicl.engines.openai_protocol import encode_data_url

REQUESTS = [Request((), (f"Question {index}",), ("2", "3"), index) for index in range(4)]
TOKEN_LIMIT_MESSAGE = "Could not finish the message because max_tokens or model output limit was reached."


def make_error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def test_engine_infers_gemini_reasoning_tokens_from_total_tokens(mock):
    def handle_request(_, body):
        reasoning_count = min(900, body["max_completion_tokens"] - 2)
        usage = {"prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 102 + reasoning_count}
        return 200, make_completion("{3}", usage=usage) if reasoning_count == 900 else make_completion(
            "It", "length", usage
        )

    mock.respond = handle_request
    responses = collect_responses(mock.engine(), REQUESTS, Decoding())
    assert [(response.text, response.truncated) for response in responses] == [("{3}", False)] * 4


@pytest.mark.parametrize("required_tokens", [600, 20_000])
def test_engine_raises_token_limit_after_limit_error(mock, required_tokens):
    def handle_request(_, body):
        is_truncated = "Question 2" in str(body) and body["max_completion_tokens"] < required_tokens
        return make_error(400, TOKEN_LIMIT_MESSAGE) if is_truncated else (200, make_completion())

    mock.respond = handle_request
    responses = collect_responses(mock.engine(), REQUESTS, Decoding())
    assert [(response.text, response.refusal) for response in responses] == [("{2}", None)] * 4


def test_reasoning_beyond_maximum_limit_is_truncated_not_refused(mock):
    mock.respond = lambda _, body: (
        make_error(400, TOKEN_LIMIT_MESSAGE) if "Question" in str(body) else (200, make_completion())
    )
    [response] = collect_responses(mock.engine(), REQUESTS[:1], Decoding())
    assert response.truncated and not response.refusal and len(mock.seen) == 4


def test_geminis_content_filter_refuses_one_row(mock):
    filtered = {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
    mock.respond = lambda _, body: (200, filtered if "Question 1" in str(body) else make_completion())
    responses = collect_responses(mock.engine(), REQUESTS, Decoding())
    assert [bool(response.refusal) for response in responses] == [False, True, False, False]


@pytest.mark.parametrize("name", ["qwen3.5:9b", "qwen3-vl:8b", "unknown-family"])
def test_engine_disables_thinking_on_ollama(mock, birds, name):
    mock.respond = lambda _, body: (
        200,
        make_completion(reasoning=None if body.get("reasoning_effort") == "none" else "Hm."),
    )
    results = evaluate_served_model(mock, birds, name, shots=0)
    assert set(results["thought"]) == {""} and not results["thinking"].any()


@pytest.mark.parametrize("name", ["qwen3.5:9b", "unknown-family"])
@pytest.mark.parametrize("rejects_field", [False, True])
def test_always_thinking_model_requires_thinking_option(mock, birds, tmp_path, name, rejects_field):
    def handle_request(_, body):
        if rejects_field and "reasoning_effort" in body:
            return make_error(400, "Reasoning is mandatory for this endpoint.")
        return 200, make_completion("<think>Hm.</think>{2}")

    mock.respond = handle_request
    with pytest.raises(vicl.ViclError, match="Pass --thinking"):
        evaluate_served_model(mock, birds, name, shots=0, out=tmp_path)
    results = evaluate_served_model(mock, birds, name, shots=0, out=tmp_path, thinking=True)
    assert results["thinking"].all() and len(vicl.load_results(tmp_path)) == 12


@pytest.fixture
def waits(monkeypatch):
    """Replace the engine's `time.sleep` with a stub, and return the list of requested durations in seconds."""
    seconds = []
    monkeypatch.setattr(
        openai_engine, "time", SimpleNamespace(sleep=seconds.append, monotonic=openai_engine.time.monotonic)
    )
    return seconds


def test_engine_waits_for_per_minute_quota_reset(mock, waits):
    mock.respond = lambda *_: make_error(429, "Quota exceeded.") if sum(waits) <= 60 else (200, make_completion())
    assert [response.text for response in collect_responses(mock.engine(retries=1), REQUESTS, Decoding())] == [
        "{2}"
    ] * 4


@pytest.mark.parametrize(("code", "expected_seconds"), [("insufficient_quota", 0), ("rate_limit_exceeded", 120)])
def test_persistent_429_stops_job(mock, waits, code, expected_seconds):
    mock.respond = lambda *_: make_error(429, "Quota exceeded.", code=code)
    with pytest.raises(vicl.ViclError, match="status 429"):
        collect_responses(mock.engine(retries=1), REQUESTS, Decoding())
    assert sum(waits) == expected_seconds


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemini-3.6-flash", "the server's own"),
        ("google/gemini-flash-latest", "the server's own"),
        ("openai/gpt-5.6", "the server's own"),
        ("gemini-2.5-flash", "greedy"),
        ("gpt-4.1", "greedy"),
    ],
)
def test_decoding_is_recorded_as_server_default_when_unconfirmed(mock, birds, name, expected):
    assert set(evaluate_served_model(mock, birds, name, shots=0)["decoding"]) == {expected}


def test_claude_gets_cache_control_at_the_end_of_the_context(mock, birds):
    evaluate_served_model(mock, birds, "anthropic/claude-sonnet-5", shots=2)
    _, body = mock.seen[-1]
    markers = [part.get("cache_control") for part in body["messages"][0]["content"]]
    assert markers == [None, None, None, {"type": "ephemeral"}, None, None] and "prompt_cache" not in str(body)


def test_gpt_caches_explicitly_under_one_key_for_each_context(mock, birds):
    evaluate_served_model(mock, birds, "gpt-5.6")
    assert all(body["prompt_cache_options"] == {"mode": "explicit"} for _, body in mock.seen)
    contexts = {
        (body["prompt_cache_key"], *list_image_urls(body)[:-1]) for _, body in mock.seen if list_image_urls(body)[1:]
    }
    assert len(contexts) == len({key for key, *_ in contexts}) == 2


@pytest.mark.parametrize("field", ["prompt_cache_options", "prompt_cache_key"])
def test_engine_drops_only_rejected_cache_field(mock, birds, field):
    mock.respond = lambda _, body: make_error(400, f"Unknown: {field}") if field in body else (200, make_completion())
    assert set(evaluate_served_model(mock, birds, "gpt-4.1", shots=2)["status"]) == {"ok"}
    assert len({"prompt_cache_options", "prompt_cache_key"} & set(mock.seen[-1][1])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("until_verdict", [False, True])
def test_retry_refused_requests_only_the_refused_rows(mock, birds, tmp_path, until_verdict):
    filtered_url = encode_data_url(make_image_ref(vicl.load_data(birds).query("role == 'query'").iloc[5]["image"]))
    mock.respond = lambda _, body: (
        200,
        make_completion(ending="content_filter" if filtered_url in str(body) else "stop"),
    )
    job = {"out": tmp_path, "until_verdict": until_verdict}
    first = evaluate_served_model(mock, birds, **job)
    is_refused = first["status"] == "refused"
    assert is_refused.any() and evaluate_served_model(mock, birds, options={"retry_refused": True}, **job).equals(first)

    Store(tmp_path).pack()
    mock.respond = lambda *_: (200, make_completion())
    second = evaluate_served_model(mock, birds, options={"retry_refused": True}, **job)
    assert set(second["status"]) == {"ok"} and vicl.load_results(tmp_path).equals(second)
    assert second["job"].isin(first["job"]).sum() == (~is_refused).sum()
    mock.seen.clear()
    assert evaluate_served_model(mock, birds, options={"retry_refused": True}, **job).equals(second) and not mock.seen
