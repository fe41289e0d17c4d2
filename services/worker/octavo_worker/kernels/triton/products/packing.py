"""How weights lie on the device. A dense matrix lies in rows.

A quantized row is cut into blocks of 128 columns, and a block into planes: four of 4-bit codes, or two of 8-bit ones.
The block's 16-bit word `i` holds column `i` of each plane. So one shift and mask of a register gives two adjacent
weights of a plane, in the places where the tensor cores take them.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.interface import Chunk, Code, Coding, Matrix, Quantized
from octavo_worker.kernels.memory import Memory
from octavo_worker.kernels.triton.launch import cdiv
from octavo_worker.kernels.triton.products.operands import Fp8Matrix

BLOCK = 128  # columns
WORD_BITS = 16


def pack_stack(
    experts: Iterable[Iterable[Chunk]],
    shape: tuple[int, int, int],
    memory: Memory,
    dtype: torch.dtype,
    fp8_products: bool,
) -> Matrix:
    """`shape` is the experts, the outputs and the inputs."""
    stack = None
    for expert, chunks in enumerate(experts):
        first_row = 0
        for chunk in chunks:
            stack = stack or _empty_stack(chunk, shape, memory=memory, dtype=dtype, fp8_products=fp8_products)
            rows = slice(first_row, first_row + len(chunk.words if isinstance(chunk, Quantized) else chunk))
            if isinstance(chunk, Quantized):
                assert stack.scales is not None and stack.coding
                _write_codes(stack.data[expert, rows], chunk)
                _write_scales(stack.scales[expert, rows], chunk, group_size=stack.coding.group_size)
            else:
                stack.data[expert, rows] = chunk
            first_row = rows.stop
    assert stack is not None
    return replace(stack, block_scales=_block_scales(stack)) if isinstance(stack, Fp8Matrix) else stack


def first_of(stack: Matrix) -> Matrix:
    tables = {name: table[0] for name, table in vars(stack).items() if isinstance(table, Tensor)}
    return replace(stack, **tables)  # type: ignore[arg-type]


def _suits_fp8_products(coding: Coding) -> bool:
    return coding.code is Code.FLOAT8 and (coding.has_row_scales or coding.group_size % BLOCK == 0)


def _empty_stack(
    first: Chunk, shape: tuple[int, int, int], memory: Memory, dtype: torch.dtype, fp8_products: bool
) -> Matrix:
    """Codes are [expert, output, block, word], and scales [expert, output, group, term].

    In memory the output comes after the block or group, so that a tile's loads are adjacent. FP8 codes stay in rows,
    which is how cuBLASLt takes them.
    """
    count, outputs, inputs = shape
    if not isinstance(first, Quantized):
        return Matrix(data=memory.zeros(shape, dtype), outputs=outputs, inputs=inputs)
    coding = first.coding
    code = coding.code
    is_for_fp8_products = fp8_products and _suits_fp8_products(coding)
    coding = replace(
        coding,
        group_size=BLOCK if is_for_fp8_products else coding.group_size,
        order=None if coding.order is None else coding.order.to(memory.device).contiguous(),
    )
    num_blocks = cdiv(first.words.shape[1] * 32 // code.bits, BLOCK)
    num_groups = cdiv(num_blocks * BLOCK, coding.group_size)
    block_words = BLOCK * code.bits // WORD_BITS

    def by_output(length: int, width: int, dtype: torch.dtype) -> Tensor:
        return memory.zeros((count, length, outputs, width), dtype).transpose(1, 2)

    if code is Code.FLOAT8:
        data = memory.zeros((count, outputs, num_blocks, block_words), torch.int16)
        scales = by_output(num_groups, 1, torch.float32)
    elif code is Code.FLOAT4:
        data = by_output(num_blocks, block_words, torch.int16)
        scales = by_output(small_scales.num_words(num_groups), 1, torch.int32)
    else:
        data = by_output(num_blocks, block_words, torch.int16)
        scales = by_output(num_groups, 2, dtype)
    stack = Matrix(data=data, outputs=outputs, inputs=inputs, scales=scales, coding=coding)
    return Fp8Matrix(**vars(stack), block_scales=None) if is_for_fp8_products else stack


def _write_codes(words: Tensor, chunk: Quantized) -> None:
    code = chunk.coding.code
    rows, num_blocks, block_words = words.shape
    shifts = torch.arange(0, 32, code.bits, dtype=torch.int32, device=words.device)
    codes = (chunk.words.to(words.device)[:, :, None] >> shifts & (1 << code.bits) - 1).flatten(1)
    if code is Code.UINT8:
        codes ^= 0x80  # the code less 128, in two's complement
    padded = torch.nn.functional.pad(codes, (0, num_blocks * BLOCK - codes.shape[1]))
    planes = padded.view(rows, num_blocks, -1, block_words)
    words.copy_((planes << shifts[: planes.shape[2], None]).sum(2, dtype=torch.int32))


def _write_scales(table: Tensor, chunk: Quantized, group_size: int) -> None:
    """An integer's weight is (its code - the middle code) * scale + offset. Both terms have the activations' type."""
    code = chunk.coding.code
    given = chunk.scales.to(table.device)
    if code is Code.FLOAT4:
        table[:, : given.shape[1], 0] = given
        return
    scales, zeros = given.unflatten(1, (-1, 2)).unbind(2)
    if code is Code.FLOAT8:
        groups = torch.arange(table.shape[1], device=table.device) * group_size // chunk.coding.group_size
        table[:, :, 0] = scales[:, groups.clamp(max=scales.shape[1] - 1)]
        return
    scales = scales.to(table.dtype).float()
    offsets = (2 ** (code.bits - 1) - zeros.float()) * scales
    table[:, : scales.shape[1]] = torch.stack([scales, offsets], dim=2)


def _block_scales(stack: Matrix) -> Tensor | None:
    """The gates and the up projections of a gated product must each be whole blocks."""
    assert stack.scales is not None
    if stack.outputs % (2 * BLOCK):
        return None
    blocks = stack.scales[..., 0].unflatten(1, (-1, BLOCK))
    if (blocks != blocks[:, :, :1]).any():
        return None
    return torch.nn.functional.pad(blocks[:, :, 0], (0, -blocks.shape[3] % 4)).contiguous()
