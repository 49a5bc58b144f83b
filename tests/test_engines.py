"""The prefix-caching engine against the reference engine, and that against transformers, on every architecture."""

import platform
import re
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import collect_responses, save_noise_image

import vicl
from vicl.core.answer_parsing import read_answer
from vicl.core.records import Decoding, Request
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines import hf, prefix_caching
from vicl.engines.chat import ChatFormatter
from vicl.engines.models import resolve_model
from vicl.engines.onednn_linear import PackedLinear
from vicl.icl.prompts import Shown
from vicl.testing import save_tiny_model

TEMPLATES = {  # the real chat templates, which the trl package includes
    "smolvlm": None,
    "smolvlm2": None,
    "llava": None,
    "qwen2-vl": "qwen2_5_vl",
    "qwen2.5-vl": "qwen2_5_vl",
    "qwen3-vl": "qwen3_vl",
    "qwen3-vl-moe": "qwen3_vl",
    "qwen3.5": "qwen3_5_think",
    "qwen3.5-moe": "qwen3_5_think",
    "internvl3.5": None,
    "gemma-3": "gemma3",
    "gemma-4-e4b": "gemma4",
    "gemma-4-31b": "gemma4",
}
LABELS = ("1", "10", "16", "red", "rectangle")
# The reference engine runs the whole prompt again for each prefix of a label. These have none, so they are fast.
SHORT_LABELS = ("red", "green", "blue")
QUESTIONS = ["\nHow many?", "\nWhat is the shape of the traffic sign?", "\nHow many?", "\nWhat color is it?"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pictures")
    return [make_image_ref(save_noise_image(directory / f"{seed}.png", seed)) for seed in range(6)]


@pytest.fixture(scope="module")
def requests(pictures):
    """Two-shot requests of several lengths, then a zero-shot request, then one without a query image."""
    context = ("Look.\n\n", pictures[0], "\nHow many?\n{10}\n\n", pictures[1], "\nHow many?\n{1}\n\n")
    prompts = [(context, (image, question)) for image, question in zip(pictures[2:], QUESTIONS, strict=True)]
    prompts += [((), (pictures[2], "\nHow many?")), (context, ("A dog.\nHow many?",))]
    return [Request(*prompt, LABELS if seed in (1, 4) else SHORT_LABELS, seed) for seed, prompt in enumerate(prompts)]


@pytest.fixture(scope="module")
def model(tiny):
    def resolve(kind, dtype="float32", thinking=False, **options):
        name = TEMPLATES.get(kind)
        template = name and distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
        return resolve_model(tiny(kind, chat_template=template), "hf", dtype, thinking=thinking, options=options)

    return resolve


def assert_same(responses, expected, tolerance=1e-4):
    for field in ("text", "thought", "truncated", "prompt_tokens"):
        assert [getattr(response, field) for response in responses] == [
            getattr(response, field) for response in expected
        ]
    actual_probabilities, expected_probabilities = (
        np.concatenate([response.probabilities for response in rows]) for rows in (responses, expected)
    )
    np.testing.assert_allclose(actual_probabilities, expected_probabilities, atol=tolerance)
    np.testing.assert_allclose(
        np.log(actual_probabilities), np.log(expected_probabilities), atol=20 * tolerance
    )  # the unlikely labels too


@pytest.mark.parametrize("kind", TEMPLATES)
def test_prefix_caching_matches_reference(model, requests, kind):
    reference_engine, decoding = hf.load(model(kind, plain=True)), Decoding(max_tokens=6)
    expected = collect_responses(reference_engine, requests, decoding)
    assert len({response.probabilities for response in expected}) == len(requests)  # detects swapped images
    for options in ({"batch_size": 1}, {"batch_size": 3}, {}):
        engine = hf.load(model(kind, **options))
        assert isinstance(engine, prefix_caching.FastEngine)
        assert_same(responses := collect_responses(engine, requests, decoding), expected)
    assert (
        engine.chat.tokenize_prompt(requests[0].parts)
        == reference_engine.build_inputs(requests[0])["input_ids"][0].tolist()
    )
    window = getattr(engine.chat.config.get_text_config(), "sliding_window", None) or 0
    assert responses[1].cached_tokens > window and responses[0].cached_tokens == 0
    assert ("gemma" in kind) == (window > 0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's layout is for x86")
@pytest.mark.parametrize("kind", ["smolvlm", "qwen3.5-moe"])
def test_weight_packing_requires_avx512_and_preserves_responses(model, requests, kind, monkeypatch):
    responses = []
    for instructions, packed in [("AVX2", False), ("AVX512", True)]:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=instructions: name)
        engine = hf.load(model(kind))
        assert any(isinstance(layer, PackedLinear) for layer in engine.runner.network.modules()) == packed
        responses.append(collect_responses(engine, requests, Decoding(max_tokens=6)))
    assert_same(*responses)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TEMPLATES)
