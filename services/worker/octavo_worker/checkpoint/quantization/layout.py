"""From any format's codes to the kernels' layout, in which groups are runs of columns and all of one size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.interface import MAX_GROUP_SIZE, Code, Coding, Quantized

_FLOAT4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Codes(NamedTuple):
    """Some rows of a layer. A weight is (its code - its group's zero) * its group's scale."""

    codes: Tensor  # [rows, inputs] uint8
    scales: Tensor  # [rows, groups]
    zeros: Tensor  # [rows, groups], of any type
    factor: float = 1.0  # FLOAT4's scales have three bits of mantissa, and this multiplies them all


@dataclass(frozen=True)
class CodedLayer:
    """What a format's reader gives."""

    code: Code
    scale_dtype: torch.dtype
    groups: Tensor  # [inputs] int64: each input's group, in any order
    read: Callable[[slice], Codes]

    def weights(self, rows: slice) -> Tensor:
        """In float32."""
        codes, scales, zeros, factor = self.read(rows)
        if self.code is Code.FLOAT8:
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.code is Code.FLOAT4:
            values = torch.cat([_FLOAT4_MAGNITUDES, -_FLOAT4_MAGNITUDES])[codes.long()]
        else:
            values = codes.float()
        return (values - zeros.float()[:, self.groups]) * scales.float()[:, self.groups] * factor

    def columns(self, ours: slice) -> Self:
        def read(rows: slice) -> Codes:
            whole = self.read(rows)
            return whole._replace(codes=whole.codes[:, ours])

        return replace(self, groups=self.groups[ours], read=read)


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


class Grouping(NamedTuple):
    """How a layer's inputs fall into groups, without its values."""

    code: Code
    scale_dtype: torch.dtype
    inputs: Tensor  # sorted by group
    groups: Tensor  # those that have an input here
    counts: Tensor  # of each one's inputs

    @classmethod
    def of(cls, layer: CodedLayer) -> "Grouping":
        groups, counts = layer.groups.unique(return_counts=True)
        inputs = layer.groups.argsort(stable=True).int()
        return cls(code=layer.code, scale_dtype=layer.scale_dtype, inputs=inputs, groups=groups, counts=counts)

    def runs(self, size: int) -> Tensor:
        """How many runs of this size each group fills."""
        return torch.div(self.counts + size - 1, size, rounding_mode="floor")

    def order(self, size: int, num_runs: int) -> Tensor:
        """The input in each column, or -1 for padding."""
        padding = self.runs(size) * size - self.counts
        padding_before = (padding.cumsum(0) - padding).repeat_interleave(self.counts)
        order = torch.full((num_runs * size,), -1, dtype=torch.int32)
        order[torch.arange(len(self.inputs)) + padding_before] = self.inputs
        return order

    def run_groups(self, size: int, num_runs: int) -> Tensor:
        """The group whose scale each run takes. A run that is all padding takes any."""
        own = self.groups.repeat_interleave(self.runs(size))
        return torch.cat([own, own[:1].expand(num_runs - len(own))])


@dataclass(frozen=True)
class Layout:
    """Sorts a layer's inputs by group and cuts the groups into runs of one size, padding where it must.

    That covers act-order, a group that two ranks share, and a last group that is short.
    """

    coding: Coding  # of the matrix or the stack that the layer goes into
    order: Tensor | None  # the layer's own
    run_groups: Tensor
    scale_dtype: torch.dtype

    @classmethod
    def of(cls, layer: CodedLayer) -> "Layout":
        (layout,) = stack_layouts([Grouping.of(layer)])
        return replace(layout, coding=replace(layout.coding, order=layout.order))

    def arrange(self, rows: Codes) -> Quantized:
        codes = rows.codes
        if self.order is not None:  # padding takes any code, since it multiplies a zero
            codes = codes.index_select(1, self.order.clamp(min=0).to(codes.device))
        if self.coding.code is Code.FLOAT4:
            scales, is_zero = small_scales.pack(rows.scales[:, self.run_groups], factor=rows.factor)
            codes = codes.masked_fill(is_zero.repeat_interleave(self.coding.group_size, dim=1), 0)
        else:
            terms = [part.to(self.scale_dtype)[:, self.run_groups] for part in (rows.scales, rows.zeros)]
            scales = torch.stack(terms, dim=2).flatten(1)
        return Quantized(words=_pack(codes, self.coding.code.bits), scales=scales, coding=self.coding)


def stack_layouts(layers: Sequence[Grouping]) -> list[Layout]:
    """For layers of one kind. They get runs of one size and number, though each may order its inputs differently."""
    code = layers[0].code
    scale_dtype = layers[0].scale_dtype

    def num_runs(size: int) -> int:
        return max(int(layer.runs(size).sum()) for layer in layers)

    def bits_per_output(size: int) -> int:
        return num_runs(size) * (size * code.bits + 2 * 8 * scale_dtype.itemsize)

    largest_group = max(int(layer.counts.max()) for layer in layers)
    whole_groups = min(-(-largest_group // 8) * 8, MAX_GROUP_SIZE)
    # The kernels want whole words of small scales for each 128 columns.
    sizes = (32, 16, 8) if code is Code.FLOAT4 else (whole_groups, 128, 64, 32, 16, 8)
    size = min(sizes, key=bits_per_output)
    runs = num_runs(size)
    orders = torch.stack([layer.order(size, runs) for layer in layers])
    in_order = bool((orders == torch.arange(runs * size)).all())
    coding = Coding(
        code=code,
        group_size=size,
        order=None if in_order else orders,
        has_row_scales=all(len(layer.groups) == 1 for layer in layers),
    )
    return [
        Layout(
            coding=coding,
            order=None if in_order else order,
            run_groups=layer.run_groups(size, runs),
            scale_dtype=scale_dtype,
        )
        for layer, order in zip(layers, orders, strict=True)
    ]
