"""Octavo's speed, in one of its configurations. Each figure is reported as soon as it is known."""

import argparse
import random
import tempfile
import threading
import time
from typing import Any

from benchmarks.gpu_check.client import Client, logged, measure_single_requests, measure_throughput
from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.timing import StepClock, costliest_kernels, seconds
from benchmarks.gpu_check.workload import WORKLOADS, Workload, prompt
from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_runtime.model_files import ModelFiles
from octavo_worker.link import serve_engines
from octavo_worker.models.registry import read_config
from tests.support.in_process import generate, load
from tests.support.services import Service


class Speed:
    def __init__(self, workload: Workload, model: str, flags: dict[str, Any]) -> None:
        self._workload = workload
        self._model = model
        self._config = read_config(ModelFiles.open(model))
        self._worker = load(
            model, dtype=workload.dtype, max_model_len=workload.max_model_len, **workload.flags, **flags
        )
        self._runner, info = self._worker
        self._block_size = info.capacity.block_size

    def basics(self) -> None:
        report(decode_rate=self._decode_rate(context=1, sampling=Sampling()))
        self.prompts("short")

    def decoding(self) -> None:
        config = self._config
        weight_bytes = 2 * (config.layer_parameters + config.vocab_size * config.hidden_size)
        rate = self._decode_rate(context=1, sampling=Sampling())
        report(decode_rate=rate, decode_bandwidth=weight_bytes * rate)
        report(top_p_decode_rate=self._decode_rate(context=1, sampling=Sampling(temperature=1.0, top_p=0.95)))
        report(long_decode_rate=self._decode_rate(context=self._workload.prompt_lengths["long"], sampling=Sampling()))

    def prompts(self, name: str) -> None:
        length = self._workload.prompt_lengths[name]
        requests = self._prompt_requests(length)
        rate = len(requests) * length / seconds(lambda: generate(self._worker, requests), self._workload.device)
        report(**{f"{name}_prompt_length": length, f"{name}_prompt_rate": rate})
        if self._model == self._workload.model:  # in which every token meets every weight
            config = self._config
            attention = (
                config.num_hidden_layers * config.num_attention_heads * config.head_size * length
            )  # causal: half
            report(**{f"{name}_prompt_flops": 2 * (config.layer_parameters + attention) * rate})

    def long_decode_beside_a_prompt(self) -> None:
        lengths = self._workload.prompt_lengths
        new_prompt = self._arrival(0, length=lengths["short"], computed=0)
        long_decode = self._arrival(1, length=lengths["long"], computed=lengths["long"] - 1)
        report(prompt_step_seconds=self._step_seconds(new_prompt))
        report(mixed_step_seconds=self._step_seconds(new_prompt, long_decode))

    def profile(self) -> None:
        """After all that is timed in this process, since a profiler that has once run may slow launches."""
        workload = self._workload
        decode = [([1], workload.decode_tokens // 4 + 1, Sampling())]
        prompts = self._prompt_requests(workload.prompt_lengths["medium"])[:1]
        report(costliest_in_decode=costliest_kernels(lambda: generate(self._worker, decode), workload.device))
        report(costliest_in_prompt=costliest_kernels(lambda: generate(self._worker, prompts), workload.device))

    def serving(self, single_requests: bool = False) -> None:
        """Over HTTP, through a real gateway and engine. This process is the worker."""
        client = Client()
        with tempfile.TemporaryDirectory() as sockets:
            worker_address = f"unix:{sockets}/worker"
            engine_link = ("--engine-address", f"unix:{sockets}/engine")
            link_arguments = (worker_address, None, *self._worker, lambda _: None)
            threading.Thread(target=serve_engines, args=link_arguments, daemon=True).start()
            with (
                logged(Service("engine", *engine_link, "--worker-address", worker_address)) as engine,
                logged(Service("api", self._model, *engine_link, "--port", client.port)) as gateway,
            ):
                client.wait_for(engine, gateway)
                if single_requests:
                    measure_single_requests(client, self._workload)
                clock = StepClock(self._runner, self._workload.device)
                measure_throughput(client, self._workload)
                report(idle_share=clock.idle_share())

    def _decode_rate(self, context: int, sampling: Sampling) -> float:
        """Of one request. With two steps in flight, a launch follows the end of the step before the last."""
        count = self._workload.decode_tokens
        launch = self._runner.launch
        times = []

        def timed_launch(step: Step) -> Any:
            if step.counts:
                times.append(time.perf_counter())
            return launch(step)

        self._runner.launch = timed_launch
        generate(self._worker, [(prompt(random.Random(0), context), 1 + count, sampling)])
        self._runner.launch = launch
        return (count - 2) / (times[-1] - times[1 - count])

    def _prompt_requests(self, length: int) -> list[tuple[list[int], int, Sampling]]:
        rng = random.Random(0)
        return [(prompt(rng, length), 1, Sampling()) for _ in range(max(self._workload.prompt_tokens // length, 1))]

    def _arrival(self, request_id: int, length: int, computed: int) -> NewRequest:
        """Its keys are whatever the pool holds, which takes as long as the right ones."""
        return NewRequest(
            id=request_id,
            tokens=[1] * length,
            prompt_length=length,
            computed=computed,
            blocks=list(range(length // self._block_size + 1)),
            sampling=Sampling(),
            max_length=length + 1,
        )

    def _step_seconds(self, *arrivals: NewRequest) -> float:
        counts = {each.id: len(each.tokens) - each.computed for each in arrivals}

        def step() -> None:
            self._runner.reset()
            self._runner.launch(Step(new=list(arrivals), counts=counts))

        return seconds(step, self._workload.device, repeats=10 if self._workload.device == "cuda" else 1)


def measure_default(speed: Speed) -> None:
    speed.decoding()
    for name in ("short", "medium", "long"):
        speed.prompts(name)
    speed.long_decode_beside_a_prompt()
    speed.serving(single_requests=True)
    speed.profile()


def measure_invariant(speed: Speed) -> None:
    speed.basics()
    speed.prompts("long")
    speed.serving()


def measure_experts(speed: Speed) -> None:
    speed.basics()
    speed.serving()


CASES = {
    "speed": ({}, measure_default),
    "invariant": ({"batch_invariant": True}, measure_invariant),
    "experts": ({}, measure_experts),
    **{name: ({"quantization": name}, Speed.basics) for name in ("int4", "int8", "fp8")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--compile-only", action="store_true", help="start one layer, which fills Triton's cache")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.device]
    flags, measure = CASES[arguments.case]
    model = workload.experts_model if arguments.case == "experts" else workload.model
    if arguments.compile_only:
        small = {"hf_overrides": {"num_hidden_layers": 1}, "kv_cache_memory_bytes": "256M", "enforce_eager": True}
        Speed(workload, model=model, flags=flags | small)
    else:
        measure(Speed(workload, model=model, flags=flags))


if __name__ == "__main__":
    main()
