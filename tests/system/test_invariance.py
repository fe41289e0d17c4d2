"""The rule: a request's tokens and logprobs depend on the request alone, to the bit."""

import random

import pytest

from octavo import LLM, SamplingParams
from tests.support.servers import FEW_LAYERS, SMOL

_rng = random.Random(0)
_SHARED = [_rng.randrange(1000, 9000) for _ in range(140)]
# Shared prefixes of a block, one less and one more, and one past attention's first span.
PROMPTS = [
    {"prompt_token_ids": _SHARED[:shared] + [_rng.randrange(1000, 9000) for _ in range(own)]}
    for shared, own in [(0, 1), (15, 2), (16, 0), (16, 3), (17, 9), (33, 1), (0, 50), (140, 1)]
]
STYLES = [
    {"temperature": 0},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.2, "seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
]
PARAMS = [SamplingParams(max_tokens=36, min_tokens=36, logprobs=3, **style) for style in STYLES * 2]
PARAMS[1].structured_outputs = {"json": {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 20}}
PARAMS[3].prompt_logprobs = PARAMS[6].prompt_logprobs = 2


def start(**flags):
    return LLM(SMOL, hf_overrides=FEW_LAYERS, **flags)


def generate(llm):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False)


def choices(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


@pytest.fixture(scope="module")
def uncached():
    with start(enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(uncached):
    return choices(uncached.generate(*request, use_tqdm=False)[0] for request in zip(PROMPTS, PARAMS, strict=True))


def test_batched(uncached, alone):
    results = generate(uncached)
    assert choices(results) == alone
    assert not any(result.num_cached_tokens for result in results)


def test_chunked_and_cached(alone):
    with start(max_num_batched_tokens=13, cpu_threads=1) as llm:
        cold, warm = generate(llm), generate(llm)
    assert choices(cold) == choices(warm) == alone
    assert [result.num_cached_tokens for result in warm] == [0, 16, 0, 0, 16, 32, 0, 128]


@pytest.mark.parametrize("caching", [False, True])
def test_preempted(alone, caching):
    # The first six prompts fit the 7 blocks together, and would need 12 or more to finish.
    with start(num_gpu_blocks_override=7, block_size=32, enable_prefix_caching=caching, max_num_seqs=7) as llm:
        assert choices(generate(llm)) == alone
