"""In-memory models, callable models and adapters."""

import functools
import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import vicl
from vicl.core.store import Store
from vicl.engines.chat import ChatFormatter
from vicl.engines.models import resolve_model
from vicl.engines.vllm_settings import build_engine_arguments

SMALL = {"shots": [0, 2], "contexts": 1, "queries": 2, "max_tokens": 3, "greedy": True, "progress": False}


def load_model_pair(name, **options):
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(name, **{"dtype": torch.float32} | options)
    return hf_model, transformers.AutoProcessor.from_pretrained(name)


def get_probabilities(results):
    return np.array([list(row.values()) for row in results["probabilities"]])


def assert_same_rows(rows, expected):
    assert list(rows["reply"]) == list(expected["reply"]) and list(rows["id"]) == list(expected["id"])
    assert list(rows["prompt_tokens"]) == list(expected["prompt_tokens"])
    np.testing.assert_allclose(get_probabilities(rows), get_probabilities(expected), atol=1e-4)


def generate_logits(hf_model, processor, **options):
    content = [{"type": "image", "image": Image.radial_gradient("L").convert("RGB")}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=[text], images=[[content[0]["image"]]], return_tensors="pt", **options)
    output = hf_model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


def list_engine_classes(out):
    return [manifest["model"]["runner"] for manifest in Store(out).read_manifests().values()]


def test_in_memory_model_matches_named_model_until_hooked(tiny, birds, tmp_path):
    (hf_model, processor), out = (pair := load_model_pair(tiny())), tmp_path / "run"
    processor.image_processor.do_image_splitting = True
    original_logits = generate_logits(*pair, do_image_splitting=False)
    named_results = vicl.evaluate(tiny(), birds, out=out, dtype="float32", **SMALL)
    assert_same_rows(vicl.evaluate(pair, birds, name="mine", out=out, **SMALL), named_results)
    assert torch.equal(generate_logits(*pair, do_image_splitting=False), original_logits)
    assert processor.image_processor.do_image_splitting

    hf_model.model.connector.register_forward_hook(lambda module, inputs, tokens: tokens * 0)
    hooked = vicl.evaluate(pair, birds, name="mine", out=out, **SMALL)
    assert np.abs(get_probabilities(hooked) - get_probabilities(named_results)).min() > 1e-4
    np.testing.assert_allclose(
        get_probabilities(hooked)[0], get_probabilities(hooked)[1], atol=1e-5
    )  # the hook zeroes the tokens of both images
    assert list_engine_classes(out) == ["FastEngine"] * 3 and vicl.load_results(out)["model"].nunique() == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl", "qwen3.5", "internvl3.5", "gemma-4-e4b", "llava"])
def test_evaluate_preserves_in_memory_model_state(tiny, birds, tmp_path, kind):
    hf_model, processor = pair = load_model_pair(tiny(kind), attn_implementation="eager")
    hf_model.generation_config.repetition_penalty = 1.3
    original_logits = generate_logits(*pair)
    hf_model.train().get_output_embeddings().eval()
    modes, weights = [module.training for module in hf_model.modules()], dict(hf_model.named_parameters())

    rows = vicl.evaluate(pair, birds, out=tmp_path, **SMALL)
    assert_same_rows(rows, vicl.evaluate(tiny(kind), birds, **SMALL))
    assert list_engine_classes(tmp_path) == ["FastEngine"]
    assert [
        module.training for module in hf_model.modules()
    ] == modes and hf_model.generation_config.repetition_penalty == 1.3
    assert all(value is weights[name] and value.requires_grad for name, value in hf_model.named_parameters())
    assert hf_model.config.get_text_config()._attn_implementation == "eager"
    assert torch.equal(generate_logits(hf_model.eval(), processor), original_logits)


def flip_pixels(hf_model):
    def modify_tensors(module, arguments, kwargs):
        return arguments, kwargs | ({"pixel_values": -kwargs["pixel_values"]} if "pixel_values" in kwargs else {})

    hf_model.register_forward_pre_hook(modify_tensors, with_kwargs=True)


def add_last_token_hook(hf_model):
    def modify_tensors(module, inputs, output):
        return torch.cat([output[:, :-1], output[:, -1:] * -30], dim=1)

    hf_model.get_decoder().layers[0].mlp.register_forward_hook(modify_tensors)


