"""The prefix-caching engine on SmolVLM-256M, against transformers used as its model card shows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import SMOL, collect_responses
from PIL import Image, ImageDraw
from transformers.modeling_outputs import BaseModelOutput

import vicl
from vicl.core.records import Decoding, Request
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines import hf
from vicl.engines.models import resolve_model

pytestmark = pytest.mark.slow

LABELS, STEPS = ("red", "blue"), 6
SHORT, LONG = (
    "\nWhat color is the circle?",
    "\nLook closely. What color is the one circle here? Answer in curly brackets.",
)


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """Queries A, B, A with one text, and a longer question, after one demonstration; and a zero-shot query."""
    directory, image_refs = tmp_path_factory.mktemp("circles"), []
    for color in LABELS:
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).circle((256, 256), 150, fill=color)
        image.save(directory / f"{color}.png")
        image_refs.append(make_image_ref(directory / f"{color}.png"))
    red, blue = image_refs
    context = ("Answer as in the example.\n", blue, f"{LONG}\n{{blue}}\n\n")
    queries = [(red, SHORT), (blue, SHORT), (red, SHORT), (red, LONG)]
    return [*(Request(context, query, LABELS) for query in queries), Request((), (red, SHORT), LABELS)]


def cache_vision_encoder(encoder):
    """Memoize the vision encoder, which dominates this test's run time and receives only two distinct images."""
    forward, cache = encoder.forward, {}

    def encode_cached(pixels, mask):
        if (key := pixels.numpy().tobytes()) not in cache:
            cache[key] = forward(pixel_values=pixels, patch_attention_mask=mask).last_hidden_state
        return cache[key]

    encoder.forward = lambda pixel_values, patch_attention_mask, **_: BaseModelOutput(
        torch.cat(list(map(encode_cached, pixel_values.split(1), patch_attention_mask.split(1))))
    )


@torch.inference_mode()
def generate_reference(processor, hf_model, request):
    content = [
        {"type": "text", "text": segment} if isinstance(segment, str) else {"type": "image"}
        for segment in request.parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [load_image_ref(image_ref) for image_ref in request.pictures]
    inputs = processor(text=text, images=images, return_tensors="pt")
    output = hf_model.generate(
        **inputs, max_new_tokens=STEPS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    pieces = list(map(processor.decode, tokens))
    index = next(
        index for index, piece in enumerate(pieces) if piece.strip().lower() in LABELS
    )  # every response has a label
    leading_space = " " * pieces[index].startswith(" ")
    spellings = [
        [processor.tokenizer.encode(leading_space + form)[0] for form in (label, label.title())] for label in LABELS
    ]
    probabilities = np.array([output.logits[index][0].softmax(-1)[forms].sum().item() for forms in spellings])
    return processor.decode(tokens, skip_special_tokens=True), [
        *probabilities / probabilities.sum(),
        probabilities.sum(),
    ]


def test_prefix_caching_engine_matches_generate_at_each_batch_size(requests):
    processor = transformers.AutoProcessor.from_pretrained(SMOL, do_image_splitting=False)
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32)
    cache_vision_encoder(hf_model.model.vision_model)
    references = {request: generate_reference(processor, hf_model, request) for request in dict.fromkeys(requests)}
    texts, probabilities = zip(*(references[request] for request in requests), strict=True)
    assert (
        probabilities[4][0] > 0.9 and abs(probabilities[0][0] - probabilities[1][0]) > 0.05
    )  # the output depends on the color

    engine = hf.load(resolve_model(SMOL, "hf", "float32"))
    for engine.batch_size in (1, 8):
        responses = collect_responses(engine, requests, Decoding(STEPS))
        assert tuple(response.text for response in responses) == texts
        np.testing.assert_allclose(
            [[*response.probabilities, response.label_mass] for response in responses], probabilities, atol=1e-3
        )
    assert engine.runner.encodings.encoded <= 2


def test_model_check_rejects_invalid_prompts_without_loading_weights(requests):
    model, request = resolve_model(SMOL, "hf"), requests[0]
    with pytest.raises(vicl.ViclError, match=r"129 pictures needs .* holds 8,192"):
        model.check([request, replace(request, context=request.context[1:] * 128)], Decoding())
    with pytest.raises(vicl.ViclError, match="'<image>'"):
        model.check([replace(request, query=("<image> What color?",))], Decoding())
