"""GPU efficiency requirements of the prefix-caching engine, checked by counting operator calls."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from test_engines import pictures, requests  # noqa: F401
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from vicl.core.records import Decoding
from vicl.engines import hf, kernels
from vicl.engines.decoding import generate_batch
from vicl.engines.models import resolve_model
from vicl.engines.prefix_caching import split_prompts
from vicl.testing import TINY


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})


def prepare_runner(model_directory, request):
    engine = hf.load(resolve_model(model_directory, "hf", "float32"))
    [query] = split_prompts(engine.chat, [request])
    engine.runner.encodings.get(request.pictures)
    engine.runner.budget = 10**6
    return engine.runner, engine.get_prefix(query.shared, request.context), query.own


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY)
def test_forward_operator_count_is_independent_of_batch_size(tiny, requests, kind):  # noqa: F811
    (runner, prefix, suffix), counts = prepare_runner(tiny(kind), requests[0]), []
    for batch_size in (2, 5):
        with Calls() as calls:
            batch = runner.prefill_queries(prefix, [suffix] * batch_size, [requests[0].pictures[-1:]] * batch_size)
            runner.forward(batch, [suffix[-1:]] * batch_size)
        counts.append(calls.counts)
    assert counts[0] == counts[1] and counts[0].total() > 100


def test_generate_batch_device_syncs_do_not_scale_with_batch_or_labels(tiny, requests, monkeypatch):  # noqa: F811
    (runner, prefix, suffix), counts = prepare_runner(tiny(), requests[0]), []
    for batch_size, labels in [(2, ("red", "1")), (8, ("red", "green", "blue", "1", "2", "3"))]:
        batch = runner.prefill_queries(prefix, [suffix] * batch_size, [requests[0].pictures[-1:]] * batch_size)
        with Calls() as calls:
            generate_batch(runner, batch, [replace(requests[0], labels=labels)] * batch_size, Decoding(3))
        counts.append(sum(count for name, count in calls.counts.items() if "log_softmax" in name or "item" in name))
    assert 0 < counts[1] <= 2 * counts[0] < 8 * 6


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("window", [True, False])
def test_attend_fused_accepts_cuda_kernel_arguments(monkeypatch, flash, window):
    """Uses meta tensors, so no GPU is required."""
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: flash)
    with FakeTensorMode():
        query, suffix, prefix = (
            torch.empty(shape, device="meta", dtype=torch.bfloat16)
            for shape in [(3, 4, 13, 64), (3, 2, 13, 64), (1, 2, 21, 64)]
        )
        biases = [
            kernels.convert_mask_to_bias(torch.ones(shape, dtype=torch.bool, device="meta"), query.dtype)
            for shape in [(3, 26, 13), (1, 78, 21)]
        ]
        output = kernels.attend_fused(
            query, (suffix, suffix), (prefix, prefix), (biases[0], biases[1] if window else None), 1
        )
    assert output.shape == query.shape and all(bias.stride(2) % 16 == 0 for bias in biases)