@pytest.mark.slow
@pytest.mark.parametrize("change", [flip_pixels, add_last_token_hook])
def test_hook_on_full_prompt_falls_back_to_reference_engine(tiny, birds, caplog, change):
    change((pair := load_model_pair(tiny()))[0])
    rows = vicl.evaluate(pair, birds, **SMALL)
    assert "plain path" in caplog.text
    assert_same_rows(rows, vicl.evaluate(pair, birds, engine_options={"plain": True}, **SMALL))


def test_probe_accepts_in_memory_bfloat16_model(tmp_path):
    directory = vicl.__path__[0] + "/assets/planted/habit"
    job = {"tasks": "shape", "settings": "complex", "lens": "logit"} | SMALL
    rows, probes = vicl.probe(load_model_pair(directory, dtype=torch.bfloat16), out=tmp_path, name="mine", **job)
    assert set(rows["precision"]) == {"bfloat16"} and set(probes["model"]) == {"mine"} and len(probes) == 4


def test_saved_adapter_matches_in_memory_adapter(tiny, birds, tmp_path):
    hf_model, processor = load_model_pair(tiny())
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        hf_model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(directory := tmp_path / "adapter")
    rows = vicl.evaluate(directory, birds, out=tmp_path, **SMALL)
    assert_same_rows(rows, vicl.evaluate((adapted, processor), birds, out=tmp_path, **SMALL))
    assert list_engine_classes(tmp_path) == ["FastEngine"] * 2
    assert np.abs(get_probabilities(rows) - get_probabilities(vicl.evaluate(tiny(), birds, **SMALL))).max() > 1e-3

    config = json.loads((path := directory / "adapter_config.json").read_text())
    for change, message in [
        ({"target_modules": ["q_proj", "k_proj"]}, "does not fit its model"),
        ({"base_model_name_or_path": "/gone/model"}, "Set base_model_name_or_path"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(vicl.ViclError, match=message):
            vicl.evaluate(directory, birds, **SMALL)


def test_callable_model_gets_messages_and_is_cached_only_with_revision(birds, tmp_path):
    calls = []

    def model(messages):
        calls.append(messages)
        return "<think>2?</think>{3}"

    job = SMALL | {"out": tmp_path, "shots": 1, "name": "mine", "frame": {"system": "Look.", "turns": True}}
    rows = vicl.evaluate(model, birds, **job)
    assert [message["role"] for message in calls[0]] == ["system", "user", "assistant", "user"]
    image_item, text = calls[0][-1]["content"]
    assert image_item["image"].size == (512, 512) and text["text"].endswith("curly brackets.")
    assert rows[["model", "choice", "thought"]].to_numpy().tolist() == [["mine", "3", "2?"]] * 2
    for revision, expected_call_count in [(None, 4), ("v1", 6), ("v1", 6)]:
        vicl.evaluate(model, birds, revision=revision, **job)
        assert len(calls) == expected_call_count


def test_callable_model_error_keeps_earlier_responses(birds, tmp_path):
    responses = iter(["{2}", "{3}", None])
    with pytest.raises(vicl.ViclError, match="returned None"):
        vicl.evaluate(lambda _: next(responses), birds, shots=0, out=tmp_path, progress=False)
    assert list(vicl.load_results(tmp_path)["reply"]) == ["{2}", "{3}"]


LINEAR = torch.nn.Sequential(*[torch.nn.Linear(1, 1)] * 50)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda: vicl.evaluate(LINEAR),
        lambda: vicl.evaluate((LINEAR, LINEAR)),
        lambda: vicl.evaluate(None),
        lambda: vicl.evaluate(["planted:habit", "planted:blind"]),
        lambda: vicl.evaluate("planted:habit", LINEAR),
        lambda: vicl.evaluate("planted:habit", [{"image": "a.png"}] * 50),
        lambda: vicl.evaluate("planted:habit", shots=LINEAR),
        lambda: vicl.evaluate("planted:habit", contexts=["a.png", "b.png"]),
        lambda: vicl.evaluate("planted:habit", frame=LINEAR),
        lambda: vicl.evaluate("planted:habit", frame="Be brief."),
        lambda: vicl.evaluate("planted:habit", condition=print),
        lambda: vicl.evaluate("planted:habit", tasks="shape", settings="complex", out=LINEAR),
        lambda: vicl.probe(print, tasks="shape", settings="complex"),
        lambda: vicl.explain("planted:habit", 3),
        lambda: vicl.Frame(system=LINEAR),
        lambda: vicl.Condition(print),
        lambda: vicl.load_data(None),
        lambda: vicl.load_data(tasks=3),
        lambda: vicl.load_data(columns=["label"]),
        lambda: vicl.load_image(LINEAR),
        lambda: vicl.sample_contexts("builtin", 4),
        lambda: vicl.load_results(LINEAR),
        lambda: vicl.load_probes(LINEAR),
        lambda: vicl.diagnose([1, 2]),
        lambda: vicl.compare(1, 2),
        lambda: vicl.make_report({}),
    ],
)
def test_api_rejects_wrong_argument_type_with_one_line_error(call):
    with pytest.raises(vicl.ViclError) as error:
        call()
    assert "\n" not in str(error.value) and len(str(error.value)) < 220 and "Linear(" not in str(error.value)


