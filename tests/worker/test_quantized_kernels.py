"""The kernels on quantized weights, against the same weights expanded beforehand."""

from unittest.mock import Mock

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
    random_coded_layer,
    rounds_inputs,
    stand_in_fp8_rounding,
    triton_kernels,
)


def random_layer(kernels, code, scale_dtype, outputs, groups, bias=None):
    """The packed matrix, and its weights in float32."""
    layer, weights = random_coded_layer(code, scale_dtype, outputs, groups)
    chunks = [Layout.of(layer).arrange(layer.read(slice(first, first + 21))) for first in range(0, outputs, 21)]
    return kernels.pack(chunks, outputs, len(groups), bias), weights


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


@every_case
def test_a_large_step_expands_the_weights_once(gpu_kernels, code, scale_dtype, groups):
    kernels = gpu_kernels
    bias = torch.randn(70).to(kernels.dtype)
    packed, weight = random_layer(kernels, code, scale_dtype, 70, GROUPS[groups], bias)
    x = activations(kernels, 513, packed.inputs)
    kernels._own_product = None
    assert_close(kernels, kernels.linear(x, packed), x.cpu().double() @ weight.double().T + bias)


@pytest.mark.parametrize(
    ("code", "group_size"), [(Code.UINT4, 32), (Code.UINT8, 64), (Code.FLOAT8, 14336), (Code.FLOAT4, 16)]
)
def test_a_layer_of_a_real_width_with_every_tile(gpu_kernels, code, group_size):
    kernels = gpu_kernels
    outputs, inputs = (128, 128) if is_interpreted(kernels) else (1024, 14336)
    packed, weight = random_layer(kernels, code, torch.float16, outputs, torch.arange(inputs) // group_size)
    for rows in (1, 64, 200, 1024):
        x = activations(kernels, rows, inputs)
        assert_close(kernels, kernels.linear(x, packed), x.float() @ weight.to(kernels.device).T)


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
@pytest.mark.parametrize("rows", [3, 40])
def test_a_narrow_layer_is_split_along_its_inputs(gpu_kernels, code, rows):
    kernels = gpu_kernels
    bias = torch.randn(45).to(kernels.dtype)
    packed, weight = random_layer(kernels, code, torch.float16, 45, torch.arange(1696) // 32, bias)
    x = activations(kernels, rows, packed.inputs)
    kernels.add_in_order = Mock(wraps=kernels.add_in_order)
    assert_close(kernels, kernels.linear(x, packed), x.cpu().double() @ weight.double().T + bias)
    assert len(kernels.add_in_order.call_args.args[0]) >= 3


@pytest.fixture
def fp8_kernels(gpu_kernels, monkeypatch):
    if is_interpreted(gpu_kernels):
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_fp_to_fp", stand_in_fp8_rounding)
    kernels = triton_kernels(gpu_kernels.device, gpu_kernels.dtype, batch_invariant=False, fp8_products=True)
    if not kernels._chip.has_fp8:
        pytest.skip("this GPU has no FP8 products")
    return kernels


@pytest.mark.parametrize(("inputs", "has_bias"), [(256, False), (600, True)])
def test_fp8_products_round_each_token_with_its_own_scale(fp8_kernels, inputs, has_bias):
    kernels = fp8_kernels
    bias = torch.randn(48).bfloat16().to(kernels.dtype) * has_bias
    groups = torch.zeros(inputs, dtype=torch.int64)
    packed, weight = random_layer(kernels, Code.FLOAT8, torch.float32, 48, groups, bias if has_bias else None)
    # Each token is FP8 values times a power of two, so a right rounding changes nothing, and one scale for all would.
    values = (torch.randn(70, inputs) * 60).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    values[:, 5] = 448
    scales = 2.0 ** torch.randint(-14, -5, (70, 1))
    scales[3] = 0
    scales[4] = 8
    x = (values * scales).to(kernels.device, kernels.dtype)
    sizes = (scales * 60).clamp(min=1)
    expected = x.cpu().double() @ weight.double().T + bias
    assert_close(kernels, kernels.linear(x, packed).cpu() / sizes, expected / sizes, at_least=2**-7)  # in bfloat16

    x = activations(kernels, 70, inputs)
    error = (kernels.linear(x, packed).cpu() - bias - x.cpu().float() @ weight.T).std()
    assert 0.015 < error < 0.04  # that of rounding to 4 significant bits


@pytest.mark.parametrize(("outputs", "groups", "rows"), [(48, "one", 64), (45, "one", 70), (48, "of 32", 70)])
def test_activations_stay_as_they_are_where_fp8_products_do_not_fit(fp8_kernels, outputs, groups, rows):
    packed, weight = random_layer(fp8_kernels, Code.FLOAT8, torch.float32, outputs, GROUPS[groups])
    x = activations(fp8_kernels, rows, packed.inputs)
    assert_close(fp8_kernels, fp8_kernels.linear(x, packed), x.cpu().double() @ weight.double().T)


def test_batch_invariance_rules_out_fp8_products(gpu_kernels):
    kernels = triton_kernels(gpu_kernels.device, gpu_kernels.dtype, batch_invariant=True, fp8_products=True)
    packed, _ = random_layer(kernels, Code.FLOAT8, torch.float32, 48, GROUPS["one"])
    x = activations(kernels, 70, packed.inputs)
    assert torch.equal(kernels.linear(x, packed)[:1], kernels.linear(x[:1], packed))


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
