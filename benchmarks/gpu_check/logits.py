"""The whole model's logprobs against transformers in float32. Its own error in 16 bits gives the tolerance."""

import gc
import random
import sys
from typing import Any

import torch

from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.reference import compute_in_float32, reference_model
from benchmarks.gpu_check.workload import WORKLOADS, prompt
from octavo_proto.steps import Sampling
from tests.support.in_process import generate, load

_TOLERANCE = 2  # times transformers' own error


@torch.no_grad()
def reference_logprobs(model: Any, prompts: list[list[int]], results: list[list[Any]]) -> torch.Tensor:
    """Of the tokens that Octavo ranked highest, at each place where it chose one."""
    found = []
    for tokens, outputs in zip(prompts, results, strict=True):
        ids = torch.tensor([tokens + [output.token for output in outputs[:-1]]], device=model.device)
        logits = model(ids, logits_to_keep=len(outputs), use_cache=False).logits[0]
        top_tokens = torch.tensor([output.logprobs.top_tokens for output in outputs])
        found.append(logits.float().log_softmax(-1).cpu().gather(1, top_tokens))
    return torch.cat(found)


def main(device: str) -> None:
    workload = WORKLOADS[device]
    prompts = [prompt(random.Random(length), length) for length in workload.checked_prompts]
    flags = workload.flags | {"max_model_len": 2 * max(workload.checked_prompts), "kv_cache_memory_bytes": "1G"}
    requests = [(tokens, workload.checked_tokens, Sampling(logprobs=20)) for tokens in prompts]
    results = generate(load(workload.model, dtype=workload.dtype, **flags), requests)
    assert all(output.logprobs for outputs in results for output in outputs), results
    ours = torch.tensor([output.logprobs.top_logprobs for outputs in results for output in outputs])
    assert ours.isfinite().all(), ours
    gc.collect()
    torch.cuda.empty_cache()

    model = reference_model(workload)
    theirs = reference_logprobs(model, prompts, results)
    compute_in_float32(model)
    exact = reference_logprobs(model, prompts, results)
    error = (ours - exact).abs().max().item()
    their_error = (theirs - exact).abs().max().item()
    report(error=error, transformers_error=their_error)
    assert error <= _TOLERANCE * their_error


if __name__ == "__main__":
    main(*sys.argv[1:])
