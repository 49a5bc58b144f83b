import json
import shutil

import pytest

import vicl
from vicl.core.records import Decoding
from vicl.engines.families import FAMILIES, OTHER
from vicl.engines.models import ModelSpec, get_template_options, resolve_model
from vicl.run.local import estimate_gpu_count, select_gpus

QWEN, QWEN_THINKING = Decoding(512, 0.7, 0.8, 20, 1.5), Decoding(1024, 1.0, 0.95, 20)


def resolve_offline(name, **options):
    return resolve_model(name, "hf", gpu=True, offline=True, **options)


@pytest.mark.parametrize(
    ("name", "thinking", "decoding"),
    [
        ("Qwen/Qwen3-VL-235B-A22B-Instruct", False, QWEN),
        ("Qwen/Qwen3-VL-4B-Thinking", False, QWEN_THINKING),
        ("Qwen/Qwen2.5-VL-3B-Instruct", False, QWEN),
        ("Qwen/Qwen3.5-27B", False, QWEN),
        ("Qwen/Qwen3.5-27B", True, QWEN_THINKING),
        ("OpenGVLab/InternVL3_5-38B-HF", False, QWEN),
        ("google/gemma-4-31B-it", False, Decoding(512, 1.0, 0.95, 64)),
        ("google/gemma-4-E4B-it", True, Decoding(1024, 1.0, 0.95, 64)),
        ("HuggingFaceTB/SmolVLM-500M-Instruct", False, Decoding(512)),
    ],
)
def test_default_decoding_matches_paper_table_6(name, thinking, decoding):
    model = resolve_offline(name, thinking=thinking)
    assert model.get_decoding() == decoding and model.dtype == "bfloat16"
    assert model.get_decoding(greedy=True, max_tokens=9) == Decoding(9)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen2.5-VL-3B-Instruct"])
def test_resolve_model_rejects_unsupported_thinking(name):
    with pytest.raises(vicl.ViclError, match="think"):
        resolve_offline(name, thinking=True)


def test_auto_engine_selects_vllm_only_when_installed_with_gpu(monkeypatch):
    name = next(iter(FAMILIES[0].checkpoints))
    for installed, gpu, engine in [(True, True, "vllm"), (True, False, "hf"), (False, True, "hf")]:
        monkeypatch.setattr("importlib.util.find_spec", lambda _, installed=installed: installed or None)
        assert resolve_model(name, gpu=gpu, offline=True).engine == engine


def test_model_check_rejects_text_only_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(vicl.ViclError, match="does not answer questions about images"):
        resolve_model(tmp_path, "hf").check([], Decoding())


OPENS, SWITCH = "{% if add_generation_prompt %}<think>\n{% endif %}", "{% if enable_thinking %}<think>{% endif %}"


@pytest.mark.parametrize(
    ("model_type", "template", "thinks", "options"),
    [
        ("qwen3_vl", OPENS, True, {}),
        ("qwen3_vl", "{% if add_generation_prompt %}<think></think>{% endif %}", False, {}),
        ("made_up", OPENS, True, {}),
        ("made_up", SWITCH, False, {"enable_thinking": False}),
        ("qwen3_5_moe", SWITCH, False, {"enable_thinking": False}),
        ("gemma4_unified", SWITCH, False, {"enable_thinking": False}),
    ],
)
def test_thinking_is_read_from_the_chat_template(tmp_path, model_type, template, thinks, options):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    model = resolve_offline(tmp_path)
    assert (model.thinking, get_template_options(model)) == (thinks, options)


def test_estimate_gpu_count_uses_checkpoint_size_for_unknown_family(monkeypatch, tmp_path):
    (index := tmp_path / "index.json").write_text(json.dumps({"metadata": {"total_size": 218e9}}))
    monkeypatch.setattr("vicl.engines.checkpoint_files.fetch_hub_file", lambda *_: index)
    assert estimate_gpu_count(ModelSpec("lab/large", "v1", OTHER, "vllm", "bfloat16"), gpu_gb=80) == 4


def test_select_gpus_reports_outdated_driver(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(vicl.ViclError, match="Update the driver"):
        select_gpus(None)
    assert select_gpus("0") == ([], 0)


def test_mps_device_defaults_to_bfloat16(tiny):
    assert resolve_model(tiny(), options={"device": "mps"}).dtype == "bfloat16"


def test_quantized_checkpoint_error_names_missing_package(tiny, tmp_path):
    model_directory = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model_directory / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    (model_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(vicl.ViclError, match=r"needs another package.*bitsandbytes"):
        resolve_model(model_directory, "hf").load(0)
