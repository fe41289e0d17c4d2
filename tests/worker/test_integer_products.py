"""The CPU's products on integer codes, at the edges of their range."""

import pytest
import torch

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, Layout
from octavo_worker.kernels.cpu.backend import CpuKernels
from octavo_worker.kernels.interface import MAX_GROUP_SIZE, Code

INPUTS = 2 * MAX_GROUP_SIZE


@pytest.fixture(params=[Code.UINT4, Code.UINT8], ids=lambda code: code.name)
def summed(request):
    """Each row's sum, as a product with the highest code in the largest groups."""
    kernels, top = CpuKernels(threads=2), 2**request.param.bits - 1
    layer = CodedLayer(request.param, torch.float16, torch.arange(INPUTS) // MAX_GROUP_SIZE, None)
    codes = Codes(torch.full((1, INPUTS), top, dtype=torch.uint8), scales=torch.ones(1, 2), zeros=torch.zeros(1, 2))
    packed = kernels.pack([Layout.of(layer).arrange(codes)], 1, INPUTS, None)
    return lambda x: kernels.linear(x, packed)[:, 0] / top


def test_no_sum_overflows_and_each_token_has_its_own_scale(summed):
    sizes = torch.tensor([1.0, -1.0, 0.0, 1e-20, -3e25])
    torch.testing.assert_close(summed(sizes[:, None].repeat(1, INPUTS)), sizes * INPUTS, atol=0, rtol=1e-6)


def test_an_outlier_coarsens_only_its_own_group(summed):
    x = torch.full((1, INPUTS), 1e-3)
    x[0, :MAX_GROUP_SIZE] = 0
    x[0, :2] = torch.tensor([1e4, -1e4])
    assert summed(x).item() == pytest.approx(1e-3 * MAX_GROUP_SIZE, rel=1e-6)


def test_an_input_that_is_not_finite_spoils_its_own_token_alone(summed):
    x = torch.ones(4, INPUTS)
    x[:3, 300] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert summed(x).isnan().tolist() == [True, True, True, False]
