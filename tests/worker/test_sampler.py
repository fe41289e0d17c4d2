import numpy as np
import pytest
import torch
from msgspec.structs import replace

from octavo_proto.steps import NewRequest, Sampling
from octavo_worker.readouts.sampler import Sampler, read_logprobs
from tests.support.kernels import activations, integers, is_interpreted, make_batch
from tests.support.reference import next_token_distribution
from tests.worker.conftest import KINDS

VOCAB = 333
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(1))
BEST = LOGITS.argsort(descending=True).tolist()
PROMPT, OUTPUT = [BEST[0], BEST[-1], BEST[3]], [BEST[1], BEST[1], BEST[2], BEST[3]]
# `draw` gives float32 logits whatever the kernels' type, so the interpreter need not repeat its slow work.
interpreted_once = pytest.mark.parametrize("kernels", [k for k in KINDS if k != "triton-float32"], indirect=True)


def draw(kernels, settings, seeds, logits=LOGITS, lengths=None):
    """One token for each seed, after PROMPT and OUTPUT (padded with zeros to `lengths`)."""
    count, tokens = len(seeds), PROMPT + OUTPUT
    lengths = torch.tensor(lengths or [len(tokens)] * count, dtype=torch.int32)
    sampler, history = Sampler(kernels, count, len(logits)), torch.zeros(count, lengths.max() + 1, dtype=torch.int32)
    history[:, : len(tokens)] = torch.tensor(tokens)
    for row, seed in enumerate(seeds):
        sampler.add(row, NewRequest(row, tokens, len(PROMPT), 0, [], Sampling(seed=seed, **settings)))
    batch = make_batch(kernels, range(count), lengths - 1, history)
    drawn = sampler.sample(logits.to(kernels.device).expand(count, -1), batch).cpu()[:, 0]
    assert torch.equal(batch.history.cpu()[range(count), lengths], drawn)
    return drawn


def assert_distributed_as(drawn, probabilities):
    """Pearson's chi-squared test, with the rare tokens in one cell."""
    observed, expected = torch.bincount(drawn, minlength=len(probabilities)).double(), probabilities * len(drawn)
    assert observed[expected == 0].sum() == 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, expected = (
        torch.cat([x[common], x[rare].sum()[None]]) if rare.any() else x[common] for x in (observed, expected)
    )
    statistic = ((observed - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2) > 1e-3


def assert_same_draws_as_the_cpu(kernels, settings, seeds, **inputs):
    """The interpreter is too slow for statistics. It shares the CPU's noise, so it must draw the CPU's tokens."""
    from octavo_worker.kernels.cpu.backend import CpuKernels

    assert torch.equal(*(draw(each, settings, seeds, **inputs) for each in (kernels, CpuKernels(threads=1))))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 2.5, "vocab_limit": 100},
        {"temperature": 1.5, "top_k": 21},
        {"temperature": 1.0, "top_p": 0.7},
        {"temperature": 0.8, "min_p": 0.05},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
        {"temperature": 1.0, "repetition_penalty": 1.3},
        {"temperature": 1.0, "frequency_penalty": 0.5, "presence_penalty": -0.7},
        {"temperature": 1.0, "logit_bias": {BEST[0]: -100, BEST[3]: 1.5}, "repetition_penalty": 1.2},
        {"temperature": 1.0, "min_tokens": 5, "stop_tokens": BEST[:2]},
        {"temperature": 1.0, "min_tokens": 4, "stop_tokens": BEST[:2]},
    ],
    ids=str,
)
@interpreted_once
def test_draws_follow_the_distribution(kernels, settings):
    if is_interpreted(kernels):
        return assert_same_draws_as_the_cpu(kernels, settings, range(12))
    probabilities = next_token_distribution(LOGITS, Sampling(**settings), PROMPT, OUTPUT)
    assert_distributed_as(draw(kernels, settings, range(10_000)), probabilities)


@interpreted_once
def test_one_seed_draws_independently_at_each_position(kernels):
    if is_interpreted(kernels):
        return assert_same_draws_as_the_cpu(kernels, {"temperature": 1.0}, [2**64 - 1] * 9, lengths=list(range(10, 19)))
    drawn = draw(kernels, {"temperature": 1.0}, [7] * 3000, lengths=list(range(10, 3010)))
    assert_distributed_as(drawn, LOGITS.double().softmax(0))
    assert torch.corrcoef(torch.stack([drawn[1:], drawn[:-1]]))[0, 1].abs() < 3.3 / len(drawn) ** 0.5


