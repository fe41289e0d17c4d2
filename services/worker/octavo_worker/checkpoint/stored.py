"""Where a family's layers lie in a checkpoint, and which of their rows and columns a rank takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo_runtime.errors import StartupError
from octavo_worker.parallel.shard import Shard


class Stacked(NamedTuple):
    """One expert's place in tensors that hold all of a layer's experts."""

    expert: int
    num_experts: int


@dataclass(frozen=True)
class Stored:
    """A linear layer, by the name that its tensors' names start with."""

    name: str
    bias: bool = False
    transposed: bool = False  # [inputs, outputs]
    stacked: Stacked | None = None
    weight_suffix: str = ".weight"  # a bare parameter has none
    parity: int | None = None  # it is the even rows, or the odd ones, of a layer that is twice as tall

    @property
    def bias_name(self) -> str:
        return f"{self.name}.bias" if self.weight_suffix else f"{self.name}_bias"


@dataclass(frozen=True)
class StoredAttention:
    qkv: list[Stored]  # three layers, or one that holds queries, keys and values side by side
    out: Stored


@dataclass(frozen=True)
class StoredMlp:
    up: list[Stored]  # a gate and then the up projection, apart or side by side in one layer; or that with no gate
    down: Stored


@dataclass(frozen=True)
class ExpertNames:
    """One way to name experts' layers. Names without `{expert}` are those of tensors that hold all experts."""

    up: tuple[str, ...]
    down: str
    weight_suffix: str = ".weight"
    transposed: bool = False
    interleaved: bool = False  # the gate and the up projection are one layer, and take its rows in turn
    bias: bool = False
    gated: bool = True  # or else `up` holds no gate

    def of(self, block: str, expert: int, num_experts: int) -> StoredMlp:
        stacked = None if "{expert}" in self.down else Stacked(expert=expert, num_experts=num_experts)

        def stored(name: str) -> Stored:
            return Stored(
                name=f"{block}.{name.format(expert=expert)}",
                bias=self.bias,
                transposed=self.transposed,
                stacked=stacked,
                weight_suffix=self.weight_suffix,
            )

        up = [stored(name) for name in self.up]
        if self.interleaved:
            up = [replace(up[0], parity=parity) for parity in range(2)]
        return StoredMlp(up=up, down=stored(self.down))


# Tools write any family's experts in these two ways. transformers 5 holds them fused, and may save them so.
ONE_BY_ONE = ExpertNames(
    up=("experts.{expert}.gate_proj", "experts.{expert}.up_proj"), down="experts.{expert}.down_proj"
)
FUSED = ExpertNames(up=("experts.gate_up_proj",), down="experts.down_proj", weight_suffix="")
FUSED_TRANSPOSED = replace(FUSED, transposed=True)
NUMBERED = ExpertNames(up=("experts.{expert}.w1", "experts.{expert}.w3"), down="experts.{expert}.w2")
UNGATED = (
    replace(ONE_BY_ONE, up=("experts.{expert}.up_proj",), gated=False),
    replace(FUSED, up=("experts.up_proj",), gated=False),
)


@dataclass(frozen=True)
class StoredExperts:
    """The names that a layer's router and experts may have, the usual ones first. The checkpoint decides."""

    blocks: tuple[str, ...]  # what the other names follow
    routers: tuple[str, ...] = ("gate",)
    router_bias: bool = False
    experts: tuple[ExpertNames, ...] = (ONE_BY_ONE, FUSED)

    @property
    def gated(self) -> bool:
        return self.experts[0].gated


def qkvo(name: str, qkv_bias: bool = False, out_bias: bool = False) -> StoredAttention:
    """With Llama's names, which most families keep."""
    return StoredAttention(
        qkv=[Stored(f"{name}.{part}_proj", bias=qkv_bias) for part in "qkv"],
        out=Stored(f"{name}.o_proj", bias=out_bias),
    )


def gated_mlp(name: str, bias: bool = False) -> StoredMlp:
    """With Llama's names, which most families keep."""
    return StoredMlp(
        up=[Stored(f"{name}.gate_proj", bias=bias), Stored(f"{name}.up_proj", bias=bias)],
        down=Stored(f"{name}.down_proj", bias=bias),
    )


def ungated_mlp(name: str, bias: bool = False) -> StoredMlp:
    return StoredMlp(up=[Stored(f"{name}.up_proj", bias=bias)], down=Stored(f"{name}.down_proj", bias=bias))


class Part(NamedTuple):
    """Some rows and columns of a stored layer."""

    stored: Stored
    outputs: int  # of the whole layer
    inputs: int
    rows: slice
    columns: slice

    @property
    def stored_outputs(self) -> int:
        """With the rows of the other parity too."""
        return self.outputs if self.stored.parity is None else 2 * self.outputs


def parts_by_output(
    stored: Sequence[Stored], inputs: int, counts: Sequence[int], unit: int, shard: Shard
) -> list[Part]:
    """A shard's rows of several projections, each with `count` things of `unit` outputs, such as heads.

    `stored` has a layer for each projection, or one that holds them all end to end.
    """
    is_fused = len(stored) == 1
    parts = []
    start = 0
    for index, count in enumerate(counts):
        share = shard.of(count, unit)
        part = Part(
            stored=stored[0 if is_fused else index],
            outputs=(sum(counts) if is_fused else count) * unit,
            inputs=inputs,
            rows=slice(start + share.start, start + share.stop),
            columns=slice(0, inputs),
        )
        parts.append(part)
        start += count * unit if is_fused else 0
    return parts


def part_by_input(stored: Stored, outputs: int, count: int, unit: int, shard: Shard) -> Part:
    """A shard's columns of a layer whose inputs are `count` things, each `unit` wide."""
    if count < shard.size:  # ranks would share a column, and the sum would count it twice
        raise StartupError(
            f"{stored.name} has {count} input(s), too few for {shard.size} ranks: lower --tensor-parallel-size"
        )
    return Part(stored, outputs=outputs, inputs=count * unit, rows=slice(0, outputs), columns=shard.of(count, unit))


def rows_of(stored: Stored, outputs: int, inputs: int, spans: Iterable[tuple[int, int]]) -> list[Part]:
    """Each span is a first row and a count."""
    return [
        Part(stored, outputs, inputs, rows=slice(row, row + count), columns=slice(0, inputs)) for row, count in spans
    ]