def make_constant_generate(token_ids):
    def generate(input_ids, **_):
        return torch.cat([input_ids, torch.tensor([token_ids], device=input_ids.device)], dim=1)

    return generate


@pytest.mark.parametrize("location", ["instance", "subclass", "mixin", "peft wrapper", "decorated"])
def test_evaluate_calls_an_overridden_generate(tiny, birds, tmp_path, monkeypatch, location):
    hf_model, processor = load_model_pair(tiny())
    generate = make_constant_generate([*processor.tokenizer.encode("{3}"), 1])
    if location == "subclass":
        hf_model.__class__ = type("Steered", (type(hf_model),), {"generate": staticmethod(generate)})
    elif location == "mixin":
        monkeypatch.setattr(transformers.GenerationMixin, "generate", staticmethod(generate))
    elif location == "decorated":
        hf_model.generate = torch.no_grad()(functools.wraps(hf_model.generate)(generate))
    else:
        if location == "peft wrapper":
            hf_model = peft.get_peft_model(hf_model, peft.LoraConfig(target_modules=["q_proj"]))
        hf_model.generate = generate
    results = vicl.evaluate((hf_model, processor), birds, out=tmp_path, **SMALL | {"max_tokens": 8})
    assert set(results["reply"]) == {"{3}"} and set(results["status"]) == {"ok"}
    assert results["p_label"].isna().all() and list_engine_classes(tmp_path) == ["PlainEngine"]


@pytest.mark.slow
def test_delegating_generate_matches_baseline_and_seeds_sampling(tiny, birds):
    hf_model, processor = load_model_pair(tiny("qwen3-vl"))
    baseline = vicl.evaluate((hf_model, processor), birds, **SMALL)
    hf_model.generate = functools.partial(type(hf_model).generate, hf_model)
    assert list(vicl.evaluate((hf_model, processor), birds, **SMALL)["reply"]) == list(baseline["reply"])
    first, second = (vicl.evaluate((hf_model, processor), birds, **SMALL | {"greedy": False}) for _ in range(2))
    assert list(first["reply"]) == list(second["reply"]) != list(baseline["reply"])


def test_adapter_with_tensors_for_missing_module_is_rejected(tiny, birds, tmp_path):
    config = peft.LoraConfig(target_modules=r".*text_model.*[qv]_proj")
    peft.get_peft_model(load_model_pair(tiny())[0], config).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    extra = {
        name.replace("layers.3", "layers.4"): value.clone() for name, value in tensors.items() if "layers.3" in name
    }
    safetensors.torch.save_file(tensors | extra, path)
    assert (len(extra), len(tensors | extra)) == (4, 20)
    with pytest.raises(vicl.ViclError, match=r"does not fit its model.*unexpected adapter keys"):
        vicl.evaluate(path.parent, birds, **SMALL)
    with pytest.raises(vicl.ViclError, match=r"vLLM would skip.*layers\.4"):
        build_engine_arguments(ChatFormatter(resolve_model(path.parent, "vllm", "float32", offline=True)), 100)