@interpreted_once
def test_a_large_vocabulary_with_few_likely_tokens(kernels):
    logits, likely = torch.randn(12345), [5, 4095, 4096, 10000, 12344]
    logits[likely] = 9.0
    settings = {"temperature": 1.0, "top_k": 50, "top_p": 0.6}  # ties with the last token kept are kept
    assert set(draw(kernels, settings, range(30), logits).tolist()) == set(likely)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 9e-6},
        {"temperature": 3e38, "top_k": 1},
        {"temperature": 1.0, "top_p": 1e-300},
        {"temperature": 1.0, "min_p": 1.0},
    ],
    ids=str,
)
@interpreted_once
def test_extreme_settings_are_greedy(kernels, settings):
    assert set(draw(kernels, settings, [*range(5), 2**64 - 1]).tolist()) == {BEST[0]}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}], ids=str
)
@interpreted_once
def test_broken_logits_still_give_a_token_of_the_vocabulary(kernels, value, settings):
    drawn = draw(kernels, settings | {"repetition_penalty": 1e-300}, range(2), torch.full((VOCAB,), value))
    assert all(0 <= token < VOCAB for token in drawn)


WIDE = 14_001  # four programs, the last with a ragged end
NOISE = torch.randn(WIDE, generator=torch.Generator().manual_seed(2))
LONG_PROMPT = list(range(0, WIDE, 11))
LONG_OUTPUT = [*range(5, WIDE, 55), *range(0, WIDE, 77)] * 2
SHAPES = {
    "flat": 0.02 * NOISE,
    "far from zero": 30 + NOISE,
    "tied": NOISE.bfloat16(),
    "peaked": (2 * NOISE).index_put((torch.arange(7, WIDE, 350),), torch.linspace(5, 12, 40)).half(),
    "flat under a few": (0.02 * NOISE).index_put((torch.arange(7, WIDE, 350),), torch.linspace(1, 7, 40)),
}
FILTERS = [
    {"top_p": 0.9},
    {"top_p": 0.9999},
    {"top_p": 0.6, "temperature": 0.01},
    {"top_k": 20, "top_p": 0.95, "temperature": 0.7},
    {"top_k": 9000},
    {"top_k": 9000, "top_p": 0.5},
    {"top_k": 200, "top_p": 0.99, "min_p": 0.01},
    {
        "top_p": 0.8,
        "repetition_penalty": 1.1,
        "frequency_penalty": -0.01,
        "presence_penalty": 0.03,
        "logit_bias": {0: 3.0, 7: -100.0, 4096: 2.0, WIDE - 1: 5.0},
        "min_tokens": 1000,
        "stop_tokens": [11, 13657],
        "vocab_limit": WIDE - 100,
        "allowed_tokens": [token for token in range(WIDE) if token % 5 != 2],
    },
]


def samplings(filters):
    return [Sampling(**{"temperature": 1.0, "seed": seed} | settings) for seed, settings in enumerate(filters)]


def sample_wide(kernels, logits, requests):
    """A token for each row of `logits`, after LONG_PROMPT and LONG_OUTPUT. A request of None is padding."""
    tokens, count = LONG_PROMPT + LONG_OUTPUT, len(requests)
    sampler = Sampler(kernels, count, logits.shape[1])
    rows = list(reversed(range(count)))
    for row, sampling in zip(rows, requests, strict=True):
        if sampling:
            sampler.add(row, NewRequest(row, tokens, len(LONG_PROMPT), 0, [], sampling))
    positions = [len(tokens) - 1 if sampling else -1 for sampling in requests]
    batch = make_batch(kernels, rows, positions, [[*tokens, -1]] * count)
    drawn = sampler.sample(logits.to(kernels.device), batch)[:, 0].tolist()
    drawn = [token if sampling else -1 for token, sampling in zip(drawn, requests, strict=True)]
    assert batch.history[rows].tolist() == [[*tokens, token] for token in drawn]
    return drawn


def hashed_uniform(seed, position):
    def mixed(state):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ state >> shift) * factor % 2**64
        return state ^ state >> 31

    return (mixed((mixed(seed) + position * 0x9E3779B97F4A7C15) % 2**64) >> 11) / 2**53


def token_by_sorting(logits, sampling):
    """In float64. Ties with the last token that top-p keeps are kept."""
    if sampling.allowed_tokens:
        is_allowed = torch.isin(torch.arange(len(logits)), torch.tensor(sampling.allowed_tokens))
        logits = logits.where(is_allowed, -torch.inf)
    probabilities = next_token_distribution(logits, replace(sampling, top_p=2.0), LONG_PROMPT, LONG_OUTPUT)
    if sampling.top_p < 1:
        ordered = probabilities.sort(descending=True).values
        floor = ordered[ordered.cumsum(0) >= float(np.float32(sampling.top_p))][0]
        probabilities[probabilities < floor] = 0
    uniform = hashed_uniform(sampling.seed, len(LONG_PROMPT + LONG_OUTPUT))
    return int((probabilities.cumsum(0) <= uniform * probabilities.sum()).sum())


@pytest.mark.parametrize("logits", [*SHAPES.values(), torch.ones(WIDE)], ids=[*SHAPES, "all equal"])
def test_a_row_over_several_programs_draws_the_token_that_sorting_does(gpu_kernels, logits):
    requests = samplings(FILTERS)
    drawn = sample_wide(gpu_kernels, logits.expand(len(requests), -1), requests)
    assert drawn == [token_by_sorting(logits, sampling) for sampling in requests]


