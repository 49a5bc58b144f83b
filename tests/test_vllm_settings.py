"""The arguments and checks that the vLLM engine computes before startup. These tests need no vLLM."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

import vicl
from vicl.core.records import Decoding, Request
from vicl.engines import vllm
from vicl.engines.chat import ChatFormatter
from vicl.engines.models import resolve_model
from vicl.engines.vllm_settings import build_engine_arguments, build_sampling_arguments


@pytest.fixture
def chat(tiny):
    return lambda kind="smolvlm", **options: ChatFormatter(
        resolve_model(tiny(kind), "vllm", "float32", options=options, offline=True)
    )


def test_similar_prompt_lengths_share_compilation_cache_settings(chat):
    qwen = chat("qwen3-vl")
    assert (
        build_engine_arguments(qwen, 4500) == build_engine_arguments(qwen, 8100) != build_engine_arguments(qwen, 8190)
    )
    assert [build_engine_arguments(qwen, length)["max_model_len"] for length in (600, 8100, 8190)] == [
        4096,
        8192,
        16384,
    ]


def test_max_model_len_respects_model_limit_and_user_option(chat):
    assert build_engine_arguments(chat(), 4090)["max_model_len"] == 4096
    assert build_engine_arguments(chat(max_model_len=2000), 1000)["max_model_len"] == 2000


def test_encoder_cache_size_covers_small_task(chat):
    assert build_engine_arguments(chat("qwen3-vl"), 1000, task_image_count=40)["encoder_cache_size"] >= 40 * 256


def test_flashinfer_sampler_is_disabled_by_default(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(vllm, "require_extra", lambda *_: None)
    monkeypatch.setitem(sys.modules, "vllm", object())
    vllm._import_vllm()
    assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_requesting_vllm_on_python_3_15_names_the_cause(tiny, monkeypatch):
    model_directory = tiny()
    monkeypatch.setattr("vicl.core.errors.sys", SimpleNamespace(version_info=(3, 15, 1)))
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(vicl.ViclError, match=r"^vLLM has no build for Python 3\.15\..*3\.14.*--engine hf\.$"):
        resolve_model(model_directory, "vllm", "float32")


@pytest.mark.parametrize(("kind", "each"), [("qwen3-vl", 258), ("llava", 16)])
def test_image_limit_matches_max_model_len(chat, kind, each):
    assert build_engine_arguments(chat(kind, max_model_len=33 * each), 1)["limit_mm_per_prompt"]["image"]["count"] == 33


@pytest.mark.parametrize(("gpus", "used"), [(0, 1), (1, 1), (4, 4), (6, 2)])
def test_tensor_parallel_size_divides_attention_head_count(chat, monkeypatch, gpus, used):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert build_engine_arguments(chat(), 100)["tensor_parallel_size"] == used
    assert build_engine_arguments(chat(tensor_parallel_size=1), 100)["tensor_parallel_size"] == 1


def test_mm_processor_kwargs_merge_with_family_defaults(chat):
    settings = build_engine_arguments(chat(mm_processor_kwargs={"do_pad": False}), 100)
    assert settings["mm_processor_kwargs"] == {"do_image_splitting": False, "do_pad": False}


def test_sampling_arguments_include_every_decoding_field(chat):
    decoding_fields = {"max_tokens": 9, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
    derived_arguments = {"seed": 5, "stop_token_ids": [1], "detokenize": False}
    assert build_sampling_arguments(chat(), Decoding(**decoding_fields), 5) == decoding_fields | derived_arguments


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("smolvlm", {"revision": "main"}, "sets vLLM's revision itself"),
        ("smolvlm", {"logprobs_mode": "processed_logits"}, "sets vLLM's logprobs_mode itself"),
        ("smolvlm", {"max_model_len": 100}, "max_model_len is 100"),
        ("smolvlm", {"mm_processor_kwargs": "small"}, "name: value"),
        ("gemma-4-31b", {}, "Without a GPU"),
    ],
)
def test_vllm_check_rejects_unsupported_configuration(chat, monkeypatch, kind, options, message):
    monkeypatch.setattr(vllm, "has_cuda", lambda: False)
    with pytest.raises(vicl.ViclError, match=message):
        vllm.check(chat(kind, **options).model, [Request((), ("Hi",), ("2", "3"))], Decoding())


def test_vllm_check_accepts_gpu_model_on_login_node(tiny, monkeypatch):
    monkeypatch.setattr(vllm, "has_cuda", lambda: False)
    model = resolve_model(tiny("gemma-4-31b"), "vllm", gpu=True, offline=True)
    assert vllm.check(model, [Request((), ("Hi",), ("2", "3"))], Decoding()) > 0


def test_cache_settings_fit_job_and_do_not_change_model_identity(chat):
    standard, hybrid = (
        build_engine_arguments(chat(kind), 1000, task_image_count=280) for kind in ("qwen3-vl", "qwen3.5")
    )
    assert standard["encoder_cache_size"] >= 280 * 256 and "prefix_match_unit" not in standard
    assert hybrid["max_num_seqs"] <= 128 and hybrid["prefix_match_unit"] == 16
    options = {"encoder_cache_size": 9, "prefix_match_unit": None, "enable_expert_parallel": True}
    assert chat(**options).model.identity == chat().model.identity
