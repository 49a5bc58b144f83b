"""Models of unknown families: a standard causal decoder uses prefix caching, and any other the reference engine."""

import logging

import pytest
import transformers
from helpers import collect_responses
from PIL import Image
from test_engines import assert_same, pictures, requests  # noqa: F401

import vicl
from vicl.core.records import Decoding
from vicl.engines import hf
from vicl.engines.chat import ChatFormatter
from vicl.engines.families import find_family
from vicl.engines.models import resolve_model
from vicl.engines.prefix_caching import FastEngine
from vicl.engines.reference import PlainEngine
from vicl.mechanism.attention_capture import check_model
from vicl.testing import save_tiny_model

RESCALED = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [{"model_type": "mistral", "sliding_window": 24}, {"model_type": "qwen2"}, {"model_type": "granite"}],
    ids=lambda text: text["model_type"],
)
def test_untested_decoder_passes_check_and_matches_reference(tmp_path, requests, text):  # noqa: F811
    model_directory = save_tiny_model("llava", tmp_path, **text)
    caching_engine, reference_engine = (
        hf.load(resolve_model(model_directory, "hf", "float32", options={"plain": p})) for p in (False, True)
    )
    assert isinstance(caching_engine, FastEngine)
    assert_same(
        collect_responses(caching_engine, requests, Decoding(3)),
        collect_responses(reference_engine, requests, Decoding(3)),
    )
    with pytest.raises(vicl.ViclError, match="cannot be probed"):
        check_model(caching_engine.chat, masks=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (RESCALED, "its positions depend on the length"),
        ({"model_type": "gemma2"}, "not of the ordinary causal kind"),
        ({"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 32}, "chunked_attention"),
    ],
)
def test_unsupported_decoder_falls_back_to_reference_with_warning(tmp_path, requests, caplog, text, reason, dtype):  # noqa: F811
    model = resolve_model(save_tiny_model("llava", tmp_path, **text), "hf", dtype)
    with caplog.at_level(logging.WARNING, "vicl"):
        engine = model.load(model.check(requests, Decoding(2)))
    assert isinstance(engine, PlainEngine) and caplog.text.count(reason) == 1
    assert len(collect_responses(engine, requests[:1], Decoding(2))) == 1


def test_equivalence_check_detects_bidirectional_image_attention(tiny, monkeypatch, caplog):
    monkeypatch.setattr("vicl.engines.families.FAMILIES", ())
    monkeypatch.setattr(
        "vicl.engines.equivalence_check.TOLERANCE", {"float32": 1e9}
    )  # simulates a difference within the rounding tolerance
    assert isinstance(hf.load(resolve_model(tiny("gemma-3"), "hf", "float32")), PlainEngine)
    assert "not of the ordinary causal kind" in caplog.text


@pytest.mark.parametrize("kind", ["smolvlm2", "internvl3.5", "qwen3-vl"])
def test_tested_family_passes_equivalence_check(tiny, monkeypatch, kind):
    model = resolve_model(tiny(kind), "hf", "float32")
    monkeypatch.setattr("vicl.engines.hf.is_tested", lambda _: False)
    monkeypatch.setattr("vicl.engines.equivalence_check.is_tested", lambda _: False)
    assert hf.supports_prefix_caching(ChatFormatter(model), hf.load_network(model))


@pytest.mark.parametrize(
    ("model_type", "name"), [("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"), ("granite_docling", "GraniteDocling")]
)
def test_smolvlm_disables_image_splitting(model_type, name):
    processor_class, settings = (
        getattr(transformers, f"{name}ImageProcessor"),
        find_family("any", model_type).processor_settings,
    )
    configured_output, default_output = (
        processor_class(**options)([[Image.new("RGB", (512, 512))]], return_tensors="pt") for options in (settings, {})
    )
    assert (
        configured_output["pixel_values"].shape[:-3].numel() == 1 <= default_output["pixel_values"].shape[:-3].numel()
    )