def test_the_last_token_kept_is_exact(gpu_kernels):
    """The logits rise and the noise is almost 0, so the draw is the lowest token that is kept."""
    logits = SHAPES["flat"].sort().values
    seed = min(range(50_000), key=lambda seed: hashed_uniform(seed, len(LONG_PROMPT + LONG_OUTPUT)))
    filters = [{"top_k": 128}, {"top_k": 129}, {"top_k": 9000}, {"top_p": 0.9}, {"top_k": 9000, "top_p": 0.5}]
    requests = samplings(settings | {"seed": seed} for settings in filters)
    drawn = sample_wide(gpu_kernels, logits.expand(len(requests), -1), requests)
    assert drawn[:3] == [WIDE - 128, WIDE - 129, WIDE - 9000]
    assert drawn == [token_by_sorting(logits, sampling) for sampling in requests]


def test_tokens_that_a_draft_model_lacks_are_ignored(gpu_kernels):
    """The history and the bias name tokens past the end of the vocabulary."""
    settings = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 2.0}
    lacking = Sampling(**settings, logit_bias={VOCAB + BEST[-1]: 100.0})
    requests = [Sampling(**settings), lacking, Sampling(**settings)]
    assert len(set(sample_wide(gpu_kernels, LOGITS.repeat(3, 1), requests))) == 1


def test_a_row_draws_the_same_alone_and_among_others(gpu_kernels):
    requests = [None, *samplings([FILTERS[-1], {"temperature": 0.0}, {}, FILTERS[5]]), None]
    logits = torch.randn(len(requests), WIDE).to(gpu_kernels.dtype)
    alone = [sample_wide(gpu_kernels, row[None], [each])[0] for row, each in zip(logits, requests, strict=True)]
    assert sample_wide(gpu_kernels, logits, requests) == alone
    assert alone[2] == logits[2].argmax()


def test_a_draw_depends_on_neither_old_scratch_nor_the_order_of_programs(gpu_kernels, monkeypatch):
    """A replayed graph finds in its scratch whatever the last kernel left."""
    if is_interpreted(gpu_kernels):
        from triton.runtime.interpreter import InterpreterBuilder

        def from_the_last(builder, x, y, z):
            builder.grid_idx = (builder.grid_dim[0] - 1 - x, y, z)

        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", from_the_last)
    requests = samplings([FILTERS[-1], FILTERS[3], {"temperature": 0.0}])
    logits = NOISE.expand(len(requests), -1)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *shape, **options: new_empty(*shape, **options).fill_(7))
    assert sample_wide(gpu_kernels, logits, requests) == [token_by_sorting(NOISE, sampling) for sampling in requests]


@pytest.mark.parametrize(
    ("shape", "settings", "passes"),
    [
        ("flat", {"temperature": 0.0}, 1),
        ("flat", FILTERS[0], 2),
        ("flat", FILTERS[5], 2),
        ("tied", FILTERS[1], 2),
        ("far from zero", FILTERS[2], 2),
        ("peaked", FILTERS[3], 2),
        ("flat under a few", FILTERS[-1], 2),
    ],
)
def test_the_vocabulary_is_read_at_most_twice(gpu_kernels, monkeypatch, shape, settings, passes):
    """Every float that is loaded counts: the logits, and any copy or list of them."""
    if not is_interpreted(gpu_kernels):
        pytest.skip("only the interpreter shows its loads")
    from triton.runtime.interpreter import InterpreterBuilder

    from octavo_worker.kernels.triton.sampling.rows import SLICE

    load, loaded = InterpreterBuilder.create_masked_load, []

    def counted_load(builder, pointers, mask, *others):
        if pointers.get_element_ty().is_floating():
            loaded.append(mask.data.sum())
        return load(builder, pointers, mask, *others)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    logits = SHAPES[shape].repeat(4)
    logits += (torch.arange(len(logits)) // WIDE * 1e-5).to(logits.dtype)  # so that the copies do not tie
    sample_wide(gpu_kernels, logits[None], samplings([settings | {"vocab_limit": 0}]))
    # The draw reads one slice again. The rest is for the edited values and the list of candidates.
    assert passes * len(logits) <= sum(loaded) <= (passes + 0.2) * len(logits) + SLICE.value


def test_logprobs(kernels):
    logits, tokens, counts = 3 * activations(kernels, 3, 9003), [9002, 0, 17], {0: 20, 2: 0}
    logits[0, [7, 8500]] = 15
    logits[2, 4096:8192] = -torch.inf  # all that one program sees
    found = read_logprobs(Sampler(kernels, 1, VOCAB).logprobs(logits, integers(kernels, tokens), counts), counts)
    assert list(found) == [0, 2]
    for row, count in counts.items():
        expected = logits[row].cpu().double().log_softmax(0)
        top_logprobs, top_tokens = expected.sort(descending=True, stable=True)
        assert found[row].logprob == pytest.approx(expected[tokens[row]].item(), abs=1e-4)
        assert found[row].rank == (expected >= expected[tokens[row]]).sum()
        assert found[row].top_tokens == top_tokens[:count].tolist()
        assert found[row].top_logprobs == pytest.approx(top_logprobs[:count].tolist(), abs=1e-4)
