"""The kernels on quantized weights, against the same weights expanded beforehand."""

import pytest
import torch

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, Layout
from octavo_worker.kernels.interface import Code
from tests.support.kernels import activations, assert_close, is_interpreted, make_batch, pack


def random_layer(kernels, code, scale_dtype, outputs, groups, bias=None):
    """The packed matrix, and its weights in float32."""
    codes = torch.randint(2**code.bits, (outputs, len(groups)), dtype=torch.uint8)
    grid = outputs, int(groups.max()) + 1
    if code is Code.FLOAT8:
        codes[codes & 0x7F == 0x7F] = 1  # not a number
        values, zeros = codes.view(torch.float8_e4m3fn).float(), torch.zeros(grid)
    else:
        values, zeros = codes.float(), torch.randint(2**code.bits, grid).float()
    scales = (torch.randn(grid) / values.std() / len(groups) ** 0.5).bfloat16().to(scale_dtype)
    layer = CodedLayer(code, scale_dtype, groups, lambda rows: Codes(codes[rows], scales[rows], zeros[rows]))
    chunks = [Layout.of(layer).arrange(layer.read(slice(first, first + 21))) for first in range(0, outputs, 21)]
    return kernels.pack(chunks, outputs, len(groups), bias), (values - zeros[:, groups]) * scales.float()[:, groups]


GROUPS = {
    "of 32": torch.arange(320) // 32,
    "one": torch.zeros(600, dtype=torch.int64),
    "ragged": torch.arange(100) // 24,
    "shared with another rank": torch.arange(64, 384) // 128,
    "act-order": torch.randperm(256, generator=torch.Generator().manual_seed(0))[:150] // 64,
}
CASES = [
    *((Code.UINT4, torch.float16, groups) for groups in GROUPS),
    (Code.UINT8, torch.float16, "of 32"),
    (Code.UINT8, torch.float16, "act-order"),
    (Code.FLOAT8, torch.bfloat16, "one"),
]


@pytest.mark.parametrize(("code", "scale_dtype", "groups"), CASES, ids=lambda value: getattr(value, "name", str(value)))
def test_linear(kernels, code, scale_dtype, groups):
    bias = torch.randn(45).to(kernels.dtype)
    packed, weight = random_layer(kernels, code, scale_dtype, 45, GROUPS[groups], bias)
    x = activations(kernels, 131, packed.inputs)
    together = kernels.linear(x, packed)
    assert_close(kernels, together, x.cpu().double() @ weight.double().T + bias)
    for rows in (3,) if is_interpreted(kernels) else (*range(1, 15), *range(22, 32)):
        assert torch.equal(kernels.linear(x[rows : 2 * rows].clone(), packed), together[rows : 2 * rows])


def test_every_8_bit_float_is_expanded_exactly(kernels):
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F] + [0, 0]], dtype=torch.uint8).view(32, 8)
    layer = CodedLayer(Code.FLOAT8, torch.bfloat16, torch.zeros(8, dtype=torch.int64), None)
    chunk = Layout.of(layer).arrange(Codes(codes, scales=torch.ones(32, 1), zeros=torch.zeros(32, 1)))
    packed = kernels.pack([chunk], 32, 8, None)
    found = kernels.linear(torch.eye(8).to(kernels.device, kernels.dtype), packed)
    assert torch.equal(found.cpu().float().T, codes.view(torch.float8_e4m3fn).float())


def test_embed(kernels):
    batch = make_batch(kernels, [1, 1, 0], [1, 2, 0], history=[[36, 0, 0], [0, 9, 26]])
    packed, weight = random_layer(kernels, Code.UINT8, torch.float16, 27, torch.arange(1100) // 64)
    places = torch.randn(5, 1100).to(kernels.dtype)
    expected = weight[[0, 16, 26]] * torch.tensor([[0], [1], [1]]) + places[[1, 2, 0]]
    assert_close(kernels, kernels.embed(batch, packed, pack(kernels, places), first_token=10), expected)


def test_concatenate(kernels):
    parts = [activations(kernels, 9, width) for width in (21, 16, 3)]
    assert torch.equal(kernels.concatenate(parts), torch.cat(parts, dim=1))