def test_prefix_caching_matches_reference_with_turns_and_system_prompt(model, pictures, kind):
    frame = vicl.Frame(system="Look closely.", turns=True)
    demonstrations = [Shown(pictures[0], "How many?", "10"), Shown(pictures[1], "How many?", "1")]
    queries = [frame.build_query_parts(Shown(*pair, "")) for pair in zip(pictures[2:4], QUESTIONS, strict=False)]
    chat_requests = [
        Request(frame.build_context_parts(context_examples), query, SHORT_LABELS)
        for context_examples in (demonstrations, [])
        for query in queries
    ]
    engine, reference_engine = hf.load(model(kind)), hf.load(model(kind, plain=True))
    assert model(kind).check(chat_requests, Decoding(3)) == max(
        len(engine.chat.tokenize_prompt(request.parts)) for request in chat_requests
    )
    assert_same(
        responses := collect_responses(engine, chat_requests, Decoding(3)),
        collect_responses(reference_engine, chat_requests, Decoding(3)),
    )
    assert engine.prefills == 2 and responses[1].cached_tokens > responses[1].prompt_tokens / 2
    assert re.search(r"Look closely\..*\{10\}.*\{1\}", engine.chat.render_prompt(chat_requests[0].parts), re.DOTALL)


ONE_OF_EACH_FAMILY = [
    "smolvlm",
    "llava",
    "qwen2.5-vl",
    "qwen3-vl-moe",
    "qwen3.5",
    "internvl3.5",
    "gemma-3",
    "gemma-4-e4b",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ONE_OF_EACH_FAMILY)
def test_prefix_caching_bfloat16_error_is_comparable_to_reference(model, requests, kind):
    models = model(kind), model(kind, "bfloat16"), model(kind, "bfloat16", plain=True)
    requests = [replace(request, labels=SHORT_LABELS) for request in requests[:2]]
    float32_logprobs, *bfloat16_logprobs = (
        np.log([r.probabilities for r in collect_responses(hf.load(one), requests, Decoding(1))]) for one in models
    )
    caching_error, reference_error = (np.abs(one - float32_logprobs).mean() for one in bfloat16_logprobs)
    assert 0 < caching_error < 2 * reference_error + 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The following device_map keys")
