"""Triton's products: every method of multiplying gives the same bits, and one that does not is never used."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import ScalingType

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, Layout
from octavo_worker.kernels.interface import Code, RouterSpec
from octavo_worker.kernels.triton import graphs
from octavo_worker.kernels.triton.activation import NO_EPILOGUE, epilogue_of
from octavo_worker.kernels.triton.launch import UnfitKernelError
from octavo_worker.kernels.triton.products import cublas, launches, tiles
from octavo_worker.kernels.triton.products.operands import Buckets, Fp8Matrix
from octavo_worker.kernels.triton.products.selection import Selection
from octavo_worker.kernels.triton.products.tiles import Library, Tile
from tests.support import reference
from tests.support.kernels import (
    activations,
    assert_close,
    combine,
    is_interpreted,
    make_batch,
    pack,
    random_layer,
    triton_kernels,
)

SILU = epilogue_of("silu", gated=True)
CODINGS = {
    "int4": (Code.UINT4, 128),
    "int8": (Code.UINT8, 32),
    "nvfp4": (Code.FLOAT4, 16),
    "fp8 in 16 bits": (Code.FLOAT8, 64),
}
KINDS = ["dense", *CODINGS, "fp8 by row", "fp8 by block"]


@pytest.fixture
def kernels(gpu_kernels):
    return triton_kernels(gpu_kernels.device, gpu_kernels.dtype, fp8_products=True)


def fp8_chunks(outputs, inputs, block):
    """With a scale for each `block` of outputs and inputs. Also the weights in float32."""
    codes = (torch.randn(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    groups = torch.arange(inputs) // block[1]
    scales = (torch.rand(outputs, len(groups.unique())) + 0.5) / 100 / inputs**0.5
    scales = scales[torch.arange(outputs) // block[0]]
    layer = CodedLayer(Code.FLOAT8, torch.float32, groups, lambda _: Codes(codes.view(torch.uint8), scales, scales * 0))
    return [Layout.of(layer).arrange(layer.read(None))], layer.weights(None)


def new_matrix(kernels, kind, outputs, inputs, bias=None):
    """The packed matrix, and its weights in float32."""
    if kind == "dense":
        weights = (torch.randn(outputs, inputs) / inputs**0.5).to(kernels.dtype)
        return pack(kernels, weights, bias), weights.float()
    if kind in CODINGS:
        code, group_size = CODINGS[kind]
        return random_layer(kernels, code, torch.float16, outputs, torch.arange(inputs) // group_size, bias)
    if not kernels._chip.has_fp8:
        pytest.skip("this GPU has no FP8 products")
    chunks, weights = fp8_chunks(outputs, inputs, block=(1, inputs) if kind == "fp8 by row" else (128, 128))
    matrix = kernels.pack(chunks, outputs, inputs, bias)
    assert isinstance(matrix, Fp8Matrix)
    assert (matrix.block_scales is not None) == (kind == "fp8 by block")
    return matrix, weights


def inputs_for(kernels, matrix, rows):
    """For FP8 products, each block is FP8 values times a power of two.

    A right rounding then changes nothing, and one scale for a whole row or batch would.
    """
    if not isinstance(matrix, Fp8Matrix):
        return activations(kernels, rows, matrix.inputs)
    values = (torch.randn(rows, matrix.inputs) * 60).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    values[:, ::128] = 448
    factors = 2.0 ** torch.randint(-14, -5, (rows, matrix.inputs // 128 + 1))
    factors[1, 0] = 0
    return (values * factors.repeat_interleave(128, 1)[:, : matrix.inputs]).to(kernels.device, kernels.dtype)


def assert_near(kernels, matrix, found, expected):
    """The FP8 tensor cores of an H100 keep fewer bits of their sums."""
    assert_close(kernels, found, expected, at_least=1e-2 if isinstance(matrix, Fp8Matrix) and found.is_cuda else 0)


def assert_same_bits(kernels, found, expected, method):
    """Other GPUs may differ, and start-up then leaves that method out."""
    if kernels._chip.is_hopper:
        assert torch.equal(found, expected), method
    else:
        assert_close(kernels, found, expected)


def all_tiles(kernels, matrix, epilogue):
    """That a matrix of this kind gets at any width and in any step."""
    methods = (
        tiles.for_linear(rows, replace(matrix, outputs=outputs), epilogue, itemsize=2, chip=kernels._chip)
        for outputs in (128, 4096, 6144, 28672)
        for rows in graphs.padded_sizes(4096)
    )
    return list(dict.fromkeys(method for each in methods for method in each if isinstance(method, Tile)))


@pytest.mark.parametrize("epilogue", [NO_EPILOGUE, SILU], ids=["plain", "gated"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_tile_gives_the_references_bits(kernels, kind, epilogue):
    outputs, inputs, rows = (48, 384, 9) if is_interpreted(kernels) else (1024, 4096, 300)
    matrix, weights = new_matrix(kernels, kind, max(outputs, 256 * (kind == "fp8 by block")), inputs)
    x = inputs_for(kernels, matrix, rows)

    def multiply(method):
        return launches.linear(x, matrix, method, epilogue, kernels._chip, kernels.dtype)

    expected = x.cpu().double() @ weights.double().T
    of_reference = multiply(None)
    assert_near(
        kernels, matrix, of_reference, reference.activate(expected, "silu", True) if epilogue.is_gated else expected
    )
    for tile in all_tiles(kernels, matrix, epilogue):
        assert_same_bits(kernels, multiply(tile), of_reference, tile)


def test_a_persistent_program_takes_several_tiles(kernels):
    rows = 300 if is_interpreted(kernels) else 20_000
    matrix, _ = new_matrix(kernels, "dense", 2 * 136, 72)
    (tile, *_) = tiles.for_linear(4096, matrix, SILU, itemsize=2, chip=kernels._chip)
    assert tile.is_persistent == kernels._chip.has_async_mma
    x = activations(kernels, rows, 72)
    found, expected = (
        launches.linear(x, matrix, method, SILU, kernels._chip, kernels.dtype) for method in (tile, None)
    )
    assert_same_bits(kernels, found, expected, tile)


def stand_in_scaled_mm(mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, output_dtype):
    """With the shapes and strides that torch asks for on a GPU."""
    (rows, inputs), outputs = mat_a.shape, mat_b.shape[1]
    blocks = inputs // 128
    assert (scale_recipe_a, scale_a.shape, scale_a.stride()) == (ScalingType.BlockWise1x128, (rows, blocks), (1, rows))
    assert mat_b.stride() == (1, inputs)
    if scale_recipe_b == ScalingType.BlockWise128x128:
        padded = blocks + -blocks % 4
        assert (scale_b.shape, scale_b.stride()) == ((padded, outputs // 128), (1, padded))
        scale_b = scale_b[:blocks].repeat_interleave(128, 1).T
    else:
        assert (scale_b.shape, scale_b.stride()) == ((outputs, blocks), (1, outputs))
    a = mat_a.float() * scale_a.repeat_interleave(128, 1)
    return (a @ (mat_b.T.float() * scale_b.repeat_interleave(128, 1)).T).to(output_dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_library_is_given_the_same_matrix(kernels, kind, monkeypatch):
    if is_interpreted(kernels):
        monkeypatch.setattr(cublas, "scaled_mm", stand_in_scaled_mm)
    elif "fp8 by" in kind and not kernels._chip.is_hopper:
        pytest.skip("cuBLASLt scales by blocks of 128 only on an H100")
    bias = torch.randn(256).to(kernels.dtype)
    matrix, weights = new_matrix(kernels, kind, 256, 384, bias)
    x = inputs_for(kernels, matrix, 8)
    assert_near(kernels, matrix, cublas.linear(x, matrix), x.cpu().double() @ weights.double().T + bias)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_a_step_of_any_size(kernels, kind):
    """On a GPU this takes the methods that start-up chooses, cuBLASLt among them."""
    outputs, inputs, sizes = (256, 128, (70, 1)) if is_interpreted(kernels) else (4096, 4096, (4096, 1, 33, 200, 576))
    matrix, _ = new_matrix(kernels, kind, outputs, inputs, bias=torch.randn(outputs))
    x = activations(kernels, sizes[0], inputs)
    together = kernels.linear(x, matrix, "silu", gated=True)
    for rows in sizes[1:]:
        assert torch.equal(kernels.linear(x[-rows:].clone(), matrix, "silu", gated=True), together[-rows:])


def test_fp8_products_round_activations_to_four_bits_at_a_ragged_size(kernels):
    matrix, weights = new_matrix(kernels, "fp8 by row", 45, 600)
    x = inputs_for(kernels, matrix, 9)
    assert_near(kernels, matrix, kernels.linear(x, matrix), x.cpu().double() @ weights.double().T)
    x = activations(kernels, 9, 600)
    assert 0.015 < (kernels.linear(x, matrix).cpu() - x.cpu().float() @ weights.T).std() < 0.04


@pytest.mark.parametrize("kind", ["dense", "int4", "fp8 by row", "fp8 by block"])
def test_every_tile_for_experts_gives_the_references_bits(kernels, kind):
    inputs, tokens = (128, 5) if is_interpreted(kernels) else (2048, 300)
    outputs = 256 if kind == "fp8 by block" or not is_interpreted(kernels) else 64
    matrices, weights = zip(*(new_matrix(kernels, kind, outputs, inputs) for _ in range(2)), strict=True)
    stack = stacked(matrices)
    x = inputs_for(kernels, stack, tokens)
    logits = activations(kernels, tokens, 2)
    spec = RouterSpec(top_k=2, renormalize=True, local_experts=range(2))
    routing = kernels.route(logits, make_batch(kernels, [0] * tokens, range(tokens)), spec)

    def multiply(tile):
        return launches.grouped_linear(x, stack, tile, SILU, Buckets(*routing.plan), slots_per_row=2)

    def expert(index, row):
        return reference.activate((weights[index].double() @ row)[None], "silu", gated=True)[0]

    of_reference = multiply(None)
    expected = reference.mixture(x.cpu(), logits.cpu(), spec, expert)
    assert_near(kernels, stack, combine(kernels, of_reference, routing), expected)
    for tile in {tile for slots in (1, 16, 24, 96, 200) for tile in tiles.for_experts(slots, stack, 2, kernels._chip)}:
        assert_same_bits(kernels, multiply(tile), of_reference, tile)


def stacked(matrices):
    """Each table keeps its layout."""

    def stack(tables):
        first = tables[0]
        out = first.new_empty_strided((len(tables), *first.shape), (first.numel(), *first.stride()))
        return out.copy_(torch.stack(tables))

    names = [name for name, value in vars(matrices[0]).items() if isinstance(value, torch.Tensor)]
    return replace(matrices[0], **{name: stack([getattr(each, name) for each in matrices]) for name in names})


class StandInProducts:
    """The methods of a made-up GPU. Its library adds in another order at 208 rows, and cannot take 320."""

    SHORT, WRONG, UNFIT, TALL = (Tile(rows, 64, 64, warps=4, stages=3) for rows in (8, 16, 32, 128))

    def __init__(self):
        self.runs = []

    def methods(self, rows):
        if rows <= 64:
            return [self.SHORT if rows <= 8 else self.WRONG if rows <= 16 else self.UNFIT]
        return [Library.CUBLAS, self.TALL]

    def new_probe(self, most_rows):
        right = torch.randn(most_rows, 64).bfloat16()

        def probe(method, rows):
            self.runs.append((method, rows))
            if method == self.UNFIT:
                raise UnfitKernelError("out of shared memory")
            if (method, rows) == (Library.CUBLAS, 320):
                raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
            found = right[:rows].clone()
            if method == self.WRONG or (method, rows) == (Library.CUBLAS, 208):
                found.view(torch.int16)[-1, -1] ^= 1
            return found

        return probe


def test_only_methods_that_agree_are_used_and_serving_tries_none(caplog):
    products = StandInProducts()
    selection = Selection(512, 64, products.methods, products.new_probe)
    with caplog.at_level(logging.INFO):
        selection.choose(1000)
    assert len(caplog.records) == 4
    assert len(set(products.runs)) == len(products.runs)
    products.runs.clear()
    chosen = {}
    step = graphs.without_graphs(lambda rows: selection.choose(rows), max_rows=1000)
    for rows in range(1, 1001):
        chosen.setdefault(step(rows), []).append(rows)
    assert not products.runs
    assert chosen.pop(products.SHORT) == [*range(1, 9)]
    assert chosen.pop(None) == [*range(9, 65)]
    assert chosen.pop(products.TALL) == [*range(193, 209), *range(305, 321)]
    assert list(chosen) == [Library.CUBLAS]


def test_the_probes_of_real_products_pass_and_catch_a_tile_that_splits_its_sum(gpu_kernels, monkeypatch):
    kernels = gpu_kernels
    kernels._chip = kernels._chip._replace(is_interpreted=False)
    if kernels.device.type == "cpu":
        monkeypatch.setattr("octavo_worker.kernels.triton.products.selection._PROBED_OUTPUTS", 1)
        monkeypatch.setattr("octavo_worker.kernels.triton.products.selection._FEWEST_PROBED_ROWS", 32)
    matrix, weights = new_matrix(kernels, "dense", 64, 256)
    x = activations(kernels, 2, 256)
    right = kernels.linear(x, matrix)
    routing = kernels.route(x[:, :2].clone(), make_batch(kernels, [0, 0], [0, 1]), RouterSpec(2, True, range(2)))
    kernels.grouped_linear(x, stacked([matrix] * 2), routing, by_slot=False)
    kernels.linear_by_head(x, stacked([matrix]))
    assert len(kernels._selections) == 3
    assert all(selection.choose(2) for selection in kernels._selections.values()) or not kernels._chip.is_hopper

    def splitting_linear(x, matrix, method, *arguments, linear=launches.linear):
        if method is None or method == tiles.reference(matrix, itemsize=2):
            return linear(x, matrix, method, *arguments)
        return sum((x[:, half] @ matrix.data[:, half].T) for half in (slice(128), slice(128, None)))

    kernels._selections.clear()
    monkeypatch.setattr(launches, "linear", splitting_linear)
    assert torch.equal(kernels.linear(x, matrix), right)
    assert_close(kernels, right, x.cpu().double() @ weights.double().T)
