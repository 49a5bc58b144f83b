"""The vLLM engine against the transformers one, on the real vLLM. These are skipped where it is not installed."""

import contextlib
import importlib.util
import shutil
from dataclasses import replace

import nbformat
import numpy as np
import papermill
import pytest
import torch
from helpers import SMOL, collect_responses, make_dataset, save_noise_image
from PIL import Image, ImageDraw

import vicl
from vicl.core.records import Decoding, Request
from vicl.cures.lora import add_adapter
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines import vllm as engine_module
from vicl.engines.model_loading import load_network
from vicl.engines.models import resolve_model
from vicl.icl.prompts import Shown
from vicl.run.doctor import check_planted_verdict
from vicl.testing import save_with_wide_heads

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]

SMALL = {"enforce_eager": True, "skip_mm_profiling": True, "kv_cache_memory_bytes": 2**29, "max_num_seqs": 32}
COLORS = ("red", "green", "blue")


def start_engine(name, requests, decoding, **options):
    model = resolve_model(name, "vllm", "float32", options=SMALL | options)
    return contextlib.closing(model.load(model.check(requests, decoding) + decoding.max_tokens, 300))


def compare_with_transformers(engine, requests, decoding, tolerance):
    """Assert that vLLM and transformers have equal prompt tokens and responses. Return vLLM's responses."""
    responses = collect_responses(engine, requests, decoding)
    expected = collect_responses(resolve_model(engine.chat.model.name, "hf", "float32").load(0), requests, decoding)
    for field in ("text", "thought", "truncated", "prompt_tokens"):
        assert [getattr(response, field) for response in responses] == [
            getattr(response, field) for response in expected
        ]
    actual_probabilities, expected_probabilities = (
        np.array([response.probabilities for response in rows]) for rows in (responses, expected)
    )
    max_difference = np.abs(actual_probabilities - expected_probabilities).max()
    print(f"\n{engine.chat.model.family.name}: label probabilities within {max_difference:.1e}")
    np.testing.assert_allclose([r.label_mass for r in responses], [r.label_mass for r in expected], rtol=10 * tolerance)
    assert np.ptp(np.log(expected_probabilities), axis=0).max() > 10 * tolerance  # so that swapped rows would fail
    np.testing.assert_allclose(actual_probabilities, expected_probabilities, rtol=tolerance)
    prompt = engine_module.build_token_prompt(engine.chat, requests[0], load_image_ref)
    [output] = engine_module.generate_outputs(engine.llm, [prompt], [{"max_tokens": 1}])
    assert (
        output.prompt_token_ids == engine.chat.build_inputs(requests[0].parts, load_image_ref)["input_ids"][0].tolist()
    )
    return responses


@pytest.fixture(scope="module")
def circles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("circles")
    for color in COLORS:
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).circle((256, 256), 150, fill=color)
        image.save(directory / f"{color}.png")
    return {color: make_image_ref(directory / f"{color}.png") for color in COLORS}


@pytest.fixture(scope="class")
def sixteen_shots(circles):
    """24 queries with one context. They differ from their first word on, so only the context can be cached."""
    demo_colors = [COLORS[index * index % 7 % 3] for index in range(16)]
    context = tuple(
        segment for color in demo_colors for segment in (circles[color], f"\nWhat color is it?\n{{{color}}}\n\n")
    )
    queries = [(f"{index}.", circles[COLORS[index % 3]], "\nWhat color is it?") for index in range(24)]
    return [Request(context, query, COLORS) for query in queries]


@pytest.fixture(scope="class")
def engine(sixteen_shots):
    with start_engine(SMOL, sixteen_shots, Decoding(8)) as engine:
        yield engine


