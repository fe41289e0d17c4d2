"""What the gateway and the engine cost, with a stand-in for the worker."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import uvloop

from benchmarks.common import cpu_seconds, run_named, token_ids
from octavo_proto import engine_pb2 as pb
from octavo_proto.engine_pb2_grpc import EngineStub
from octavo_runtime.resources import allow_many_connections
from tests.support.servers import SMOL, Server
from tests.support.services import Service

SECONDS = 3


@contextlib.contextmanager
def engine(*flags, running=256, blocks=1 << 26, step_seconds=0, env=None):
    stand_in = [sys.executable, *(["-P"] if env else []), "-m", "benchmarks.stand_in_worker"]
    with tempfile.TemporaryDirectory() as folder:
        address, worker = f"unix:{folder}/e", f"unix:{folder}/w"
        links = "--engine-address", address, "--worker-address", worker, "--max-num-queued-reqs", "100k"
        with (
            Service(worker, SMOL, running, blocks, step_seconds, command=stand_in, env=env),
            Service("engine", *links, *flags, env=env) as core,
        ):
            yield address, psutil.Process(core.process.pid)


def engine_step_seconds(*flags, output, step_seconds=0, env=None):
    """CPU time, or wall time if the worker is paced. 256 requests always run, sent straight over gRPC."""
    chance, ids, room = random.Random(0), itertools.count(), threading.Semaphore(512)
    prompts = [pb.Request(prompt_tokens=token_ids(chance, 256)) for _ in range(3000)]

    def requests():
        while room.acquire(timeout=60):
            request = prompts[number := next(ids)]
            request.id, request.max_tokens = number, output - (number % output if number < 256 else 0)
            yield pb.GatewayMessage(requests=[request])

    blocks = 256 * (256 + min(output, 3000) + 64) // 16  # so that arrivals evict
    with (
        engine(*flags, blocks=blocks, step_seconds=step_seconds, env=env) as (address, process),
        grpc.insecure_channel(address) as channel,
    ):
        tokens, start, clock = 0, None, time.monotonic if step_seconds else lambda: cpu_seconds(process)
        for message in EngineStub(channel).Generate(requests(), wait_for_ready=True):
            tokens += len(message.ids)
            for _ in message.finished:
                room.release()
            if start is None and tokens > 256 * 400:
                tokens, start = 0, clock()
            elif tokens > 256 * 2000:
                return (clock() - start) / (tokens / 256)


def step():
    flags = "--enable-prefix-caching", "--no-enable-prefix-caching"
    for name, output in (("256 decoding", 100_000), ("one ending and one arriving in every step", 256)):
        rounds = [[engine_step_seconds(flag, output=output) for flag in flags] for _ in range(3)]
        cached, plain = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
        print(f"{name}: {cached:.2f} ms of engine CPU a step; {plain:.2f} ms without prefix caching,", end=" ")
        print(f"which costs {(cached - plain) / 5:.1%} of a 5 ms step")
    rounds = [[engine_step_seconds(flag, output=256, step_seconds=0.005) for flag in flags] for _ in range(3)]
    cached, plain = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    print(f"the same with a worker that takes 5 ms: a step every {cached:.3f} ms; {plain:.3f} ms without")


@dataclass
class Cost:
    tokens_per_second: float
    tokens_per_event: float
    gateway: float  # CPU seconds for each token
    engine: float


class Reader(asyncio.Protocol):
    events = 0

    def data_received(self, data):
        Reader.events += data.count(b"data: ")


async def measure_streams(api, core, streams, context, running, models=(None,)):
    """The streams are dealt out among `models`."""
    chance, loop, gateway, transports = (
        random.Random(0),
        asyncio.get_running_loop(),
        psutil.Process(api.process.pid),
        [],
    )
    for model in itertools.islice(itertools.cycle(models), streams):
        fields = {"prompt": token_ids(chance, context), "max_tokens": 900_000, "stream": True, "ignore_eos": True}
        body = json.dumps(fields | {"model": model})
        transports.append((await loop.create_connection(Reader, "127.0.0.1", api.port))[0])
        transports[-1].write(
            f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )

    async def metric(name):
        return (await asyncio.to_thread(api.metric, name)) or 0

    deadline = time.monotonic() + 120
    while (
        await metric("octavo_requests_in_flight") < streams
        or await metric("vllm:prompt_tokens_total") < running * context
    ):
        assert time.monotonic() < deadline, api.log()[-2000:]
        await asyncio.sleep(0.2)
    marks = []
    for _ in range(2):
        await asyncio.sleep(SECONDS if marks else 1)
        tokens = await metric("vllm:generation_tokens_total")
        marks.append((tokens, time.monotonic(), Reader.events, cpu_seconds(gateway), cpu_seconds(core)))
    for transport in transports:
        transport.abort()
    tokens, seconds, events, *cpu = (after - before for before, after in zip(*marks, strict=True))
    return Cost(tokens / seconds, tokens / events, *(each / tokens for each in cpu))


def stream(running, waiting=0, context=100, step_seconds=0, env=None):
    with (
        engine(running=running, step_seconds=step_seconds, env=env) as (address, core),
        Server("api", SMOL, "--engine-address", address, "--engine-metrics", env=env) as api,
    ):
        cost = uvloop.run(measure_streams(api, core, running + waiting, context, running))
    print(
        f"  {running} running, {waiting} waiting, {context} of context: {cost.tokens_per_second:,.0f} tokens/s, "
        f"{cost.tokens_per_event:.1f} an event; "
        f"CPU a token: gateway {cost.gateway * 1e6:.1f} us, engine {cost.engine * 1e6:.1f} us"
    )
    return cost


def gateway():
    print("a worker that answers at once, and one that takes 12 ms:")
    stream(256)
    stream(256, step_seconds=0.012)


def growth():
    """The worker is paced to 10,000 tokens a second, so that on both sides each token is an event of its own."""
    for name, small, large in (
        ("100 to 1,000 streams", {"running": 100}, {"running": 1000}),
        ("1,000 to 10,000 waiting", {"running": 256, "waiting": 1000}, {"running": 256, "waiting": 10000}),
        ("3,000 to 30,000 of context", {"running": 256, "context": 3000}, {"running": 256, "context": 30000}),
    ):
        before, after = (stream(**side, step_seconds=side["running"] / 10_000) for side in (small, large))
        ratio = (after.gateway + after.engine) / (before.gateway + before.engine)
        print(f"{name}: {ratio:.2f} times the CPU for each token")


def environment_of(checkout):
    """In which the services and the stand-in worker come from that checkout."""
    packages = [checkout, *(checkout / name for name in ("proto", "runtime", "sdk")), *checkout.glob("services/*")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}


def beside():
    """The working tree beside the checkout that BASELINE names, in alternating rounds."""
    if "BASELINE" not in os.environ:
        print("set BASELINE to another checkout to compare with it")
        return
    environments = [environment_of(Path(folder).resolve()) for folder in (os.environ["BASELINE"], ".")]
    measures = {
        "engine CPU a step, 256 decoding": lambda env: engine_step_seconds(output=100_000, env=env),
        "the same, one ending and one arriving in each": lambda env: engine_step_seconds(output=256, env=env),
        "gateway tokens/s, worker unpaced": lambda env: stream(256, env=env).tokens_per_second,
        "gateway tokens/s, worker at 12 ms": lambda env: stream(256, step_seconds=0.012, env=env).tokens_per_second,
    }
    for name, measure in measures.items():
        rounds = [list(map(measure, environments)) for _ in range(3)]
        ratios = [round(new / old, 2) for old, new in rounds]
        print(f"{name}: {statistics.median(ratios):.2f} times the baseline's {ratios}", flush=True)


def idle():
    with Server("serve", SMOL) as server:
        server.complete("a")
        time.sleep(2)
        family = [psutil.Process(server.process.pid), *server.children()]
        before = sum(map(cpu_seconds, family))
        time.sleep(20)
        print(f"serve and its three children: {(sum(map(cpu_seconds, family)) - before) / 20:.1%} of a core")


if __name__ == "__main__":
    allow_many_connections()
    run_named(step, gateway, growth, beside, idle)
