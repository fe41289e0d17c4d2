"""The kernels on quantized weights, against the same weights expanded beforehand."""

import pytest
import torch

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, Layout
from octavo_worker.kernels.interface import Code
from tests.support.kernels import (
    FLOAT4_VALUES,
    activations,
    assert_close,
    is_interpreted,
    make_batch,
    pack,
    random_layer,
    rounds_inputs,
)

GROUPS = {
    "of 16": torch.arange(176) // 16,
    "of 32": torch.arange(320) // 32,
    "one": torch.zeros(600, dtype=torch.int64),
    "ragged": torch.arange(100) // 24,
    "shared with another rank": torch.arange(64, 384) // 128,
    "act-order": torch.randperm(256, generator=torch.Generator().manual_seed(0))[:150] // 64,
}
CASES = [
    *((Code.UINT4, torch.float16, groups) for groups in GROUPS if groups != "of 16"),
    (Code.UINT8, torch.float16, "of 32"),
    (Code.UINT8, torch.float16, "act-order"),
    (Code.UINT8, torch.float32, "ragged"),
    *((Code.FLOAT4, torch.uint8, groups) for groups in ("of 16", "of 32", "ragged")),
    (Code.FLOAT8, torch.bfloat16, "one"),
    (Code.FLOAT8, torch.float32, "shared with another rank"),
]


every_case = pytest.mark.parametrize(
    ("code", "scale_dtype", "groups"), CASES, ids=lambda value: getattr(value, "name", str(value))
)


@every_case
def test_linear(kernels, code, scale_dtype, groups):
    bias = torch.randn(45).to(kernels.dtype)
    packed, weight = random_layer(kernels, code, scale_dtype, 45, GROUPS[groups], bias)
    x = activations(kernels, 131, packed.inputs)
    together = kernels.linear(x, packed)
    expected = x.cpu().double() @ weight.double().T + bias
    if rounds_inputs(kernels, code):
        half_steps = x.abs().amax(dim=1, keepdim=True) / 32767 / 2
        assert ((together - expected).abs() < 3 * half_steps * weight.norm(dim=1)).all()  # over 5 deviations
        signs = x.sign()  # which lose nothing
        assert_close(kernels, kernels.linear(signs, packed), signs.double() @ weight.double().T + bias)
    else:
        assert_close(kernels, together, expected)
    for rows in (3,) if is_interpreted(kernels) else (*range(1, 15), *range(22, 32)):
        assert torch.equal(kernels.linear(x[rows : 2 * rows].clone(), packed), together[rows : 2 * rows])


def test_every_8_bit_float_is_expanded_exactly(kernels):
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F] + [0, 0]], dtype=torch.uint8).view(32, 8)
    layer = CodedLayer(Code.FLOAT8, torch.bfloat16, torch.zeros(8, dtype=torch.int64), None)
    chunk = Layout.of(layer).arrange(Codes(codes, scales=torch.ones(32, 1), zeros=torch.zeros(32, 1)))
    packed = kernels.pack([chunk], 32, 8, None)
    found = kernels.linear(torch.eye(8).to(kernels.device, kernels.dtype), packed)
    assert torch.equal(found.cpu().float().T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
def test_embed(kernels, code):
    batch = make_batch(kernels, [1, 1, 0], [1, 2, 0], history=[[36, 0, 0], [0, 9, 26]])
    packed, weight = random_layer(kernels, code, torch.float16, 27, torch.arange(1100) // 64)
    places = torch.randn(5, 1100).to(kernels.dtype)
    expected = weight[[0, 16, 26]] * torch.tensor([[0], [1], [1]]) + places[[1, 2, 0]]
    assert_close(kernels, kernels.embed(batch, packed, pack(kernels, places), first_token=10), expected)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=["nvfp4", "mxfp4"])
def test_every_4_bit_float_is_expanded_exactly_under_every_scale(kernels, kind):
    if kernels.dtype != torch.float32:
        pytest.skip("no other type holds them all")
    octets = torch.arange(0x7F) if kind == torch.float8_e4m3fn else torch.arange(108, 139)
    scales = octets.to(torch.uint8).view(kind).float()[None, :]
    codes = torch.arange(16, dtype=torch.uint8).repeat(len(octets))[None, :]
    groups = torch.arange(codes.shape[1]) // 16
    layer = CodedLayer(Code.FLOAT4, torch.uint8, groups, lambda _: Codes(codes, scales, scales * 0, factor=0.25))
    table = kernels.pack([Layout.of(layer).arrange(layer.read(slice(0, 1)))], 1, len(groups), None)
    found = kernels.embed(make_batch(kernels, [0], [0]), table, None)
    assert torch.equal(found.cpu(), FLOAT4_VALUES[codes.long()] * scales[:, groups] * 0.25)
    assert table.scales.nbytes <= 16 * (len(octets) + 8)  # a byte each, in a CPU's panel of 16 rows


def test_concatenate(kernels):
    parts = [activations(kernels, 9, width) for width in (21, 16, 3)]
    assert torch.equal(kernels.concatenate(parts), torch.cat(parts, dim=1))
