"""The kernels of sparse attention and compressed caches, against PyTorch in float64."""

from dataclasses import replace

import pytest
import torch

from octavo_worker.kernels.interface import PAGE, AttentionSpec, Heads, NormWeights
from octavo_worker.kernels.sparse import Entries, PoolSpec, Rotation, entry_page_size
from tests.support import reference
from tests.support.kernels import activations, assert_close, integers, is_interpreted, is_triton, make_batch

PAGES_PER_BLOCK = 4


class Request:
    """One request in row 1, whose blocks are out of order."""

    def __init__(self, kernels, length):
        self.kernels = kernels
        self.length = length
        blocks = torch.randperm(-(-length // (PAGE * PAGES_PER_BLOCK)))
        self.pages = (blocks[:, None] * PAGES_PER_BLOCK + torch.arange(PAGES_PER_BLOCK)).flatten().tolist()

    def batch(self, positions):
        return make_batch(
            self.kernels, [1] * len(positions), list(positions), pages=[[0] * len(self.pages), self.pages]
        )

    def cache(self, entries, ratio=1, window=0, dtype=None):
        """It holds these, each written by the last of its tokens. All else is NaN."""
        size = entry_page_size(entries.shape[1], ratio)
        pool = self.kernels.new_pages(len(self.pages), size + 32, dtype or self.kernels.dtype)
        pool.view(torch.uint8).fill_(0xFF)
        cache = Entries(pool[:, 32:], group=0, width=entries.shape[1], ratio=ratio, window=window)
        self.kernels.sparse.store(entries, self.batch(range(ratio - 1, len(entries) * ratio, ratio)), cache)
        return cache


def indices_of(selection, position, top_k):
    row = selection.indices.contiguous().view(torch.int32)[position]
    return row[: top_k + 1].tolist()


def best(queries, weights, keys, top_k):
    products = queries.cpu().double().view(-1, keys.shape[1]) @ keys.cpu().double().T
    scores = products.relu().sum(0) if weights is None else weights.cpu().double() @ products.relu()
    return scores.argsort(descending=True, stable=True)[:top_k].sort().values.tolist()


def small_integers(kernels, *shape):
    """Their scores are exact in any order, and many are equal."""
    return torch.randint(-2, 3, shape).to(kernels.device, kernels.dtype)


@pytest.mark.parametrize("spec", [Rotation(40), Rotation(40, first=30, interleaved=True, inverse=True)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_rotation_of_some_columns(kernels, spec, has_norm):
    table = kernels.place(torch.randn(30, 10))
    scale = torch.randn(40)
    batch = replace(make_batch(kernels, [0] * 3, [1, 7, 9]), rotary_shifts=integers(kernels, [0, 0, 11]))
    x = activations(kernels, 3, 7 + 3 * 40)
    expected = x.cpu().double().clone()
    norm = NormWeights(kernels.place(scale), None, 1e-3) if has_norm else None
    kernels.sparse.rotate(x[:, 7:], kernels.sparse.angles(batch, table, back=3), spec._replace(norm=norm))

    heads = expected[:, 7:].unflatten(1, (3, 40))
    if has_norm:
        heads.copy_(reference.norm(heads.flatten(0, 1), scale, None, 1e-3).view(3, 3, 40))
    turning = heads[..., spec.first : spec.first + 10]
    low, high = (turning[..., 0::2], turning[..., 1::2]) if spec.interleaved else turning.chunk(2, dim=-1)
    cos, sin = table.cpu().double()[[0, 4, 17], None].chunk(2, dim=-1)
    sin = -sin if spec.inverse else sin
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    assert_close(kernels, x, expected)


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        (8, {"ratio": 4, "is_gated": True, "series": 2}),
        (32, {"ratio": 32, "is_gated": True}),
        (4, {"ratio": 4}),
        (3, {"dilation": 3}),
    ],
)
def test_pooling(kernels, taps, options):
    size = 21
    spec = PoolSpec(kernels.place(torch.randn(taps, size)), **options)
    request = Request(kernels, 64)
    rows = activations(kernels, 64, size * spec.series * (1 + spec.is_gated))
    positions = [0, 2, 3, 7, 31, 40, 63]
    found = kernels.sparse.pool(request.batch(positions), request.cache(rows), spec)

    parts = rows.cpu().double().view(64, -1, spec.series, size)
    expected = torch.zeros(len(positions), size, dtype=torch.float64)
    for out, position in zip(expected, positions, strict=True):
        if (position + 1) % spec.ratio == 0:
            sources = position - torch.arange(taps).flip(0) * spec.dilation
            taken = torch.arange(taps)[sources >= 0]
            entries = parts[sources[taken], :, taken * spec.series // taps]
            weights = spec.weights.cpu().double()[taken]
            out += (entries[:, 0] * ((weights + entries[:, 1]).softmax(0) if spec.is_gated else weights)).sum(0)
    assert_close(kernels, found, expected)


@pytest.mark.parametrize(("heads", "ratio", "top_k", "has_weights"), [(2, 1, 300, True), (19, 4, 9, False)])
def test_the_indexer_takes_the_best_and_of_equals_the_earliest(kernels, heads, ratio, top_k, has_weights):
    request = Request(kernels, 1100)
    keys = small_integers(kernels, 1100 // ratio, 20)
    cache = request.cache(keys, ratio)
    positions = [0, 5, top_k * ratio - 1, (top_k + 1) * ratio - 1, 1099, 330, 331, 332, 333]
    queries = small_integers(kernels, len(positions), heads * 20)
    weights = small_integers(kernels, len(positions), heads) if has_weights else None
    queries[-1] = 0  # all its scores tie

    # Few tokens are each split among programs, and many share one.
    for tokens in (range(len(positions)), [4]):
        some = list(tokens)
        batch = request.batch([positions[token] for token in some])
        selection = kernels.sparse.select(queries[some], weights[some] if has_weights else None, batch, cache, top_k)
        for row, token in enumerate(some):
            finished = (positions[token] + 1) // ratio
            expected = best(queries[token], weights[token] if has_weights else None, keys[:finished], top_k)
            assert indices_of(selection, row, len(expected)) == [*expected, finished]


ATTENTIONS = {
    "selected latents": {"heads": Heads(20, 1, 48, latent=38), "index_ratio": 1},
    "selected groups and the tail": {"heads": Heads(6, 2, 24), "index_ratio": 4},
    "a window and selected entries": {"heads": Heads(6, 1, 40, latent=40), "ratio": 2, "index_ratio": 2, "window": 5},
    "a window and all entries": {"heads": Heads(6, 1, 40, latent=40), "ratio": 64, "window": 40},
    "a window alone": {"heads": Heads(6, 1, 40, latent=40), "ratio": 0, "window": 5},
    "in fp8": {"heads": Heads(4, 1, 32, latent=32), "index_ratio": 1, "dtype": torch.float8_e4m3fn},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_right_and_the_same_split_or_not(kernels, name):
    case = {"ratio": 1, "index_ratio": 0, "window": 0, "dtype": None} | ATTENTIONS[name]
    heads, ratio, index_ratio, window, dtype = (
        case[key] for key in ("heads", "ratio", "index_ratio", "window", "dtype")
    )
    length = 576 if ratio > 1 else 320
    request = Request(kernels, length)
    width = heads.size if heads.latent else 2 * heads.key_value * heads.size
    positions = [0, 6, 130, length - 2, length - 1]
    queries = activations(kernels, len(positions), heads.query * heads.size)
    sinks = kernels.place(torch.randn(heads.query)) if window else None
    spec = AttentionSpec(heads, scale=0.2, sinks=sinks)
    far = activations(kernels, length // ratio, width).to(dtype or kernels.dtype).to(kernels.dtype) if ratio else None
    near = activations(kernels, length, width) if window else None
    cache = request.cache(far, ratio, dtype=dtype) if ratio else None
    recent = request.cache(near, window=window) if window else None
    if index_ratio:
        top_k = 272 * ratio // index_ratio  # more entries than a span has
        index_queries = small_integers(kernels, len(positions), 2 * 16)
        index_keys = small_integers(kernels, length // index_ratio, 16)
        index_cache = request.cache(index_keys, index_ratio)

    def attend(tokens):
        batch = request.batch([positions[token] for token in tokens])
        selected = (
            kernels.sparse.select(index_queries[tokens], None, batch, index_cache, top_k) if index_ratio else None
        )
        return kernels.sparse.attend(queries[tokens], batch, spec, cache, selected, recent)

    found = attend(list(range(len(positions))))
    for token, end in enumerate(position + 1 for position in positions):
        seen = [near[max(end - window, 0) : end]] if window else []
        if index_ratio:
            each = index_ratio // ratio
            chosen = best(index_queries[token], None, index_keys[: end // index_ratio], top_k)
            seen.append(far[[index * each + offset for index in chosen for offset in range(each)]])
            seen.append(far[end // index_ratio * each : end // ratio])
        elif ratio:
            seen.append(far[: end // ratio])
        entries = torch.cat(seen).cpu().double().unflatten(1, (-1, heads.size))
        keys, values = (entries, entries[..., -heads.latent :]) if heads.latent else entries.chunk(2, dim=1)
        keys, values = (x.repeat_interleave(heads.query // heads.cached_keys, dim=1) for x in (keys, values))
        scores = torch.einsum("hd,khd->hk", queries[token].cpu().double().view(heads.query, -1), keys) * spec.scale
        if window:
            scores = torch.cat([scores, sinks.cpu().double()[:, None]], dim=1)
        expected = torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)
        assert_close(kernels, found[token], expected.flatten())

    # On a GPU, it takes hundreds of tokens for a step not to be split.
    copies = 300 if is_triton(kernels) and not is_interpreted(kernels) else 1
    assert torch.equal(attend([4] * copies)[0], found[4])
    assert torch.equal(attend([4])[0], found[4])


def test_padding_writes_nothing(gpu_kernels):
    request = Request(gpu_kernels, 64)
    cache = request.cache(activations(gpu_kernels, 16, 32), ratio=4)
    before = cache.pages.clone()
    padding = request.batch([-1, -1])
    x = activations(gpu_kernels, 2, 32)
    gpu_kernels.sparse.store(x, padding, cache)
    selected = gpu_kernels.sparse.select(x, None, padding, cache, top_k=2)
    gpu_kernels.sparse.attend(x, padding, AttentionSpec(Heads(1, 1, 32, latent=32), 1.0), cache, selected)
    assert torch.equal(cache.pages, before)
    assert selected.indices[:, 0].tolist() == [0, 0]
