"""Long contexts: how they are split over programs, and that this changes nothing."""

from collections import Counter

import pytest
import torch

from octavo_worker.kernels.interface import PAGE, AttentionSpec, Heads
from tests.support.kernels import is_interpreted, is_triton, make_batch
from tests.support.paged_attention import PagedAttention


def with_contexts(kernels, lengths, window=0):
    heads = Heads(2, 1, 16) if is_interpreted(kernels) else Heads(8, 2, 128)
    paged = PagedAttention(kernels, heads, kernels.dtype, lengths, rotated=False, window=window)
    paged.write_contexts()
    return paged


def num_split_tiles(paged):
    (plan,) = paged.latest_batch.plans.values()
    return int(plan.merges.any(1).sum())


@pytest.mark.parametrize("window", [0, 2000])
def test_a_long_context_gives_the_same_bits_split_over_programs_or_not(kernels, window, monkeypatch):
    paged = with_contexts(kernels, [4100], window)
    (chunk,) = paged.step([(0, 4094, 4099)])  # across the end of a span
    paged.check(chunk, 0, 4094, 4099)
    if is_triton(kernels):
        assert num_split_tiles(paged) == 1
        monkeypatch.setattr("octavo_worker.kernels.triton.attention_launch._SLOTS_FOR_FIXED_SPANS", 0)
    for position in (4095, 4097):
        assert torch.equal(paged.step([(0, position, position + 1)])[0][0], chunk[position - 4094])
    assert not is_triton(kernels) or num_split_tiles(paged) == 0


@pytest.mark.parametrize("window", [0, 2000])
@pytest.mark.parametrize("prompt_length", [70, 530], ids=["short tiles", "tall tiles"])
def test_a_long_decode_beside_a_prompt(gpu_kernels, window, prompt_length):
    paged = with_contexts(gpu_kernels, [9001, prompt_length, 5], window)
    spans = [(0, 9000, 9001), (1, 0, prompt_length), (2, 4, 5)]
    for result, span in zip(paged.step(spans), spans, strict=True):
        paged.check(result, *span)
    assert num_split_tiles(paged) >= 1


def test_a_short_chunk_after_a_long_context(gpu_kernels, monkeypatch):
    monkeypatch.setattr("octavo_worker.kernels.triton.attention_launch._MERGE_LANES", 2)  # fewer than its parts
    paged = with_contexts(gpu_kernels, [3040])
    paged.check(paged.step([(0, 3000, 3040)])[0], 0, 3000, 3040)
    assert num_split_tiles(paged) >= 2


def test_a_sink_counts_once_however_a_context_is_split(kernels, monkeypatch):
    sinks = kernels.place(torch.tensor([9.0, 7.5]))  # each near the weight of all the keys together
    paged = PagedAttention(kernels, Heads(2, 1, 16), kernels.dtype, [3100], rotated=False, sinks=sinks)
    paged.write_contexts()
    (split,) = paged.step([(0, 3099, 3100)])
    paged.check(split, 0, 3099, 3100)
    if is_triton(kernels):
        assert num_split_tiles(paged) == 1
        monkeypatch.setattr("octavo_worker.kernels.triton.attention_launch._SLOTS_FOR_FIXED_SPANS", 0)
        assert torch.equal(paged.step([(0, 3099, 3100)])[0], split)


def positions_of(requests):
    return [position for context, count in requests for position in range(context - count, context)]


def plan_on_an_h100(kernels, requests, heads, batch_invariant):
    from octavo_worker.kernels.triton.attention_launch import Attention
    from octavo_worker.kernels.triton.chips import Chip

    attention = Attention(torch.bfloat16, Chip(capability=90, multiprocessors=132), batch_invariant=batch_invariant)
    batch = make_batch(
        kernels,
        rows=[row for row, (_, count) in enumerate(requests) for _ in range(count)],
        positions=positions_of(requests),
        pages=torch.zeros(len(requests), LONG // PAGE),
        tile_sizes={attention.tile_tokens(heads)},
        lengths=[count for _, count in requests],
    )
    return attention._plan(batch, AttentionSpec(heads, scale=1.0), attention._tile(heads, len(batch.rows)))


def test_a_short_prompt_is_not_worth_splitting(gpu_kernels):
    plan = plan_on_an_h100(gpu_kernels, [(1024, 1024)], Heads(32, 8, 128), batch_invariant=False)
    assert not plan.merges.any()


LONG = 100_000
# Each request's context, and how many of its last tokens are in the step.
STEPS = {
    "alone": [(LONG, 1)],
    "beside a chunk": [(LONG, 1), (400, 400)],
    "beside a prompt": [(LONG, 1), (2000, 2000)],
    "among many decodes": [(300, 1)] * 280 + [(LONG, 1)],
    "a chunk of it": [(LONG, 20)],
}


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(8, 1, 128), Heads(5, 1, 64)], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_on_an_h100_no_program_gets_more_than_its_share_of_keys(gpu_kernels, step, heads, batch_invariant):
    from octavo_worker.kernels.triton.attention_launch import FIXED_SPAN

    plan = plan_on_an_h100(gpu_kernels, STEPS[step], heads, batch_invariant=batch_invariant)
    positions = positions_of(STEPS[step])
    jobs = [job for job in plan.jobs.tolist() if job[1]]
    keys_seen = Counter()
    for first_token, tokens, _, _, _, first_key, end_key, _ in jobs:
        for token in range(first_token, first_token + tokens):
            keys_seen[token] += max(min(end_key, positions[token] + 1) - first_key, 0)
    assert [keys_seen[token] for token in range(len(positions))] == [position + 1 for position in positions]
    lengths = [end_key - first_key for *_, first_key, end_key, _ in jobs]
    assert max(lengths) <= max(sum(lengths) * heads.key_value / (2 * 132) + 64, FIXED_SPAN)
    slots = [slot for _, _, slot, *_ in jobs if slot >= 0]
    assert sorted(slots) == list(range(len(slots)))
    assert len(slots) <= plan.num_slots
