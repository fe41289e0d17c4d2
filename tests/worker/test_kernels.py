"""Each kernel against its reference, and each row's bits against the same row among others."""

import pytest
import torch

from octavo_worker.config import Rope
from octavo_worker.kernels.interface import PAGE, Batch, Heads, NormWeights
from octavo_worker.layers.attention import rotary_table
from tests.support import reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (50, 33), (112, 64), (257, 512)])
def test_linear(kernels, dtype, outputs, inputs):
    weight, bias, x = (
        (torch.randn(outputs, inputs) / inputs**0.5).to(dtype),
        torch.randn(outputs),
        torch.randn(211, inputs),
    )
    packed = kernels.pack(weight, bias)
    assert packed.data.dtype == dtype
    together = kernels.linear(x, packed)
    assert_close(together, x.double() @ weight.double().T + bias)
    assert_close(kernels.linear(x, kernels.pack(weight, None)), x.double() @ weight.double().T)
    for rows in range(1, 15):
        assert torch.equal(kernels.linear(x[rows : 2 * rows], packed), together[rows : 2 * rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(kernels, dtype):
    tokens, places = torch.randn(37, 21).to(dtype), torch.randn(5, 21).to(dtype)
    batch = Batch(integers([1, 1, 0]), integers([1, 2, 0]), integers([[36, 0, 0], [0, 9, 16]]), integers([[0]]))
    table = kernels.pack(tokens, None)
    assert torch.equal(kernels.embed(batch, table, None), tokens[[9, 16, 36]].float())
    summed = kernels.embed(batch, table, kernels.pack(places, None))
    assert_close(summed, tokens[[9, 16, 36]].float() + places[[1, 2, 0]].float())


@pytest.mark.parametrize("width", [7, 64, 100])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(kernels, width, centred):
    residual, update = torch.randn(19, width) + 3, torch.randn(19, width)
    scale, shift, summed = torch.randn(width), torch.randn(width) if centred else None, residual + update
    weights = NormWeights(kernels.place(scale), kernels.place(shift) if centred else None, 1e-2)
    normed = kernels.norm(residual, update, weights)
    assert torch.equal(residual, summed)
    assert_close(normed, reference.norm(summed, scale, shift, 1e-2))
    assert torch.equal(kernels.norm(summed[4:5], None, weights), normed[4:5])


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", False)])
def test_activation(kernels, activation, gated):
    x = torch.randn(9, 42) * torch.logspace(-3, 4, 9)[:, None]
    assert_close(kernels.activate(x, activation, gated), reference.activate(x, activation, gated))
    same_everywhere = kernels.activate(torch.full((1, 42), 0.7), activation, gated)
    assert len(same_everywhere.unique()) == 1


def paged_attention(kernels, sequences, heads, rotary, dtype, chunks):
    """Feed all sequences together, `chunks[i]` tokens of each at a time, through scattered pages of stale keys."""
    per_row = -(-max(map(len, sequences)) // PAGE)
    pages = torch.randperm(len(sequences) * per_row, dtype=torch.int32).view(-1, per_row)
    cache = kernels.new_cache(pages.numel(), heads, dtype)
    for tensor in cache:
        tensor.fill_(torch.nan)
    results, done = [[] for _ in sequences], [0] * len(sequences)
    while spans := [
        (row, range(done[row], min(done[row] + chunks[row], len(sequence))))
        for row, sequence in enumerate(sequences)
        if done[row] < len(sequence)
    ]:
        rows, positions = zip(*((row, position) for row, span in spans for position in span), strict=True)
        batch = Batch(integers(rows), integers(positions), integers([[0]]), pages)
        qkv = torch.cat([sequences[row][span.start : span.stop] for row, span in spans])
        kernels.rotate_and_cache(qkv, batch, heads, rotary, cache)
        outputs = kernels.attend(qkv, batch, heads, cache).split([len(span) for _, span in spans])
        for (row, span), output in zip(spans, outputs, strict=True):
            results[row].append(output)
            done[row] = span.stop
    return [torch.cat(result) for result in results]


@pytest.mark.parametrize(
    ("heads", "rotated", "dtype"),
    [
        (Heads(9, 3, 64), True, torch.bfloat16),
        (Heads(2, 2, 80), False, torch.float16),
        (Heads(7, 1, 24), True, torch.float32),
        (Heads(4, 2, 128, window=70), True, torch.float32),
    ],
)
def test_attention(kernels, heads, rotated, dtype):
    rotary = kernels.place(rotary_table(Rope(), heads.size, 300)) if rotated else None
    sequences = [torch.randn(length, (heads.query + 2 * heads.key_value) * heads.size) for length in (1, 17, 128, 290)]
    whole = paged_attention(kernels, sequences, heads, rotary, dtype, chunks=[300] * 4)
    for sequence, result in zip(sequences, whole, strict=True):
        # A rotated key that falls between two 16-bit values may round the other way.
        assert_close(result, reference.attention(sequence, heads, rotary, dtype), 2e-3 if dtype.itemsize == 2 else 2e-5)
    for chunks in ([1, 1, 1, 1], [1, 5, 127, 37]):
        assert all(map(torch.equal, paged_attention(kernels, sequences, heads, rotary, dtype, chunks), whole))


def test_a_recording_gives_the_same_bits_for_any_number_of_rows(kernels):
    x, weights = torch.randn(40, 48), [kernels.pack(torch.randn(48, 48) / 5, None) for _ in range(4)]

    def layers(rows):
        hidden = x[:rows]
        for weight in weights:
            hidden = kernels.activate(kernels.linear(hidden, weight), "gelu_tanh", gated=False)
        return hidden

    replay = kernels.record(layers, 40)
    for rows in (40, 1, 13):
        x.normal_()
        assert torch.equal(replay(rows)[:rows], layers(rows))