class TestSmolVLM:
    def test_sixteen_shots_equal_transformers_and_are_mostly_cached(self, engine, sixteen_shots, circles):
        zero_shot = [Request((), (image, "What color is the circle?"), COLORS) for image in circles.values()]
        responses = compare_with_transformers(engine, sixteen_shots + zero_shot, Decoding(8), tolerance=1e-2)
        cached, total = (sum(getattr(r, field) for r in responses[:24]) for field in ("cached_tokens", "prompt_tokens"))
        print(
            f"{cached:,} of {total:,} prompt tokens cached ({cached / total:.1%})",
            {response.text for response in responses},
        )
        assert responses[0].cached_tokens == 0 and 0.8 <= cached / total < 23 / 24
        assert [COLORS[np.argmax(response.probabilities)] for response in responses[24:]] == list(COLORS)
        assert engine.llm.llm_engine.vllm_config.scheduler_config.encoder_cache_size >= 300 * 64
        assert engine.show.cache_info().misses == len(circles)

    def test_turns_and_a_system_prompt_equal_transformers(self, engine, circles):
        frame = vicl.Frame(system="Name the color.", turns=True)
        examples = [Shown(image, "What color is it?", color) for color, image in circles.items()]
        requests = [
            Request(frame.build_context_parts(examples[:2]), frame.build_query_parts(example), COLORS)
            for example in examples
        ]
        print(
            "turns:",
            [response.text for response in compare_with_transformers(engine, requests, Decoding(8), tolerance=1e-2)],
        )

    def test_sampled_response_depends_only_on_seed(self, engine):
        requests = [Request((), ("Tell me a story.",), COLORS, seed) for seed in (1, 2, 1, 3)]
        decoding = Decoding(8, temperature=1.5, top_p=0.95, top_k=20, presence_penalty=1.5)
        texts = [response.text for response in collect_responses(engine, requests, decoding)]
        assert texts[0] == texts[2] and len(set(texts)) == 3
        assert collect_responses(engine, requests[3:], decoding)[0].text == texts[3]
        greedy = collect_responses(engine, requests[:1], Decoding(8))[0]
        for sampling_options in ({"top_k": 1}, {"top_p": 1e-6}):
            [response] = collect_responses(engine, requests[:1], Decoding(8, temperature=1.5, **sampling_options))
            assert response.text == greedy.text and response.probabilities == pytest.approx(
                greedy.probabilities, abs=1e-4
            )

    def test_label_count_above_logprob_limit_equals_transformers(self, engine):
        words = sorted(word for word in engine.chat.tokenizer.get_vocab() if word.isascii() and word.islower())
        request = Request(
            (), ("Say a word.",), tuple(word for word in words if word.isalpha() and len(word) == 2)[:300]
        )
        assert (
            max(map(len, engine.chat.reader.read([], request).list_required_tokens().values()))
            > engine_module.MOST_LOGPROBS
        )
        [response] = collect_responses(engine, [request], Decoding(1))
        [expected] = collect_responses(resolve_model(SMOL, "hf", "float32").load(0), [request], Decoding(1))
        np.testing.assert_allclose(response.probabilities, expected.probabilities, rtol=1e-2)

    def test_prompt_or_response_over_max_model_len_raises(self, engine):
        length = engine.llm.model_config.max_model_len
        with pytest.raises(vicl.ViclError, match=r"vLLM could not answer.*maximum"):
            collect_responses(engine, [Request((), (" a" * length,), COLORS)], Decoding(8))
        prompt = {"prompt_token_ids": engine.chat.tokenizer.encode(" a") * (length - 2)}
        with pytest.raises(vicl.ViclError, match="truncated by max_model_len"):
            engine_module.generate_outputs(engine.llm, [prompt], [{"max_tokens": 8, "ignore_eos": True}])


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl", "internvl3.5", "gemma-4-e4b"])
def test_each_architecture_equals_transformers(tiny, kind, tmp_path):
    images = [make_image_ref(save_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(7)]
    context = tuple(segment for image in images[:3] for segment in (image, "\nHow many?\n{10}\n\n"))
    requests = [Request(context, (image, "\nHow many?"), ("1", "10", "16", "red")) for image in images[3:]]
    requests += [replace(requests[0], context=()), replace(requests[0], query=("A dog.\nHow many?",))]
    frame, examples = vicl.Frame(system="Look.", turns=True), [Shown(image, "How many?", "10") for image in images]
    requests += [
        Request(frame.build_context_parts(examples[:2]), frame.build_query_parts(example), requests[0].labels)
        for example in examples[5:]
    ]
    directory = shutil.copytree(tiny(kind), tmp_path / "model")
    (directory / "generation_config.json").write_text('{"eos_token_id": 1, "repetition_penalty": 9.0}')
    with start_engine(directory, requests, Decoding(6)) as engine:
        responses = compare_with_transformers(engine, requests, Decoding(6), tolerance=1e-3)
    print("cached:", [f"{response.cached_tokens}/{response.prompt_tokens}" for response in responses])
    assert responses[0].cached_tokens == 0 and min(response.cached_tokens for response in responses[2:4]) >= 3 * 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seq": 4}, "Did you mean 'max_num_seqs'"),
        ({"kv_cache_dtype": "tiny"}, "vLLM could not start .*cache_dtype"),
    ],
)
def test_invalid_engine_option_raises_specific_error(tiny, options, message):
    with pytest.raises(vicl.ViclError, match=message):
        start_engine(tiny("qwen3-vl"), [Request((), ("Hi",), COLORS)], Decoding(4), **options)


