"""The rope types of config.json, and their tables.

A scaling slows each frequency by some share of its factor: all, none, or a blend between. A field that is not declared
here is refused, since any could change the angles.
"""

import math
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from octavo_worker.layers.portable_math import cosine_of_turns, exp, log

_POSITIONS_AT_ONCE = 256  # so that a table's float64 terms stay in the CPU's cache


class _Rope(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_theta: float = Field(10000.0, gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1.0)

    def turning_size(self, head_size: int) -> int:
        """The dimensions that the table is for, which are a head's first."""
        return int(head_size * self.partial_rotary_factor)

    def context_length(self, declared: int) -> int:
        """From max_position_embeddings, by vLLM's rules."""
        return declared

    @property
    def short_context(self) -> int | None:
        """If a server with a longer context has other frequencies, at all positions."""
        return None

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        """For a server whose context is `length`."""
        return frequencies


class PlainRope(_Rope):
    rope_type: Literal["default"] = "default"


class LinearRope(_Rope):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def context_length(self, declared: int) -> int:
        return int(declared * self.factor)

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        return frequencies / self.factor


class Llama3Rope(_Rope):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        share = ((self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return frequencies / self.factor * share + frequencies * (1 - share)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class YarnRope(_Rope):
    rope_type: Literal["yarn"]
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool = False  # only a note

    def context_length(self, declared: int) -> int:
        return max(declared, int(self.original_max_position_embeddings * self.factor))

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        pairs = len(frequencies)
        # The pairs that make so many turns in the original context.
        first, last = (
            pairs * log(self.original_max_position_embeddings / (2 * math.pi * turns)) / log(self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        share = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
        return frequencies / self.factor * share + frequencies * (1 - share)

    def gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)


class ProportionalRope(_Rope):
    """A whole head's frequencies, of which only the highest turn."""

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1.0

    def turning_size(self, head_size: int) -> int:
        return head_size

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        frequencies = frequencies / self.factor
        frequencies[int(self.partial_rotary_factor * len(frequencies)) :] = 0
        return frequencies


class LongRope(_Rope):
    """A factor for each frequency. The server's context chooses the set, as in vLLM, so cached keys stay valid."""

    rope_type: Literal["longrope"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    original_max_position_embeddings: int = Field(gt=1)
    max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None

    def turning_size(self, head_size: int) -> int:
        size = super().turning_size(head_size)
        if not len(self.short_factor) == len(self.long_factor) == size // 2:
            raise ValueError(f"short_factor and long_factor must each have {size // 2} entries, one for each frequency")
        return size

    @property
    def short_context(self) -> int:
        return self.original_max_position_embeddings

    def scaled(self, frequencies: Tensor, length: int) -> Tensor:
        return frequencies / torch.tensor(self.long_factor if length > self.short_context else self.short_factor)

    @property
    def amplitude(self) -> float:
        factor = self.factor or self.max_position_embeddings / self.short_context
        return self.attention_factor or math.sqrt(1 + log(max(factor, 1)) / log(self.short_context))


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope | ProportionalRope | LongRope


def rotary_table(rope: Rope, head_size: int, length: int, spare_rows: int = 0) -> Tensor:
    """[position, cosines then sines]. The frequencies and angles are in float32, as the models were trained."""
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    frequencies = rope.scaled(1.0 / exp(exponents.double() * log(rope.rope_theta)), length).numpy()
    table = torch.empty(length + spare_rows, 2 * len(frequencies), dtype=torch.float32)
    for start in range(0, len(table), _POSITIONS_AT_ONCE):
        rows = table[start : start + _POSITIONS_AT_ONCE].numpy()
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies)
        turns = angles.astype(np.float64) / math.tau
        rows[:] = np.hstack([cosine_of_turns(turns), cosine_of_turns(turns - 0.25)])
    return table.mul_(rope.amplitude) if isinstance(rope, YarnRope | LongRope) else table


class QueryGrowth(BaseModel):
    """Queries are multiplied by 1 + beta * ln(1 + the whole original contexts before their position)."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    llama_4_scaling_beta: float
    original_max_position_embeddings: PositiveInt

    def factors(self, length: int) -> Tensor:
        contexts = torch.arange(length) // self.original_max_position_embeddings
        logarithms = torch.tensor([log(1 + count) for count in range(int(contexts[-1]) + 1)], dtype=torch.float32)
        return 1 + self.llama_4_scaling_beta * logarithms[contexts]
