"""What further models cost a gateway, with a stand-in for each worker, and what idle ones cost `octavo serve`."""

import asyncio
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import requests
import uvloop

from benchmarks.common import cpu_seconds, run_named
from benchmarks.control_plane import engine, measure_streams
from octavo_runtime.resources import allow_many_connections
from tests.support.servers import SMOL, Server

MODELS = 10
STREAMS = 256
ROUNDS = 7
SECONDS = 15  # each measurement includes one scrape of /metrics, and this is Prometheus's usual interval
STEP_SECONDS = STREAMS / 5000  # slow enough for each token to be an event of its own, with two gateways on 2 cores


def list_models(file, addresses):
    """Each of `addresses` is a model's engine, or a list of its engines."""
    entries = [{"served-model-name": f"m{place}", "engine-address": each} for place, each in enumerate(addresses)]
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps({"models": entries}))
    draft.replace(file)


@contextlib.contextmanager
def gateway_of(addresses, replicas):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "models.json")
        list_models(file, addresses)
        with Server("api", SMOL, "--models-file", file, "--engine-metrics", "--disable-log-requests") as api:
            api.wait_for_replicas(replicas)
            yield api, file


def token_cost():
    """Each case runs at the same time as a gateway with one model, since a shared host's speed drifts by more than 5%.

    The first case is the same as that baseline, so its ratio shows the noise that is left.
    """
    with contextlib.ExitStack() as stack:
        names = [f"m{place}" for place in range(MODELS)]
        (own, core), *engines = [
            stack.enter_context(engine("--served-model-name", each, step_seconds=STEP_SECONDS))
            for each in (names[0], *names)
        ]
        addresses = [address for address, _ in engines]
        baseline, _ = stack.enter_context(gateway_of([own], replicas=1))
        one, _ = stack.enter_context(gateway_of(addresses[:1], replicas=1))
        all_ten, _ = stack.enter_context(gateway_of(addresses, replicas=MODELS))
        replicated, _ = stack.enter_context(gateway_of([addresses], replicas=MODELS))

        async def microseconds(api, models):
            cost = await measure_streams(api, core, STREAMS, context=100, running=0, models=models, seconds=SECONDS)
            return cost.gateway * 1e6

        async def beside_baseline(api, models):
            costs = await asyncio.gather(microseconds(api, models), microseconds(baseline, names[:1]))
            for each in (api, baseline):
                await asyncio.to_thread(each.wait_until_idle)
            return costs

        cases = {
            "one model listed": (one, names[:1]),
            f"{MODELS} listed, and all streams on one": (all_ten, names[:1]),
            f"{MODELS} listed, and the streams spread over them": (all_ten, names),
            f"one listed, and the streams spread over its {MODELS} replicas": (replicated, names[:1]),
        }
        rounds = [[uvloop.run(beside_baseline(*case)) for case in cases.values()] for _ in range(ROUNDS)]
    for name, pairs in zip(cases, zip(*rounds, strict=True), strict=True):
        ratios = sorted(cost / baseline_cost for cost, baseline_cost in pairs)
        cost = statistics.median(cost for cost, _ in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}: {cost:.1f} us of gateway CPU a token, {statistics.median(ratios):.3f} times ({spread})")


def pauses():
    """The longest gap in one model's stream of 100 tokens a second, while a second model comes and goes."""
    with (
        engine("--served-model-name", "m0", step_seconds=0.01) as (first, _),
        engine("--served-model-name", "m1") as (second, _),
        gateway_of([first], replicas=1) as (api, file),
    ):

        def longest_gap(addresses):
            stream = api.stream("a", model="m0", max_tokens=600, ignore_eos=True)
            next(stream)
            list_models(file, addresses)
            times = [time.monotonic(), *(time.monotonic() for _ in stream)]
            assert len(requests.get(f"{api.url}/v1/models", timeout=10).json()["data"]) == len(addresses)
            return max(later - earlier for earlier, later in itertools.pairwise(times))

        cases = {"no change": [first], "adding a model": [first, second], "removing it": [first]}
        rounds = [[longest_gap(addresses) for addresses in cases.values()] for _ in range(ROUNDS)]
    for name, gaps in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(gaps):.2f} s, and at most {max(gaps):.2f} s")


def idle_models():
    for count in (1, 4):
        entries = [{"served-model-name": f"m{place}"} for place in range(count)]
        with tempfile.NamedTemporaryFile("w") as config:
            json.dump({"model": SMOL, "models": entries}, config)
            config.flush()
            with Server("serve", "--config", config.name) as server:
                for entry in entries:
                    server.complete("a", model=entry["served-model-name"])
                time.sleep(2)
                family = [psutil.Process(server.process.pid), *server.children()]
                before = sum(map(cpu_seconds, family))
                time.sleep(20)
                print(f"{count} idle: {(sum(map(cpu_seconds, family)) - before) / 20:.1%} of a core")


if __name__ == "__main__":
    allow_many_connections()
    run_named(token_cost, pauses, idle_models)