@pytest.mark.parametrize("kind", ["qwen3-vl", "qwen3.5", "gemma-4-e4b"])
def test_prefix_caching_supports_accelerate_device_map(model, requests, kind, tmp_path):
    """Uses two GPUs if available; otherwise the CPU and disk offload, which use the same hooks."""
    model_spec, has_multiple_gpus = model(kind), torch.cuda.device_count() > 1
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(model_spec.name)
    device_map = {
        name: 0 if has_multiple_gpus else "cpu" for name, _ in hf_model.named_parameters(remove_duplicate=False)
    }
    layers = [f"model.language_model.layers.{index}" for index in (2, 3)]
    device_map = {name: device for name, device in device_map.items() if not name.startswith(tuple(layers))}
    device_map |= {
        name: 0 if has_multiple_gpus else "cpu"
        for name, _ in hf_model.named_buffers()
        if not name.startswith(tuple(layers))
    }
    device_map |= dict.fromkeys(layers, 1 if has_multiple_gpus else "disk")
    dispatched_model = type(hf_model).from_pretrained(model_spec.name, device_map=device_map, offload_folder=tmp_path)
    assert hasattr(dispatched_model.get_submodule(layers[0]), "_hf_hook")
    expected = collect_responses(hf.load(model_spec), requests, Decoding(4))
    assert_same(
        collect_responses(
            prefix_caching.FastEngine(ChatFormatter(model_spec), dispatched_model), requests, Decoding(4)
        ),
        expected,
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smolvlm", "qwen3.5"])
def test_sampled_responses_depend_only_on_request_seed(model, requests, kind):
    """Sequences stop at different steps and some contain a label, so labels are scored at different positions."""
    labels = ("1", "10", "red", "left", "circle", "square", "green", "top")
    seeded_requests = [replace(request, seed=seed, labels=labels) for request in requests[:2] for seed in range(4)]
    decoding = Decoding(max_tokens=30, temperature=2.0, top_p=0.95, presence_penalty=1.5)
    engines = [hf.load(model(kind, **options)) for options in ({"plain": True}, {"batch_size": 3}, {})]
    for engine in engines:
        engine.chat.stops += range(100, 112)
    engines[0].network.generation_config.eos_token_id = engines[0].chat.stops
    expected = collect_responses(engines[0], seeded_requests, decoding)
    assert {response.truncated for response in expected} == {True, False}
    assert {read_answer(response.text, seeded_requests[0].labels) is None for response in expected} == {True, False}
    assert_same(collect_responses(engines[1], seeded_requests, decoding), expected)
    assert_same(collect_responses(engines[2], seeded_requests[::-1], decoding)[::-1], expected)


def test_reference_engine_matches_transformers(model, requests):
    model_spec, request = model("llava", plain=True), replace(requests[0], labels=("1", "2", "3"))
    length = model_spec.check([request], Decoding(5))
    [response] = collect_responses(model_spec.load(length), [request], Decoding(5))

    processor = transformers.AutoProcessor.from_pretrained(model_spec.name)
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(model_spec.name)
    text = "<bos>user\n" + "".join(p if isinstance(p, str) else "<image>" for p in request.parts) + "<eos>\nassistant\n"
    images = [load_image_ref(image) for image in request.pictures]
    inputs = processor(text=text, images=images, return_tensors="pt")
    assert response.prompt_tokens == length == inputs["input_ids"].shape[1]
    generated_tokens = hf_model.generate(**inputs, max_new_tokens=5)[0, length:].tolist()
    assert response.text == processor.decode(generated_tokens, skip_special_tokens=True)

    def compute_next_logprobs(start):
        ids = torch.cat([inputs["input_ids"], torch.tensor([start], dtype=torch.long)], dim=1)
        return hf_model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -1].log_softmax(-1).tolist()

    scoring_plan = ChatFormatter(model_spec).reader.read(generated_tokens, request)
    expected = scoring_plan.build_response(
        {start: compute_next_logprobs(start) for start in scoring_plan.list_required_tokens()}, False, 0, 0
    )
    np.testing.assert_allclose(
        [*response.probabilities, response.label_mass], [*expected.probabilities, expected.label_mass], 1e-3
    )


def test_greedy_decoding_ignores_checkpoint_repetition_penalty(tmp_path, requests):
    directory = save_tiny_model("smolvlm", tmp_path)
    transformers.GenerationConfig(eos_token_id=1, repetition_penalty=9.0, do_sample=True).save_pretrained(directory)
    reference_engine, caching_engine = (
        hf.load(resolve_model(directory, "hf", "float32", options={"plain": p})) for p in (True, False)
    )
    assert_same(
        collect_responses(reference_engine, requests[:2], Decoding(8)),
        collect_responses(caching_engine, requests[:2], Decoding(8)),
    )


@pytest.mark.parametrize(
    ("kind", "on", "off"),
    [("qwen3.5", "<think>\n", "</think>\n\n"), ("gemma-4-e4b", "<|think|>", None), ("internvl3.5", "<think>", None)],
)
def test_chat_formatter_disables_thinking_by_default(model, kind, on, off):
    default_formatter, thinking_formatter = ChatFormatter(model(kind)), ChatFormatter(model(kind, thinking=True))
    assert on in thinking_formatter.render_prompt(("Hi",)) and not default_formatter.reader.in_thought
    assert (
        default_formatter.render_prompt(("Hi",)).endswith(off)
        if off
        else on not in default_formatter.render_prompt(("Hi",))
    )
    assert thinking_formatter.reader.in_thought == (kind == "qwen3.5")
    assert (default_formatter.model.get_decoding().max_tokens, thinking_formatter.model.get_decoding().max_tokens) == (
        512,
        1024,
    )


def test_response_truncated_in_thinking_has_probabilities_but_no_text(model, requests):
    reference_engine, caching_engine = (hf.load(model("qwen3.5", thinking=True, plain=p)) for p in (True, False))
    [response] = expected = collect_responses(reference_engine, requests[4:5], Decoding(5))
    assert response.thought and not response.text and response.truncated
    assert_same(collect_responses(caching_engine, requests[4:5], Decoding(5)), expected)


