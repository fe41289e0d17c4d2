"""`--logprobs-mode`: the kernels against sorting in float64, and whole models against transformers' processors."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from octavo_proto.steps import NewRequest, Sampling
from octavo_worker.readouts.sampler import Sampler, read_logprobs
from tests.support import probes
from tests.support.in_process import generate
from tests.support.kernels import activations, integers, make_batch
from tests.support.reference import next_token_distribution
from tests.support.servers import SMOL
from tests.worker.conftest import ON_GPU
from tests.worker.test_sampler import FILTERS, LONG_OUTPUT, LONG_PROMPT, SHAPES, interpreted_once, samplings

TRITON = pytest.param("cuda" if ON_GPU else "interpreter", id="triton", marks=pytest.mark.exhaustive)
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
    {"temperature": 1.3, "min_p": 0.05, "top_p": 0.8, "logit_bias": {11: 2.0}},
    {"temperature": 0.0, "top_k": 3, "repetition_penalty": 1.5},
]


def kept_by_sorting(logits, sampling):
    """The logprobs in float64. Ties with the last token that top-p keeps are kept."""
    if sampling.allowed_tokens:
        logits = logits.where(torch.isin(torch.arange(len(logits)), torch.tensor(sampling.allowed_tokens)), -torch.inf)
    if not sampling.temperature:
        sampling = replace(sampling, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    probabilities = next_token_distribution(logits, replace(sampling, top_p=2.0), LONG_PROMPT, LONG_OUTPUT)
    if sampling.top_p < 1:
        ordered = probabilities.sort(descending=True).values
        probabilities[probabilities < ordered[ordered.cumsum(0) >= float(np.float32(sampling.top_p))][0]] = 0
    return (probabilities / probabilities.sum()).log()


@pytest.mark.parametrize("shape", ["peaked", pytest.param("tied", marks=pytest.mark.exhaustive)])
@interpreted_once
def test_the_kernels_keep_what_sorting_keeps_and_draw_the_same_token(kernels, shape):
    requests = samplings([{}, FILTERS[0], *FILTERS[3:], FILTERS[-1] | {"temperature": 0.0}])
    logits = SHAPES[shape].to(kernels.dtype)
    tokens = LONG_PROMPT + LONG_OUTPUT

    def sample(mode):
        sampler = Sampler(kernels, len(requests), len(logits), logprobs_mode=mode)
        for row, sampling in enumerate(requests):
            sampler.add(row, NewRequest(row, tokens, len(LONG_PROMPT), 0, [], sampling))
        rows = range(len(requests))
        batch = make_batch(kernels, rows, [len(tokens) - 1] * len(rows), [[*tokens, -1]] * len(rows))
        return sampler.sample(logits.to(kernels.device).expand(len(rows), -1), batch).tolist(), sampler.tables.processed

    drawn, processed = sample("processed_logprobs")
    assert drawn == sample("raw_logprobs")[0]
    for found, sampling, (token, _) in zip(processed.cpu(), requests, drawn, strict=True):
        assert found[token].isfinite()
        torch.testing.assert_close(found.double().log_softmax(0), kept_by_sorting(logits, sampling), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
@interpreted_once
def test_a_mode_of_logits_does_not_normalize(kernels, mode):
    logits = activations(kernels, 1, 333)
    sampler = Sampler(kernels, 1, 333, logprobs_mode=mode)
    sampler.add(0, NewRequest(0, [0], 1, 0, [], Sampling(temperature=0.5, top_k=2)))
    drawn = sampler.sample(logits, make_batch(kernels, [0], [0], [[0, 0]]))[:, 0]
    (found,) = read_logprobs(sampler.logprobs(logits, drawn, {0: 3}), {0: 3}).values()
    first, second, third = logits[0].topk(3).values.tolist()
    expected = [first, second, third] if mode == "raw_logits" else [2 * first, 2 * second, -np.inf]
    assert found.top_logprobs == expected
    assert found.logprob == expected[found.top_tokens.index(int(drawn))]
    assert sampler.score(logits, integers(kernels, [7]), count=0).logprobs.tolist() == [logits[0, 7].item()]


def processors_for(sampling):
    """transformers' own, in vLLM's order. Greedy decoding takes no filter."""
    steps = [transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))]
    if sampling.logit_bias:
        biases = {(token,): bias for token, bias in sampling.logit_bias.items()}
        steps.insert(0, transformers.SequenceBiasLogitsProcessor(biases))
    if sampling.temperature:
        steps += [transformers.TemperatureLogitsWarper(sampling.temperature)]
        steps += [transformers.MinPLogitsWarper(sampling.min_p), transformers.TopKLogitsWarper(sampling.top_k or 10**9)]
        steps += [transformers.TopPLogitsWarper(sampling.top_p)] * (sampling.top_p < 1)
    return transformers.LogitsProcessorList(steps)


@torch.no_grad()
def assert_within_1e_3_of_transformers(model, prompt, new_tokens, **flags):
    requests = [(prompt, new_tokens, Sampling(seed=seed, logprobs=8, **each)) for seed, each in enumerate(SETTINGS)]
    results = generate(probes.load(model, logprobs_mode="processed_logprobs", **flags), requests)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    differences = []
    for (_, _, sampling), outputs in zip(requests, results, strict=True):
        tokens = torch.tensor([prompt + [output.token for output in outputs]])
        logits = reference(tokens).logits
        for length, output in enumerate(outputs, start=len(prompt)):
            expected = processors_for(sampling)(tokens[:, :length], logits[:, length - 1])[0].log_softmax(0)
            found = torch.tensor([output.logprobs.logprob, *output.logprobs.top_logprobs])
            expected = torch.cat([expected[output.token][None], expected.topk(8).values])
            assert torch.equal(found.isfinite(), expected.isfinite())
            differences.append((found - expected)[found.isfinite()].abs().max().item())
    print(f"the largest difference, over {len(differences)} tokens: {max(differences):.1e}")
    assert max(differences) < 1e-3


@pytest.mark.parametrize("device", ["cpu", TRITON])
def test_processed_logprobs_are_within_1e_3_of_transformers(tiny_llama, device):
    new_tokens = 2 if device == "interpreter" else 24
    assert_within_1e_3_of_transformers(tiny_llama, [5, 6, 7, 5], new_tokens, device=device, max_num_batched_tokens=16)


@pytest.mark.exhaustive
def test_smollm2s_are_within_1e_3_of_transformers():
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL).encode("Once upon a time, in a small town by the sea,")
    assert_within_1e_3_of_transformers(SMOL, prompt, new_tokens=48, kv_cache_memory_bytes="64M", cpu_threads=2)


def test_they_are_the_same_bits_alone_in_a_batch_and_with_drafts(tiny_llama, draft_tokens):
    few = {"logprobs": 4, "allowed_tokens": [5, 6, 7], "frequency_penalty": 0.02}  # so that a lookup is often right
    requests = [([5, 6, 7, 5, 6], 40, Sampling(seed=seed, **few, **each)) for seed, each in enumerate(SETTINGS)]
    plain = probes.load(tiny_llama, logprobs_mode="processed_logprobs")
    alone = [generate(plain, [request])[0] for request in requests]
    speculating = probes.load(tiny_llama, logprobs_mode="processed_logprobs", speculative_config={"method": "ngram"})
    for outputs, expected in zip(generate(speculating, requests), alone, strict=True):
        assert [(each.token, each.logprobs) for each in outputs] == [(each.token, each.logprobs) for each in expected]
    proposed, accepted = draft_tokens()
    assert proposed > accepted > 0
