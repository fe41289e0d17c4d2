import pytest
import torch
from scipy import stats

from octavo_proto.steps import NewRequest, Sampling
from octavo_worker.kernels.interface import Batch
from octavo_worker.sampler import Sampler
from tests.support.reference import next_token_distribution

VOCAB = 333
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(1))
BEST = LOGITS.argsort(descending=True).tolist()
PROMPT, OUTPUT = [BEST[0], BEST[-1], BEST[3]], [BEST[1], BEST[1], BEST[2], BEST[3]]


def draw(kernels, settings, seeds, logits=LOGITS, lengths=None):
    """One token for each seed, after PROMPT and OUTPUT (padded with zeros to `lengths`)."""
    count, tokens = len(seeds), PROMPT + OUTPUT
    lengths = torch.tensor(lengths or [len(tokens)] * count, dtype=torch.int32)
    sampler, history = Sampler(kernels, count), torch.zeros(count, lengths.max() + 1, dtype=torch.int32)
    history[:, : len(tokens)] = torch.tensor(tokens)
    for row, seed in enumerate(seeds):
        sampler.add(row, NewRequest(row, tokens, len(PROMPT), 0, [], Sampling(seed=seed, **settings)))
    rows = torch.arange(count, dtype=torch.int32)
    drawn = sampler.sample(logits.expand(count, -1), Batch(rows, lengths - 1, history, history))
    assert torch.equal(history[rows, lengths], drawn)
    return drawn


def assert_distributed_as(drawn, probabilities):
    observed, expected = torch.bincount(drawn, minlength=len(probabilities)).double(), probabilities * len(drawn)
    assert observed[expected == 0].sum() == 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    cells = [torch.cat([x[common], x[rare].sum()[None]]) if rare.any() else x[common] for x in (observed, expected)]
    assert stats.chisquare(*cells).pvalue > 1e-3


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
    probabilities = next_token_distribution(LOGITS, Sampling(**settings), PROMPT, OUTPUT)
    assert_distributed_as(draw(kernels, settings, range(10_000)), probabilities)


def test_one_seed_draws_independently_at_each_position(kernels):
    drawn = draw(kernels, {"temperature": 1.0}, [7] * 3000, lengths=list(range(10, 3010)))
    assert_distributed_as(drawn, LOGITS.double().softmax(0))
    assert stats.pearsonr(drawn[1:], drawn[:-1]).pvalue > 1e-3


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
    assert set(draw(kernels, settings, [*range(50), 2**64 - 1]).tolist()) == {BEST[0]}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}], ids=str
)
def test_broken_logits_still_give_a_token_of_the_vocabulary(kernels, value, settings):
    drawn = draw(kernels, settings | {"repetition_penalty": 1e-300}, range(4), torch.full((VOCAB,), value))
    assert all(0 <= token < VOCAB for token in drawn)


def test_logprobs(kernels):
    logits, tokens = 3 * torch.randn(3, 5003), torch.tensor([5002, 0, 17], dtype=torch.int32)
    found = Sampler(kernels, 1).logprobs(logits, tokens, [20, None, 0])
    assert list(found) == [0, 2]
    for row, count in ((0, 20), (2, 0)):
        expected = logits[row].log_softmax(0)
        assert found[row].logprob == pytest.approx(expected[tokens[row]].item(), abs=1e-5)
        assert found[row].rank == (expected >= expected[tokens[row]]).sum()
        assert found[row].top_tokens == expected.topk(count).indices.tolist()
        assert found[row].top_logprobs == pytest.approx(expected.topk(count).values.tolist(), abs=1e-5)
