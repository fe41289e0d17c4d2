"""Inputs for kernels of any device."""

from itertools import accumulate

import torch

from octavo_worker.checkpoint.quantization.layout import CodedLayer, Codes, Layout
from octavo_worker.kernels.interface import Batch, Code, KVCache, Term, Tiles, Update

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def triton_kernels(device, dtype, **options):
    from octavo_worker.kernels.triton import backend, chips, graphs

    on_gpu = device.type == "cuda"
    return backend.TritonKernels(
        device=device,
        dtype=dtype,
        chip=chips.chip_of(device) if on_gpu else chips.INTERPRETED,
        make_graphs=graphs.cuda_graphs if on_gpu else graphs.stand_in_graphs,
        **options,
    )


def assert_close(kernels, actual, expected, at_least=0.0):
    tolerance = max(TOLERANCES[kernels.dtype], at_least)
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance)


def activations(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def integers(kernels, values):
    return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)


def make_batch(kernels, rows, positions, history=((0,),), pages=((0,),), tile_sizes=(), lengths=None):
    """`lengths` counts each request's tokens, for attention's tiles. By default they are all one request's."""
    return Batch(
        rows=integers(kernels, rows),
        positions=integers(kernels, positions),
        history=integers(kernels, history),
        pages=[integers(kernels, pages)],
        tiles={size: make_tiles(kernels, lengths or [len(rows)], size) for size in tile_sizes},
    )


def new_cache(kernels, num_pages, heads, dtype, gap=256, **layout):
    """With a gap between its pages, as for another layer's."""
    size = kernels.page_size(heads)
    keys, values = (kernels.new_pages(num_pages, size + gap, dtype)[:, gap:] for _ in range(2))
    return KVCache(keys=keys, values=values, **layout)


def make_tiles(kernels, lengths, size):
    sizes = [min(size, length - offset) for length in lengths for offset in range(0, length, size)]
    starts = [0, *accumulate(sizes[:-1])]
    unused = [0] * (sum(lengths) - len(sizes))
    return Tiles(starts=integers(kernels, starts + unused), sizes=integers(kernels, sizes + unused))


def combine(kernels, slots, routing):
    return kernels.evaluate(Update(terms=(Term(slots, routing),)))


def rounds_inputs(kernels, code):
    """To 16 bits of the largest in their group."""
    return not is_triton(kernels) and code in (Code.UINT4, Code.UINT8)


def is_triton(kernels):
    return type(kernels).__name__ == "TritonKernels"


def is_interpreted(kernels):
    return is_triton(kernels) and kernels.device.type == "cpu"


def pack(kernels, weight, bias=None):
    """In chunks that straddle the CPU's panels."""
    return kernels.pack(weight.split(41), *weight.shape, bias)


FLOAT4_VALUES = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def random_coded_layer(code, scale_dtype, outputs, groups):
    """The layer, and its weights in float32."""
    codes = torch.randint(2**code.bits, (outputs, len(groups)), dtype=torch.uint8)
    grid = outputs, int(groups.max()) + 1
    zeros = torch.zeros(grid)
    if code is Code.FLOAT8:
        codes[codes & 0x7F == 0x7F] = 1  # not a number
        values = codes.view(torch.float8_e4m3fn).float()
    elif code is Code.FLOAT4:
        values = FLOAT4_VALUES[codes.long()]
    else:
        values = codes.float()
        zeros = torch.randint(2**code.bits, grid).float()
    size = 1 / values.std().item() / len(groups) ** 0.5
    if code is Code.FLOAT4:
        scales = torch.randint(0x7F, grid, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # zero among them
        factor = size / 100
    else:
        scales = (torch.randn(grid) * size).bfloat16().to(scale_dtype)
        factor = 1.0
    layer = CodedLayer(code, scale_dtype, groups, lambda rows: Codes(codes[rows], scales[rows], zeros[rows], factor))
    return layer, (values - zeros[:, groups]) * scales.float()[:, groups] * factor


def random_layer(kernels, code, scale_dtype, outputs, groups, bias=None):
    """The packed matrix, and its weights in float32."""
    layer, weights = random_coded_layer(code, scale_dtype, outputs, groups)
    layout = Layout.of(layer)
    chunks = [layout.arrange(layer.read(slice(first, first + 21))) for first in range(0, outputs, 21)]
    return kernels.pack(chunks, outputs, len(groups), bias), weights
