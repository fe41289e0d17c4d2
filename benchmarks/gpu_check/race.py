"""Four loads over HTTP on one full-size shape, for Octavo or for vLLM in its default mode."""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check.client import Client, as_arguments, logged
from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.workload import RACES, WORKLOADS, Case, RaceLoads, prompt
from octavo_runtime.shapes import shape_folder
from tests.support.services import OCTAVO, Service

_VLLM = ["env", "VLLM_NO_USAGE_STATS=1", "VLLM_BATCH_INVARIANT=0", sys.executable, "-m", "vllm.entrypoints.cli.main"]

Request = tuple[list[int], int]  # a prompt, and the tokens to generate


def seconds_per_token(client: Client, request: Request) -> float:
    """From its first chunk on."""
    tokens, count = request
    body = {"prompt": tokens, "max_tokens": count, "ignore_eos": True, "temperature": 1.0}
    chunks = [(time.perf_counter(), chunk) for chunk in client.stream(**body, stream_options={"include_usage": True})]
    (first_time, _), (last_time, last) = chunks[0], chunks[-1]
    assert last["usage"]["completion_tokens"] == count, last
    return (last_time - first_time) / max(count - 1, 1)


def seconds_for(client: Client, requests: list[Request], clients: int = 1) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda request: seconds_per_token(client, request), requests))
    return time.perf_counter() - start


def measure(client: Client, loads: RaceLoads, vocab_size: int) -> None:
    rng = random.Random(0)

    def request(length: int, count: int) -> Request:
        return prompt(rng, length, vocab_size), count

    def batch(size: int, outputs: tuple[int, int]) -> list[Request]:
        return [request(rng.randint(*loads.batch_prompts), rng.randint(*outputs)) for _ in range(size)]

    def prompt_rate(length: int, repeats: int) -> float:
        return length / min(seconds_for(client, [request(length, 1)]) for _ in range(repeats))

    # vLLM may compile a kernel when it first meets a size of step.
    prompt_rate(loads.medium_prompt, repeats=1)
    seconds_for(client, batch(loads.clients, outputs=(1, loads.batch_outputs[0])), clients=loads.clients)

    gaps = [seconds_per_token(client, request(*loads.one_client)) for _ in range(2)]
    report(one_client=1 / statistics.mean(gaps))
    report(medium_prompt=prompt_rate(loads.medium_prompt, repeats=2))
    requests = batch(2 * loads.clients, outputs=loads.batch_outputs)
    report(many_clients=sum(count for _, count in requests) / seconds_for(client, requests, clients=loads.clients))
    report(long_prompt=prompt_rate(loads.long_prompt, repeats=1))


def write_model(case: Case, folder: Path) -> int:
    """Returns the size of its vocabulary."""
    shutil.copytree(shape_folder(case.shape), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | case.overrides
    (folder / "config.json").write_text(json.dumps(config))
    return int(config.get("text_config", config)["vocab_size"])


def main(device: str, name: str, server: str) -> None:
    workload = WORKLOADS[device]
    client = Client()
    flags = {
        "load_format": "dummy",
        "dtype": workload.dtype,
        "max_model_len": workload.race.max_model_len,
        "max_num_seqs": 2 * workload.race.clients,
        "host": "127.0.0.1",
        "port": client.port,
    }
    command = _VLLM if server == "vllm" else OCTAVO
    arguments = ["--language-model-only", *as_arguments(flags if server == "vllm" else flags | workload.flags)]
    with tempfile.TemporaryDirectory() as folder:
        vocab_size = write_model(RACES[device][name], Path(folder))
        start = time.monotonic()
        with logged(Service("serve", folder, *arguments, command=command)) as service:
            client.wait_for(service)
            report(start_seconds=time.monotonic() - start)
            measure(client, workload.race, vocab_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