NOTEBOOK = """
import psutil, vicl
results = vicl.evaluate(model, data, [2], 1, out, engine="vllm", dtype="float32", max_tokens=2, engine_options=options)
left = [child.cmdline() for child in psutil.Process().children(recursive=True)]
assert all("resource_tracker" in " ".join(command) for command in left), left
"""


def test_notebook_run_records_zero_cached_tokens_and_leaks_no_process(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING", raising=False)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    nbformat.write(notebook, path := tmp_path / "job.ipynb")
    paths = {"model": tiny("qwen3-vl"), "data": make_dataset(tmp_path / "birds", pairs=20), "out": tmp_path / "run"}
    options = SMALL | {"enable_prefix_caching": False}
    parameters = {name: str(location) for name, location in paths.items()} | {"options": options}
    papermill.execute_notebook(path, path, parameters, kernel_name="python3", language="python", progress_bar=False)
    results = vicl.load_results(paths["out"])
    assert len(results) == 20 and (results["cached_tokens"] == 0).all() and (results["prompt_tokens"] > 3 * 256).all()


def test_planted_model_gets_expected_verdict_on_vllm(tmp_path):
    print(check_planted_verdict(tmp_path / "habit", "vllm", SMALL))


def test_cure_adapter_equals_transformers(tmp_path):
    """The planted model's attention heads are widened first, since vLLM requires a head size of at least 32."""
    model = save_with_wide_heads(resolve_model("planted:stubborn").folder, tmp_path / "model")
    data = vicl.load_data("builtin", "color", "complex")
    sizes = {"queries": 24, "max_tokens": 6, "dtype": "float32", "progress": False}
    cure = vicl.cure(model, data, tmp_path / "cure", remedies="adapter", **sizes)
    assert cure.remedy == "adapter"

    vllm_options = {"engine": "vllm", "engine_options": SMALL}
    adapted = vicl.evaluate(cure.folder, data, shots=0, **sizes, **vllm_options)
    expected = vicl.evaluate(cure.folder, data, shots=0, **sizes, engine="hf")
    base = vicl.evaluate(model, data, shots=0, **sizes, engine="hf")
    assert set(adapted["engine"]) == {"vllm"} and list(adapted["reply"]) == list(expected["reply"])
    np.testing.assert_allclose(adapted["p_label"], expected["p_label"], atol=1e-3)
    assert adapted["correct"].mean() > base["correct"].mean() + 0.3

    query = data.query("role == 'query' and subset == 'counterfactual'").iloc[0]
    with vicl.load_cure(cure.folder, **vllm_options) as loaded:
        assert loaded.ask(query["image"]) == query["label"]


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl", "internvl3.5", "gemma-4-e4b"])
def test_adapter_on_each_architecture_equals_transformers(tiny, kind, tmp_path):
    torch.manual_seed(0)
    adapted = add_adapter(load_network(resolve_model(tiny(kind), "hf", "float32")))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    adapted.save_pretrained(tmp_path / "adapter")
    images = [make_image_ref(save_noise_image(tmp_path / f"{seed}.png", seed)) for seed in range(3)]
    requests = [Request((), (image, "\nHow many?"), ("1", "10", "16", "red")) for image in images]
    with start_engine(tmp_path / "adapter", requests, Decoding(4)) as engine:
        responses = compare_with_transformers(engine, requests, Decoding(4), tolerance=1e-3)
    base = collect_responses(resolve_model(tiny(kind), "hf", "float32").load(0), requests, Decoding(4))
    assert responses[0].probabilities != pytest.approx(base[0].probabilities, rel=0.05)
