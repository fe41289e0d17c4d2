"""Other ways to run the same shape, on the same requests."""

import json
import sys
import time

import torch

from benchmarks.gpu_check.client import Client, as_arguments, logged, measure_single_requests, measure_throughput
from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.reference import reference_model
from benchmarks.gpu_check.workload import WORKLOADS, Workload
from octavo_runtime.model_files import ModelFiles
from tests.support.services import Service

_SAMPLED_REQUESTS = 2  # one at a time, all of them would take an hour


def measure_transformers(workload: Workload) -> None:
    model = reference_model(workload)

    def generate(prompt: list[int], count: int) -> int:
        ids = torch.tensor([prompt], device=workload.device)
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        (tokens,) = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits).tolist()
        return len(tokens) - len(prompt)

    requests = workload.mixed_requests()[:_SAMPLED_REQUESTS]
    generate(requests[0][0], 4)
    start = time.perf_counter()
    count = sum(generate(*request) for request in requests)
    report(throughput=count / (time.perf_counter() - start))


def measure_vllm(workload: Workload) -> None:
    client = Client()
    flags = {
        "model": ModelFiles.open(workload.model).folder,
        "load_format": "dummy",
        "hf_overrides": json.dumps({"architectures": ["LlamaForCausalLM"]}),
        "dtype": workload.dtype,
        "max_model_len": workload.max_model_len,
        "host": "127.0.0.1",
        "port": client.port,
    }
    command = ["env", "VLLM_NO_USAGE_STATS=1", sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    with logged(Service(*as_arguments(flags), command=command)) as server:
        client.wait_for(server)
        measure_single_requests(client, workload)
        measure_throughput(client, workload)


if __name__ == "__main__":
    device, peer = sys.argv[1:]
    {"transformers": measure_transformers, "vllm": measure_vllm}[peer](WORKLOADS[device])
