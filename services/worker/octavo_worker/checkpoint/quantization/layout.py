"""From any format's codes to the kernels' layout, in which groups are runs of columns and all of one size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo_worker.kernels.interface import MAX_GROUP_SIZE, Code, Coding, Quantized


class Codes(NamedTuple):
    """Some rows of a layer. A weight is (its code - its group's zero) * its group's scale."""

    codes: Tensor  # [rows, inputs] uint8
    scales: Tensor  # [rows, groups]
    zeros: Tensor  # [rows, groups], of any type


@dataclass(frozen=True)
class CodedLayer:
    """What a format's reader gives."""

    code: Code
    scale_dtype: torch.dtype
    groups: Tensor  # [inputs] int64: each input's group, in any order
    read: Callable[[slice], Codes]

    def columns(self, ours: slice) -> Self:
        def read(rows: slice) -> Codes:
            whole = self.read(rows)
            return whole._replace(codes=whole.codes[:, ours])

        return replace(self, groups=self.groups[ours], read=read)

    def is_like(self, other: "CodedLayer") -> bool:
        """Whether the two can be rows of one matrix."""
        return (self.code, self.scale_dtype) == (other.code, other.scale_dtype) and self.groups.equal(other.groups)


def unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] int32 to [rows, codes] uint8, lowest bits first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    if bits == 8:
        return octets
    wide = octets.to(torch.int16)  # a byte for each half
    return torch.bitwise_and(wide | wide << 4, 0x0F0F).view(torch.uint8)


def _pack(codes: Tensor, bits: int) -> Tensor:
    octets = codes.clone(memory_format=torch.contiguous_format)  # a view need not start at a whole word
    if bits == 4:
        pairs = octets.view(torch.int16)
        octets = (pairs | pairs >> 4).to(torch.uint8)
    return octets.view(torch.int32)


class Layout:
    """Sorts a layer's inputs by group and cuts the groups into runs of one size, padding where it must.

    That covers act-order, a group that two ranks share, and a last group that is short.
    """

    def __init__(self, layer: CodedLayer) -> None:
        present, counts = layer.groups.unique(return_counts=True)
        column_bits, run_bits = layer.code.bits, 16 * layer.scale_dtype.itemsize

        def runs(size: int) -> Tensor:
            return torch.div(counts + size - 1, size, rounding_mode="floor")

        sizes = (min(-(-int(counts.max()) // 8) * 8, MAX_GROUP_SIZE), 128, 64, 32, 16, 8)
        size = min(sizes, key=lambda size: int(runs(size).sum()) * (size * column_bits + run_bits))
        self._run_groups = present.repeat_interleave(runs(size))
        padding = runs(size) * size - counts
        inputs = torch.arange(len(layer.groups))
        places = inputs + (padding.cumsum(0) - padding).repeat_interleave(counts)
        order = torch.full((len(self._run_groups) * size,), -1, dtype=torch.int32)
        order[places] = layer.groups.argsort(stable=True).int()
        self._scale_dtype = layer.scale_dtype
        self.coding = Coding(layer.code, size, None if order.equal(inputs.int()) else order)

    def arrange(self, rows: Codes) -> Quantized:
        codes, order = rows.codes, self.coding.order
        if order is not None:  # padding takes any code, since it multiplies a zero
            codes = codes.index_select(1, order.clamp(min=0).to(codes.device))
        terms = [part.to(self._scale_dtype)[:, self._run_groups] for part in (rows.scales, rows.zeros)]
        return Quantized(_pack(codes, self.coding.code.bits), torch.stack(terms, dim=2).flatten(1), self.coding)
