import os

import pytest
import torch
from torch.overrides import TorchFunctionMode

from octavo_proto.steps import Sampling
from octavo_worker.checkpoint.quantization.rounding import quantize
from octavo_worker.kernels.interface import Code
from tests.support import reference
from tests.support.in_process import generate, load


def error(weight, code):
    return (reference.expanded(quantize(weight, code), code) - weight).square().mean().sqrt() / weight.std()


def test_the_search_beats_rounding_over_the_whole_range():
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) / 50
    groups = weight.view(-1, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    plain = (((groups - low) / step).round() * step + low - groups).square().mean().sqrt() / weight.std()
    assert error(weight, Code.UINT4) < 0.95 * plain
    assert error(weight, Code.UINT8) < 0.006
    assert error(weight, Code.FLOAT8) < 0.03


@pytest.mark.parametrize("code", [Code.UINT4, Code.UINT8, Code.FLOAT8])
def test_awkward_groups_stay_finite_and_close(code):
    weight = torch.tensor([0.0, 3.0, -1e-9, 500.0])[:, None].repeat(1, 70)
    weight[3, 1:] = 0
    torch.testing.assert_close(reference.expanded(quantize(weight, code), code), weight, rtol=2e-3, atol=0.02)


def test_codes_do_not_depend_on_the_chunk():
    weight = torch.randn(37, 96).bfloat16()
    for whole, part in zip(quantize(weight, Code.UINT4)[:3], quantize(weight[5:8], Code.UINT4)[:3], strict=True):
        assert torch.equal(whole[5:8], part)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_a_request_keeps_its_bits_in_a_batch_and_in_other_chunks(tiny_llama, quantization):
    requests = [(list(range(3, 3 + n)), 6, Sampling(seed=n, temperature=1.0, logprobs=3)) for n in (1, 2, 9, 40, 150)]
    together = generate(load(tiny_llama, device="cpu", quantization=quantization), requests)
    chunked = load(tiny_llama, device="cpu", quantization=quantization, max_num_batched_tokens=5)
    for outputs, request in zip(together, requests, strict=True):
        (alone,) = generate(chunked, [request])
        assert [(o.token, o.logprobs) for o in outputs] == [(o.token, o.logprobs) for o in alone]


class DividesAsCuda(TorchFunctionMode):
    """On a GPU, torch turns a division by a number into a product with its reciprocal."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("div", "__truediv__") and not isinstance(arguments[1], torch.Tensor):
            return arguments[0] * (1 / arguments[1])
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("code", [Code.UINT4, Code.UINT8, Code.FLOAT8])
def test_a_gpu_arrives_at_the_cpus_codes(code):
    weight = torch.randn(2048, 4096, generator=torch.Generator().manual_seed(0))
    expected = quantize(weight, code)
    if os.environ.get("OCTAVO_TEST_CUDA"):
        found = quantize(weight.cuda(), code)
    else:
        with DividesAsCuda():
            found = quantize(weight, code)
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        assert torch.equal(ours.cpu(), theirs)