def test_engine_halves_batch_size_on_out_of_memory(model, requests, monkeypatch):
    engine = hf.load(model("qwen3.5"))
    expected, original_generate, sizes = (
        collect_responses(engine, requests, Decoding(3)),
        prefix_caching.generate_batch,
        [],
    )

    def generate_with_memory_limit(runner, start, batch, decoding):
        sizes.append(len(batch))
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original_generate(runner, start, batch, decoding)

    monkeypatch.setattr(prefix_caching, "generate_batch", generate_with_memory_limit)
    max_batch_size = 1
    assert_same(collect_responses(engine, requests, Decoding(3)), expected)
    assert sizes[:4] == [4, 2, 1, 1]
    max_batch_size = 0
    with pytest.raises(vicl.ViclError, match="out of memory on one prompt"):
        collect_responses(engine, requests, Decoding(3))


@pytest.mark.parametrize("shots", [0, 2])
def test_batch_size_scales_with_free_memory(model, requests, monkeypatch, shots):
    engine, sizes = hf.load(model("qwen3-vl")), {}
    requests = [replace(request, context=request.context if shots else ()) for request in requests[:4]]
    for free in (10**6, 12 * 10**6, 10**10):
        monkeypatch.setattr(prefix_caching, "get_free_memory", lambda _, free=free: free)
        sizes[free] = len(next(engine.answer(requests, Decoding(3))))
    assert sizes[10**6] == 1 < sizes[12 * 10**6] < sizes[10**10] == 4


def test_prefill_queries_does_not_copy_prefix_kv(model, requests):
    engine = hf.load(model("qwen3-vl"))
    [(_, _, prefix_tokens, suffix_tokens)] = prefix_caching.split_prompts(engine.chat, requests[:1])
    prefix = engine.get_prefix(prefix_tokens, requests[0].context)
    rows = engine.runner.prefill_queries(prefix, [suffix_tokens] * 3, [requests[0].pictures[-1:]] * 3)
    assert rows.cache.layers[0].keys.shape[::2] == (3, len(suffix_tokens))
    assert rows.shared is prefix.shared and prefix.shared[0][0].shape[::2] == (1, len(prefix_tokens))


def test_vision_cache_respects_memory_limit(model, requests, tmp_path, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    monkeypatch.setenv("VICL_CACHE_GB", "0")
    unlimited_engine = hf.load(model("smolvlm"))
    monkeypatch.setattr("vicl.engines.vision_cache.get_free_memory", lambda _: 8 * 16 * 64 * 4)  # fits one embedding
    limited_engine = hf.load(model("smolvlm"))
    assert_same(
        collect_responses(limited_engine, requests * 2, Decoding(2)),
        collect_responses(unlimited_engine, requests * 2, Decoding(2)),
    )
    assert unlimited_engine.runner.encodings.encoded == 6 < limited_engine.runner.encodings.encoded


def test_vision_disk_cache_is_shared_between_engines_and_size_limited(model, requests, tmp_path, monkeypatch):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    counts = []
    for _ in range(2):
        expected = collect_responses(engine := hf.load(model("smolvlm")), requests, Decoding(2))
        counts.append(engine.runner.encodings.encoded)
    assert counts == [6, 0]
    first, *others = sorted(tmp_path.rglob("*.safetensors"))
    size = first.stat().st_size
    first.write_bytes(b"damaged")
    others[0].unlink()
    monkeypatch.setenv("VICL_CACHE_GB", str(2.5 * size / 1e9))
    assert_same(collect_responses(hf.load(model("smolvlm")), requests, Decoding(2)), expected)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_load_rejects_checkpoint_with_missing_weights(tmp_path):
    path = save_tiny_model("smolvlm", tmp_path) / "model.safetensors"
    weights = {
        name: tensor for name, tensor in safetensors.torch.load(path.read_bytes()).items() if "layers.3" not in name
    }
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    with pytest.raises(vicl.ViclError, match="is missing 9 of its weights"):
        hf.load(resolve_model(tmp_path, "hf"))


@pytest.mark.slow
def test_hf_engine_imports_with_only_torch_and_transformers():
    dependencies = {
        re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in distribution("vicl").requires
    }
    blocked_modules = dependencies - {
        "torch",
        "torchvision",
        "transformers",
        "numpy",
        "safetensors",
        "filelock",
        "jinja2",
        "tqdm",
    }
    blocked_modules = sorted(
        (blocked_modules | {"IPython"}) - {"setuptools", "typer"}
    )  # dependencies of torch and transformers
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import vicl.engines.hf, vicl.testing"
    assert {"pandas", "pydantic", "resvg_py", "scipy"} <= set(blocked_modules)
    subprocess.run([sys.executable, "-c", script], check=True)
