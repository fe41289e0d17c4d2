import pytest
import torch

from octavo_proto.steps import NewRequest, Sampling
from octavo_worker.readouts.sampler import Sampler, read_logprobs
from tests.support.kernels import activations, integers, is_interpreted, make_batch
from tests.support.reference import next_token_distribution

VOCAB = 333
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(1))
BEST = LOGITS.argsort(descending=True).tolist()
PROMPT, OUTPUT = [BEST[0], BEST[-1], BEST[3]], [BEST[1], BEST[1], BEST[2], BEST[3]]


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
def test_draws_follow_the_distribution(kernels, settings):
    if is_interpreted(kernels):
        return assert_same_draws_as_the_cpu(kernels, settings, range(12))
    probabilities = next_token_distribution(LOGITS, Sampling(**settings), PROMPT, OUTPUT)
    assert_distributed_as(draw(kernels, settings, range(10_000)), probabilities)


def test_one_seed_draws_independently_at_each_position(kernels):
    if is_interpreted(kernels):
        return assert_same_draws_as_the_cpu(kernels, {"temperature": 1.0}, [2**64 - 1] * 9, lengths=list(range(10, 19)))
    drawn = draw(kernels, {"temperature": 1.0}, [7] * 3000, lengths=list(range(10, 3010)))
    assert_distributed_as(drawn, LOGITS.double().softmax(0))
    assert torch.corrcoef(torch.stack([drawn[1:], drawn[:-1]]))[0, 1].abs() < 3.3 / len(drawn) ** 0.5


def test_a_large_vocabulary_with_few_likely_tokens(kernels):
    logits, likely = torch.randn(50257), [5, 8191, 8192, 30000, 50256]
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
def test_extreme_settings_are_greedy(kernels, settings):
    assert set(draw(kernels, settings, [*range(5), 2**64 - 1]).tolist()) == {BEST[0]}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}], ids=str
)
def test_broken_logits_still_give_a_token_of_the_vocabulary(kernels, value, settings):
    drawn = draw(kernels, settings | {"repetition_penalty": 1e-300}, range(2), torch.full((VOCAB,), value))
    assert all(0 <= token < VOCAB for token in drawn)


def test_logprobs(kernels):
    logits, tokens, counts = 3 * activations(kernels, 3, 9003), [9002, 0, 17], {0: 20, 2: 0}
    logits[0, [7, 8500]] = 15
    found = read_logprobs(Sampler(kernels, 1, VOCAB).logprobs(logits, integers(kernels, tokens), counts), counts)
    assert list(found) == [0, 2]
    for row, count in counts.items():
        expected = logits[row].cpu().double().log_softmax(0)
        top_logprobs, top_tokens = expected.sort(descending=True, stable=True)
        assert found[row].logprob == pytest.approx(expected[tokens[row]].item(), abs=1e-4)
        assert found[row].rank == (expected >= expected[tokens[row]]).sum()
        assert found[row].top_tokens == top_tokens[:count].tolist()
        assert found[row].top_logprobs == pytest.approx(top_logprobs[:count].tolist(), abs=1e-4)
