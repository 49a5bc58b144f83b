"""CPU optimizations preserve outputs. Most tests use float32, so they require no instruction set extension."""

import random
import threading

import pytest
import torch
from helpers import collect_responses
from test_batching import Calls
from test_engines import ONE_OF_EACH_FAMILY, assert_same, model, pictures, requests  # noqa: F401
from torch.nn.functional import scaled_dot_product_attention

from vicl.core.records import Decoding
from vicl.engines import attention, cpu_attention, hf, kernels, vision_cache
from vicl.engines.devices import has_cpu_bfloat16

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
PYTORCHS = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def sample_case(seed, dtype):
    """Sample input shapes, a mask (none, causal or random) and a scale factor for the first head's scores."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    rows, heads, width, keys = rng.randint(1, 3), rng.randint(1, 3), rng.choice([8, 20]), rng.randint(1, 70)
    kind = ("open", "causal", "masked")[seed % 3]
    queries = keys if kind == "causal" else rng.randint(1, 70)
    query, key, value = (torch.randn(rows, heads, tokens, width) for tokens in (queries, keys, keys))
    query[:, 0] *= rng.choice([1, 8, 16, 100])
    allowed = (torch.rand(rows, queries, keys) > 0.5).index_fill(2, torch.tensor(0), True)
    bias = kernels.convert_mask_to_bias(allowed, dtype) if kind == "masked" else None
    return [tensor.to(dtype) for tensor in (query, key, value)], width**-0.5, bias, kind == "causal"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(cpu_attention, "CAUSAL_BLOCK", 16)
    monkeypatch.setattr(cpu_attention, "KEYS_A_BLOCK", 32)


def test_attend_with_matmul_matches_pytorch(small_blocks):
    for seed in range(45):
        tensors, scale, bias, causal = sample_case(seed, torch.float32)
        actual = cpu_attention.attend_with_matmul(*tensors, scale, bias, causal)
        expected = PYTORCHS(*tensors, is_causal=causal, attn_mask=bias, scale=scale)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not has_cpu_bfloat16(), reason="needs bfloat16 instructions")
def test_attend_with_matmul_keeps_bfloat16_precision_for_large_scores():
    torch.manual_seed(0)
    query, key, value = (tensor.bfloat16() for tensor in torch.randn(3, 1, 2, 300, 64))
    query[..., 0], key[..., 0] = 16, 15  # adds 30 to every score
    reference = scaled_dot_product_attention(query.float(), key.float(), value.float())
    with Calls() as calls:
        actual = cpu_attention.attend_with_matmul(query, key, value, 0.125)[0]
    rounded = (query * 0.125 @ key.mT).softmax(-1) @ value
    matmul_error, pytorch_error, naive_error = (
        (output - reference).abs().mean() for output in (actual, PYTORCHS(query, key, value)[0], rounded)
    )
    assert matmul_error < 2 * pytorch_error < naive_error / 4 and not any("flash" in name for name in calls.counts)


def test_attend_with_matmul_operator_count_is_independent_of_shape():
    counts = []
    for rows, queries in [(2, 10), (5, 3000)]:
        with Calls() as calls:
            cpu_attention.attend_with_matmul(torch.ones(rows, 2, queries, 8), *torch.ones(2, rows, 2, 30, 8), 0.3)
        counts.append(calls.counts)
    assert counts[0] == counts[1] and not any("flash" in name for name in counts[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ONE_OF_EACH_FAMILY[:-1])
def test_engine_with_matmul_attention_matches_reference(model, requests, kind, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    expected = collect_responses(hf.load(model(kind, plain=True)), requests[1:5], Decoding(2))
    calling_modules = []
    for module in (attention, cpu_attention, kernels):
        monkeypatch.setattr(
            module, "is_matmul_faster", lambda *_, module=module: calling_modules.append(module) or True
        )
    assert_same(collect_responses(hf.load(model(kind)), requests[1:5], Decoding(2)), expected)
    assert {cpu_attention, kernels} <= set(calling_modules)
    assert (attention in calling_modules) == (kind != "gemma-3")  # its image attention is bidirectional: no causal pass


@pytest.fixture
def two_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("VICL_CACHE", str(tmp_path))
    monkeypatch.setattr(vision_cache, "is_small", lambda _: False)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


def test_parallel_image_encoding_preserves_order(model, pictures, two_cores):  # noqa: F811
    embedding_cache, threads = hf.load(model("qwen3-vl", device="cpu")).runner.encodings, set()
    expected = torch.stack([embedding_cache._encode_image(image) for image in pictures], dim=1)
    embedding_cache.network.model.visual.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    torch.testing.assert_close(embedding_cache.get(pictures), expected)
    assert threads and threading.current_thread() not in threads
    assert embedding_cache.encoded == len(pictures) and torch.get_num_threads() == 2


def test_parallel_image_encoding_propagates_exception(model, pictures, two_cores):  # noqa: F811
    embedding_cache, threads = hf.load(model("qwen3-vl", device="cpu")).runner.encodings, threading.active_count()
    embedding_cache.network.model.visual.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        embedding_cache.get(pictures)
    assert threading.active_count() <= threads and torch.get_num_threads() == 2
