"""Launches each kind of product by a given method. With none, it takes the reference tile and activates apart."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo_worker.kernels.interface import Matrix
from octavo_worker.kernels.triton import activation, launch
from octavo_worker.kernels.triton.activation import NO_EPILOGUE, Epilogue
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.launch import cdiv
from octavo_worker.kernels.triton.products import cublas, fp8, kernels, tiles
from octavo_worker.kernels.triton.products.operands import Buckets, Fp8Matrix, Inputs, num_columns, weights_of
from octavo_worker.kernels.triton.products.tiles import Library, Method, Tile


def tile_arguments(matrix: Matrix, tile: Tile, epilogue: Epilogue, is_stack: bool = False) -> dict[str, Any]:
    """What every kernel that calls `write_tile` takes."""
    return {
        "weights": weights_of(matrix, is_stack),
        "tile": launch.constants(tile),
        "epilogue": launch.constants(epilogue),
        "IS_EVEN": num_columns(matrix) % tile.depth == 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def linear(
    x: Tensor, matrix: Matrix, method: Method | None, epilogue: Epilogue, chip: Chip, dtype: torch.dtype
) -> Tensor:
    if method is None:
        product = linear(x, matrix, tiles.reference(matrix, x.itemsize), NO_EPILOGUE, chip, dtype)
        return activation.apply(product, epilogue)
    if isinstance(method, Library):
        return activation.apply(cublas.linear(x, matrix), epilogue)
    tile = method
    rows = len(x)
    out = x.new_empty(rows, epilogue.width(matrix.outputs), dtype=dtype)
    num_tiles = cdiv(rows, tile.rows) * cdiv(matrix.outputs, tile.columns)
    inputs = _inputs(x, matrix)
    x_tiles = TensorDescriptor.from_tensor(inputs.data, [tile.rows, tile.depth]) if tile.uses_tma else None
    weight_tiles = _weight_tiles(matrix, tile, epilogue) if tile.uses_tma else None
    if tile.is_persistent:
        kernels.persistent_gated_linear[(min(num_tiles, chip.multiprocessors),)](
            out_tiles=TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 2]),
            x_tiles=x_tiles,
            weight_tiles=weight_tiles,
            num_rows=rows,
            width=out.shape[1],
            inputs=x.shape[1],
            tile=launch.constants(tile),
            epilogue=launch.constants(epilogue),
            PROGRAMS=chip.multiprocessors,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
    kernels.linear[(num_tiles,)](
        out=out,
        width=out.shape[1],
        x_tiles=x_tiles,
        num_rows=rows,
        weight_tiles=weight_tiles,
        x=inputs,
        **tile_arguments(matrix, tile, epilogue),
    )
    return out


def grouped_linear(
    x: Tensor, stack: Matrix, tile: Tile | None, epilogue: Epilogue, buckets: Buckets, slots_per_row: int
) -> Tensor:
    if tile is None:
        product = grouped_linear(x, stack, tiles.reference(stack, x.itemsize), NO_EPILOGUE, buckets, slots_per_row)
        return activation.apply(product, epilogue)
    num_buckets, tokens = buckets.slots.shape
    out = x.new_empty(len(x) * slots_per_row, epilogue.width(stack.outputs))
    row_tiles = max_row_tiles(tokens=tokens, top_k=len(out) // tokens, num_buckets=num_buckets, tile_rows=tile.rows)
    kernels.grouped_linear[(row_tiles * cdiv(stack.outputs, tile.columns),)](
        out=out,
        width=out.shape[1],
        counts=buckets.counts,
        buckets=buckets.slots,
        num_tokens=tokens,
        SLOTS_PER_ROW=slots_per_row,
        EXPERTS=num_buckets,
        x=_inputs(x, stack),
        **tile_arguments(stack, tile, epilogue, is_stack=True),
    )
    return out


def linear_by_head(x: Tensor, stack: Matrix, tile: Tile | None) -> Tensor:
    tile = tile or tiles.reference(stack, x.itemsize)
    heads = len(stack.data)
    out = x.new_empty(len(x), heads * stack.outputs)
    kernels.linear_by_head[cdiv(len(x), tile.rows), cdiv(stack.outputs, tile.columns), heads](
        out=out, x=Inputs(x), num_tokens=len(x), **tile_arguments(stack, tile, NO_EPILOGUE, is_stack=True)
    )
    return out


def max_row_tiles(tokens: int, top_k: int, num_buckets: int, tile_rows: int) -> int:
    """The most tiles that any routing fills. Each bucket in use may end in a tile that has a single row."""
    slots = tokens * min(top_k, num_buckets)
    empty_rows = min(slots, num_buckets) * (tile_rows - 1)
    return min((slots + empty_rows) // tile_rows, num_buckets * cdiv(tokens, tile_rows))


def _inputs(x: Tensor, matrix: Matrix) -> Inputs:
    return fp8.rounded(x) if isinstance(matrix, Fp8Matrix) else Inputs(x)


def _weight_tiles(matrix: Matrix, tile: Tile, epilogue: Epilogue) -> TensorDescriptor:
    channels = fp8.stored_values(matrix) if isinstance(matrix, Fp8Matrix) else matrix.data
    if epilogue.is_gated:
        return TensorDescriptor.from_tensor(channels.unflatten(0, (2, -1)), [2, tile.columns // 2, tile.depth])
    return TensorDescriptor.from_tensor(channels, [tile.columns, tile.depth])
