"""transformers' `generate`, one request at a time, on the first four requests of the throughput workload."""

import json
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.workload import WORKLOADS
from octavo_runtime.model_files import ModelFiles


def main(device: str) -> None:
    workload = WORKLOADS[device]
    config = AutoConfig.from_pretrained(ModelFiles.open(workload.model).folder)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, workload.dtype)).eval()

    def generate(prompt: list[int], count: int) -> int:
        ids = torch.tensor([prompt], device=device)
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return len(
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)[0].tolist()
        ) - len(prompt)

    sample = workload.mixed_requests()[:4]
    generate(sample[0][0], 4)
    start = time.perf_counter()
    tokens = sum(generate(*request) for request in sample)
    print(json.dumps({"throughput": tokens / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
