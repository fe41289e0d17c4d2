"""Long contexts: how they are split over programs, and that this changes nothing."""

from collections import Counter, namedtuple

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


Job = namedtuple("Job", "first_token tokens position row first_key end_key parts first_slot part")


def jobs_of(plan):
    return [job for job in map(Job._make, plan.jobs.tolist()) if job.tokens]


def num_split_tiles(paged):
    (plan,) = paged.latest_batch.plans.values()
    assert not plan.arrivals.any()  # as the next layer needs them
    return len({job.first_slot for job in jobs_of(plan) if job.parts > 1})


@pytest.mark.parametrize("window", [0, 2000])
def test_a_long_context_gives_the_same_bits_split_over_programs_or_not(kernels, window, monkeypatch):
    paged = with_contexts(kernels, [4100], window)
    (chunk,) = paged.step([(0, 4094, 4099)])  # across the end of a span
    paged.check(chunk, 0, 4094, 4099)
    if is_triton(kernels):
        assert num_split_tiles(paged) == 1
        monkeypatch.setattr("octavo_worker.kernels.triton.attention.launches._SLOTS", 0)
    for position in (4095, 4097):
        assert torch.equal(paged.step([(0, position, position + 1)])[0][0], chunk[position - 4094])
    assert not is_triton(kernels) or num_split_tiles(paged) == 0


@pytest.mark.parametrize("window", [0, 2000])
@pytest.mark.parametrize("prompt_length", [70, 530], ids=["small step", "large step"])
def test_a_long_decode_beside_a_prompt(gpu_kernels, window, prompt_length):
    paged = with_contexts(gpu_kernels, [9001, prompt_length, 5], window)
    spans = [(0, 9000, 9001), (1, 0, prompt_length), (2, 4, 5)]
    for result, span in zip(paged.step(spans), spans, strict=True):
        paged.check(result, *span)
    assert num_split_tiles(paged) >= 1


def test_a_short_chunk_after_a_long_context(gpu_kernels):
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
        monkeypatch.setattr("octavo_worker.kernels.triton.attention.launches._SLOTS", 0)
        assert torch.equal(paged.step([(0, 3099, 3100)])[0], split)


@pytest.mark.parametrize("heads", [Heads(6, 1, 256), Heads(4, 2, 128)], ids=["two heights", "tma"])
def test_the_tile_of_a_large_step_gives_the_bits_of_a_small_one(gpu_kernels, heads):
    paged = PagedAttention(gpu_kernels, heads, gpu_kernels.dtype, [530], rotated=False, pages_per_block=4)
    paged.write_contexts()
    (whole,) = paged.step([(0, 0, 530)], write=False)
    if is_interpreted(gpu_kernels):
        ((*_, tile),) = paged.latest_batch.plans
        assert (tile.queries, tile.uses_tma) == ((64, True) if heads.size == 128 else (128, False))
    paged.check(whole, 0, 0, 530)
    for start, end in ((529, 530), (250, 295)):  # the second has whole tiles of 21 tokens, cut into twos
        assert torch.equal(paged.step([(0, start, end)], write=False)[0], whole[start:end])


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_tile_of_a_large_step_is_used_only_if_it_agrees(gpu_kernels, monkeypatch, is_faulty):
    from octavo_worker.kernels.triton.attention import launches

    if not gpu_kernels._chip.is_hopper:
        pytest.skip("other chips have one tile")
    heights = []

    def launch(*arguments, real=launches.Attention._launch):
        heights.append(arguments[-1].queries)
        return real(*arguments) * (1.01 if is_faulty and heights[-1] == 128 else 1)

    monkeypatch.setattr(launches.Attention, "_launch", launch)
    monkeypatch.setattr(launches, "_PROBED_TOKENS", 48)
    monkeypatch.setattr(launches, "SMALL_STEP_ROWS", 2)
    gpu_kernels._attention = launches.Attention(gpu_kernels.dtype, gpu_kernels._chip._replace(is_interpreted=False))
    paged = PagedAttention(gpu_kernels, Heads(2, 1, 256), gpu_kernels.dtype, [3], rotated=False)
    for _ in range(2):
        paged.check(paged.step([(0, 0, 3)])[0], 0, 0, 3)
    assert heights == [16, 128, *[16 if is_faulty else 128] * 2]


def positions_of(requests):
    return [position for context, count in requests for position in range(context - count, context)]


def plan_on_an_h100(kernels, requests, heads):
    from octavo_worker.kernels.triton.attention.launches import Attention
    from octavo_worker.kernels.triton.attention.tiles import tiles_for
    from octavo_worker.kernels.triton.chips import Chip

    h100 = Chip(capability=90, multiprocessors=132, shared_memory=227 << 10)
    attention = Attention(torch.bfloat16, h100)
    batch = make_batch(
        kernels,
        rows=[row for row, (_, count) in enumerate(requests) for _ in range(count)],
        positions=positions_of(requests),
        pages=torch.zeros(len(requests), LONG // PAGE),
        tile_sizes={attention.tile_tokens(heads)},
        lengths=[count for _, count in requests],
    )
    tiles = tiles_for(heads, itemsize=2, chip=h100)
    return attention._plan(
        batch, AttentionSpec(heads, scale=1.0), tiles.large if len(batch.rows) > 512 else tiles.small
    )


def test_a_short_prompt_is_not_worth_splitting(gpu_kernels):
    plan = plan_on_an_h100(gpu_kernels, [(1024, 1024)], Heads(32, 8, 128))
    assert {job.parts for job in jobs_of(plan)} == {1}


def test_spans_grow_with_the_position(gpu_kernels):
    jobs = jobs_of(plan_on_an_h100(gpu_kernels, [(7000, 1)], Heads(32, 8, 128)))
    assert [job.end_key - job.first_key for job in jobs] == [256] * 4 + [512] * 6 + [1024] * 2 + [856]


LONG = 100_000
# Each request's context, and how many of its last tokens are in the step.
STEPS = {
    "alone": [(LONG, 1)],
    "beside a chunk": [(LONG, 1), (400, 400)],
    "beside a prompt": [(LONG, 1), (2000, 2000)],
    "among many decodes": [(300, 1)] * 280 + [(LONG, 1)],
    "a chunk of it": [(LONG, 20)],
}


@pytest.mark.parametrize("heads", [Heads(32, 8, 128), Heads(24, 4, 256), Heads(5, 1, 64)], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_on_an_h100_no_program_gets_more_than_its_share_of_keys(gpu_kernels, step, heads):
    plan = plan_on_an_h100(gpu_kernels, STEPS[step], heads)
    positions = positions_of(STEPS[step])
    jobs = jobs_of(plan)
    keys_seen = Counter()
    for job in jobs:
        for token in range(job.first_token, job.first_token + job.tokens):
            keys_seen[token] += max(min(job.end_key, positions[token] + 1) - job.first_key, 0)
    assert [keys_seen[token] for token in range(len(positions))] == [position + 1 for position in positions]
    lengths = [job.end_key - job.first_key for job in jobs]
    assert max(lengths) <= max(sum(lengths) * heads.key_value / (2 * 132) + 64, 1024)
    slots = [job.first_slot + job.part for job in jobs if job.parts > 1]
    assert sorted(slots) == list(range(len(slots)))
    assert len(slots) <= len(plan.arrivals)
