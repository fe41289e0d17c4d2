"""Sparse attention and compressed caches."""

from dataclasses import replace

import torch

from octavo_worker.kernels.interface import AttentionSpec, Heads, NormWeights
from octavo_worker.kernels.sparse import Entries, PoolSpec, Rotation, entry_page_size
from tests.support.gpu_launches.worker import TYPE, rows
from tests.support.kernels import make_batch

_TABLE = torch.empty(1, 64)
_NORM = NormWeights(_TABLE, None, 1e-6)


def _serve(worker, case, layer):
    """`layer` takes the number of tokens and their batch."""
    whole = make_batch(worker.kernels, [0] * 8192, range(8192), pages=[[0] * 8192])

    def run(tokens):
        return (layer(tokens, replace(whole, rows=whole.rows[:tokens], positions=whole.positions[:tokens])),)

    worker.serve_layer(case, run)


def _cache(worker, width, ratio=1, window=0, dtype=TYPE):
    pages = worker.kernels.new_pages(2, 32768, dtype)[:, : entry_page_size(width, ratio)]
    return Entries(pages, 0, width, ratio, window)


def _selected(worker, case, heads, index_heads, index_size=128, ratio=1, dtype=TYPE):
    kernels = worker.kernels.sparse
    cache = _cache(worker, heads.size if heads.latent else 2 * heads.key_value * heads.size, dtype=dtype)
    keys = _cache(worker, index_size, ratio, dtype=dtype)

    def layer(tokens, batch):
        queries = rows(tokens, heads.query * heads.size)
        kernels.rotate(
            queries, kernels.angles(batch, _TABLE), Rotation(heads.size, norm=None if heads.latent else _NORM)
        )
        kernels.store(rows(tokens, cache.width), batch, cache)
        weights = rows(tokens, index_heads) if heads.latent else None
        selected = kernels.select(rows(tokens, index_heads * index_size), weights, batch, keys, 2048 // ratio)
        return kernels.attend(queries, batch, AttentionSpec(heads, scale=0.1), cache, selected)

    _serve(worker, case, layer)


def _compressed(worker, case, ratio, heads):
    kernels = worker.kernels.sparse
    series = 2 if ratio == 4 else 1
    pooling = PoolSpec(torch.empty(series * ratio, 512), ratio, is_gated=True, series=series)
    waiting = _cache(worker, 1024 * series, window=series * ratio)
    cache = _cache(worker, 512, ratio)
    spec = AttentionSpec(Heads(heads, 1, 512, latent=512), scale=0.1, sinks=_TABLE)

    def layer(tokens, batch):
        pooled = kernels.pool(batch, waiting, pooling)
        kernels.rotate(pooled, kernels.angles(batch, _TABLE, ratio - 1), Rotation(512, 448, True, norm=_NORM))
        kernels.store(pooled, batch, cache)
        selected = None
        if ratio == 4:
            selected = kernels.select(rows(tokens, 64 * 128), rows(tokens, 64), batch, _cache(worker, 128, 4), 512)
        return kernels.attend(rows(tokens, heads * 512), batch, spec, cache, selected, _cache(worker, 512, window=128))

    _serve(worker, case, layer)


def serve_sparse(worker):
    _selected(worker, "DeepSeek-V3.2", Heads(128, 1, 576, latent=512), index_heads=64)
    _selected(worker, "GLM-5 on 8 ranks, in FP8", Heads(8, 1, 576, latent=512), 32, dtype=torch.float8_e4m3fn)
    _selected(worker, "Qwen4", Heads(24, 2, 256), index_heads=4, ratio=4)
    _compressed(worker, "DeepSeek-V4's CSA on 2 ranks", ratio=4, heads=32)
    _compressed(worker, "DeepSeek-V4's HCA on 4 ranks", ratio=128, heads=16)


SETS = {"sparse": serve_sparse}
