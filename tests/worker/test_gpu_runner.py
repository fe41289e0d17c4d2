"""Whole models through the GPU's path: on a GPU if asked, and otherwise interpreted, with stand-in graphs."""

import os

import pytest
import torch

from octavo_proto.steps import Sampling
from tests.support.in_process import generate, load
from tests.support.tiny_models import reference_logprobs, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
FLAGS = {"device": "cuda" if ON_GPU else "interpreter", "kv_cache_memory_bytes": "16M", "max_num_seqs": 5}
FLAGS["max_num_batched_tokens"] = 600 if ON_GPU else 12
# Three and then five running requests are padded, and the longest prompt is chunked.
PROMPTS = [[7], [9, 8, 7], list(range(10, 30))] + [list(range(5, 300)), list(range(300, 0, -1))] * ON_GPU
NEW_TOKENS = 40 if ON_GPU else 3


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"] if ON_GPU else ["float16"])
def test_against_transformers(model, dtype):
    tolerance = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 0.4}[dtype]
    results = generate(load(model, dtype=dtype, **FLAGS), [(p, NEW_TOKENS, Sampling(logprobs=5)) for p in PROMPTS])
    sequences = [
        prompt + [output.token for output in outputs] for prompt, outputs in zip(PROMPTS, results, strict=True)
    ]
    for outputs, reference in zip(results, reference_logprobs(model, sequences), strict=True):
        for output, expected in zip(outputs, reference[-NEW_TOKENS - 1 : -1], strict=True):
            assert output.token == output.logprobs.top_tokens[0]
            assert expected[output.token] >= expected.max() - 2 * tolerance
            assert output.logprobs.top_logprobs == pytest.approx(
                expected[output.logprobs.top_tokens].tolist(), abs=tolerance
            )


def test_padded_graphs_in_a_batch_give_the_bits_of_eager_steps_alone(tmp_path):
    flags = FLAGS | {"batch_invariant": True, "dtype": "bfloat16" if ON_GPU else "float16"}
    sampling = Sampling(seed=1, temperature=1.0, top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    model, requests = save_model(tmp_path), [(prompt, NEW_TOKENS, sampling) for prompt in PROMPTS]
    together, eager = generate(load(model, **flags), requests), load(model, enforce_eager=True, **flags)
    for outputs, request in zip(together, requests, strict=True):
        (alone,) = generate(eager, [request])
        assert [(o.token, o.logprobs) for o in outputs] == [(o.token, o.logprobs) for o in alone]


if ON_GPU:

    def test_launching_steps_never_waits_for_the_device(model):
        worker = load(model, **FLAGS)
        launch = worker[0].launch

        def strict_launch(step):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        worker[0].launch = strict_launch
        sampling = Sampling(temperature=1.0, logit_bias={3: 1.0}, logprobs=2)
        assert all(len(outputs) == 20 for outputs in generate(worker, [(prompt, 20, sampling) for prompt in PROMPTS]))
