"""Qwen4's per-layer embedding (PLE): a table of hashed n-grams, whose rows are gated into each residual stream."""

import math
from itertools import count, islice
from typing import Protocol

import torch
from torch import Tensor

from octavo_worker.checkpoint.loader import Checkpoint, LayerTensors, read_indices
from octavo_worker.checkpoint.quantization.floats import read_tensor_scale
from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch, Term, Update
from octavo_worker.kernels.sparse import PoolSpec
from octavo_worker.kernels.streams import NgramTable
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.compression import Pooling
from octavo_worker.layers.decoder import Stream
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.layers.streams import norm_of_streams, take_update


class NgramFields(Protocol):
    vocab_size: int
    rms_norm_eps: float
    hc_count: int
    ngram_size: int
    heads_per_ngram: int  # for each length from 2 to `ngram_size`
    ngram_vocab_size_base: int
    make_ngram_vocab_size_divisible_by: int
    split_ngram_parts: int
    ple_embed_dim: int
    ple_conv_kernel_size: int

    @property
    def ple_embedding_dtype(self) -> str | None: ...


class NgramBlock:
    """The ranks divide the table's rows, and have the whole of the rest."""

    def __init__(self, builder: LayerBuilder, config: NgramFields, name: str, ordinal: int, end_token: int) -> None:
        """`ordinal` counts the model's earlier blocks of this kind."""
        self.kernels = builder.kernels
        self.count = config.hc_count
        width = self.count * builder.hidden_size
        self.table = _read_table(builder, config, f"{name}.ple_embedding", ordinal, end_token)
        self.sum_over_ranks = builder.sum_over_ranks
        self.key = replicated_linear(builder, Stored(f"{name}.key_proj"), width, config.ple_embed_dim)
        self.value = replicated_linear(builder, Stored(f"{name}.value_proj"), builder.hidden_size, config.ple_embed_dim)
        self.query_norm, self.key_norm, self.convolution_norm = (
            norm_of_streams(builder, f"{name}.norm_{part}", self.count, config.rms_norm_eps)
            for part in ("query", "key", "conv")
        )
        taps = builder.weights.read(f"{name}.conv1d.weight", width, 1, config.ple_conv_kernel_size)[:, 0].T
        self.convolution = Pooling(builder, PoolSpec(taps, dilation=config.ngram_size))
        self.caches = self.convolution.caches

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        kernels = self.kernels
        add_and_norm = kernels.streams.add_and_norm
        embedded = self.sum_over_ranks(kernels.streams.embed_ngrams(batch, self.table))
        queries = add_and_norm(stream.residual, *take_update(kernels, stream), self.count, self.query_norm)
        keys = add_and_norm(self.key(embedded), None, None, self.count, self.key_norm)
        gated = kernels.streams.gate_by_match(queries, keys, self.value(embedded))
        convolved = self.convolution(add_and_norm(gated, None, None, self.count, self.convolution_norm), batch)
        update = Update(terms=(Term(gated), Term(kernels.activate(convolved, "silu", gated=False))))
        kernels.add_and_norm(stream.residual, update, norms=[])
        return stream


def _read_table(builder: LayerBuilder, config: NgramFields, name: str, ordinal: int, end_token: int) -> NgramTable:
    """Each head has a prime number of rows, and no two of the model's heads have the same."""
    n = config.ngram_size
    heads = (n - 1) * config.heads_per_ngram
    primes = (size for size in count(config.ngram_vocab_size_base) if _is_prime(size))
    length = sum(islice(primes, ordinal * heads, (ordinal + 1) * heads))
    length += -length % config.make_ngram_vocab_size_divisible_by
    ours = builder.shard.of(length)
    shape = length, config.ple_embed_dim // heads
    rows, scale = _read_rows(builder, f"{name}.ngram_embedding", shape, config, ours)

    weights = builder.weights
    multipliers = read_indices(weights, f"{name}.layer_multipliers", n, count=(2**63 - 1) // config.vocab_size)
    by_head = multipliers.expand(n, n).tril()[1:].repeat_interleave(config.heads_per_ngram, dim=0)
    sizes = read_indices(weights, f"{name}.ngram_heads_vocab_sizes", heads, count=length + 1).clamp(min=1)
    firsts = read_indices(weights, f"{name}.ngram_heads_offsets", heads, count=length) - ours.start
    return NgramTable(rows, scale, torch.column_stack([by_head, sizes, firsts]).to(rows.device, torch.int64), end_token)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _read_rows(
    builder: LayerBuilder, name: str, shape: tuple[int, int], config: NgramFields, ours: slice
) -> tuple[Tensor, float]:
    """Our rows, and their scale. They stay as they are stored, since a matrix's layout would pad such short rows."""
    weights = builder.weights
    length, size = shape
    is_whole = f"{name}.shard_0.weight" not in weights
    step = length if is_whole else -(-length // config.split_ngram_parts)
    dtype, scale, stored_as = builder.matrices.dtype, 1.0, {}
    if isinstance(weights, Checkpoint) and f"{name}.weight_scale" in weights:
        dtype = torch.float8_e4m3fn
        scale = read_tensor_scale(LayerTensors(weights, Stored(name), length, size), ".weight_scale")
        stored_as = {"dtypes": [dtype]}
    elif not isinstance(weights, Checkpoint) and config.ple_embedding_dtype == "float8_e4m3fn":
        dtype = torch.float8_e4m3fn
    table = builder.matrices.plain_table(name, ours.stop - ours.start, size, dtype)
    for first in range(0, length, step):  # every rank checks all the parts
        part_name = name if is_whole else f"{name}.shard_{first // step}"
        part = weights.read(f"{part_name}.weight", min(step, length - first), size, **stored_as)
        part = part[max(ours.start - first, 0) : max(ours.stop - first, 0)]
        table.view(dtype)[max(first - ours.start, 0) :][: len(part)] = part
    return table, scale
