"""Failover, routing and overload, on a real model."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp

from benchmarks.common import chat, computed_tokens, run_named, timed, token_ids
from octavo_runtime.resources import allow_many_connections
from tests.support.chaos import complete_all
from tests.support.servers import SMOL, Server
from tests.support.services import wait_until


def _kill_under_streams(server, role, seed):
    chance, arrivals = random.Random(seed), [[] for _ in range(4)]

    def read(prompt, times):
        times.extend(time.perf_counter() for _ in server.stream(prompt, max_tokens=100, ignore_eos=True))

    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(read, token_ids(chance, 32), times) for times in arrivals]
        wait_until(lambda: all(len(times) > 20 for times in arrivals))
        victim = server.child(role, 0)
        assert server.metric("octavo_requests_in_flight", engine="1") < len(streams)
        start = time.perf_counter()
        victim.kill()
        while server.metric("octavo_requests_in_flight", engine="1") < len(streams):
            assert not any(stream.done() for stream in streams)
            time.sleep(0.005)
        resubmitted = time.perf_counter() - start
        for stream in streams:
            stream.result()
    return resubmitted, max(later - earlier for times in arrivals for earlier, later in itertools.pairwise(times))


def failover():
    with Server("serve", SMOL, "-dp", 2) as server:
        for role in ("engine", "worker"):
            rounds = []
            for seed in range(3):
                server.wait_for_replicas(2)
                rounds.append(_kill_under_streams(server, role, f"{role} {seed}"))
            resubmitted, pause = ([round(1000 * value) for value in values] for values in zip(*rounds, strict=True))
            print(f"SIGKILL on one {role}: on the other replica after {resubmitted} ms; longest pause {pause} ms")


def engine_restart():
    with Server("serve", SMOL) as server:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            server.children("engine")[0].kill()
            server.wait_for_replicas(0)
            server.wait_for_replicas(1)
            seconds.append(round(time.perf_counter() - start, 2))
            time.sleep(1)
    print(f"from killing the engine until a new one serves with the same worker: {seconds} s")


def _kill_engine_under_queue(server, done, total, kills):
    """At even intervals of the work. Returns the seconds with no replica."""
    outages = 0
    for kill in range(1, kills + 1):
        while server.metric("vllm:request_success_total") < done + total * kill / (kills + 2):
            time.sleep(0.2)
        start = time.perf_counter()
        server.children("engine")[0].kill()
        server.wait_for_replicas(0)
        server.wait_for_replicas(1)
        outages += time.perf_counter() - start
    return outages


def deep_queue():
    allow_many_connections()
    with Server("serve", SMOL, "--max-num-queued-reqs", 4096) as server, ThreadPoolExecutor() as pool:
        chance, texts, seconds = random.Random(0), [], []
        bodies = [{"prompt": token_ids(chance, 8), "max_tokens": 6, "seed": seed} for seed in range(2000)]
        for kills in (0, 3):
            done = server.metric("vllm:request_success_total")
            killing = pool.submit(_kill_engine_under_queue, server, done, total=len(bodies), kills=kills)
            found, elapsed = timed(lambda: complete_all(server, bodies))
            texts.append(found)
            seconds.append(elapsed - killing.result())
    assert texts[0] == texts[1]
    print(f"2,000 queued requests: {seconds[0]:.1f} s; with three engine kills, {seconds[1]:.1f} s", end=" ")
    print(f"and {killing.result():.1f} s of outages; ratio {seconds[1] / seconds[0]:.2f}, with the same texts")


def routing():
    """The 16 conversations end at 5,376 tokens in all, and each pool holds 3,584."""
    computed = {}
    for policy in ("round-robin", "cache"):
        with Server("serve", SMOL, "-dp", 2, "--num-gpu-blocks-override", 224, "--routing", policy) as server:
            server.wait_for_replicas(2)
            records = chat(server, 0, conversations=16, clients=2, turns=6, system=0, message=48, answer=8)
        computed[policy] = computed_tokens(records)
    print(f"prompt tokens computed: {computed}; ratio {computed['cache'] / computed['round-robin']:.0%}")


async def _flood(server, rate, seconds):
    chance, statuses, refusals, memory = random.Random(0), Counter(), [], []

    async def send(http):
        start, body = time.perf_counter(), {"prompt": token_ids(chance, 16), "max_tokens": 16, "ignore_eos": True}
        async with http.post(f"{server.url}/v1/completions", json=body) as reply:
            await reply.read()
        statuses[reply.status] += 1
        refusals.extend([time.perf_counter() - start] if reply.status == 429 else [])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http, asyncio.TaskGroup() as tasks:
        start, children = time.perf_counter(), [server.children(role)[0] for role in ("api", "engine", "worker")]
        for number in range(total := int(rate * seconds)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            tasks.create_task(send(http))
            if (number + 1) % (total // 4) == 0:
                memory.append([child.memory_info().rss >> 20 for child in children])
    return statuses, refusals, memory


def overload():
    """The pool is small, so that the prefix cache has filled it before memory is first read."""
    with Server("serve", SMOL, "--max-num-queued-reqs", 128, "--num-gpu-blocks-override", 512) as server:
        chance = random.Random(1)
        _, seconds = timed(lambda: server.complete([token_ids(chance, 16) for _ in range(128)], ignore_eos=True))
        statuses, refusals, memory = asyncio.run(_flood(server, 10 * 128 / seconds, 60))
    print(f"it serves {128 / seconds:.1f} requests/s; at ten times that for 60 s: {dict(statuses)}")
    print(f"a 429 took {statistics.median(refusals) * 1e3:.0f} ms, and at most {max(refusals) * 1e3:.0f} ms")
    print(f"MiB of gateway, engine and worker after each quarter: {memory}")


def health():
    bodies = [("/tokenize", {"prompt": "word soup " * 100_000}), ("/v1/completions", {"prompt": [12345] * 150_000})] * 4
    with Server("serve", SMOL) as server, ThreadPoolExecutor(4) as pool:
        busy, waits = [pool.submit(server.post, *body) for body in bodies], []
        while not all(each.done() for each in busy):
            waits.append(timed(server.status)[1])
    print(
        f"/health beside 1 MB prompts: {statistics.median(waits) * 1e3:.0f} ms, and at most {max(waits) * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    run_named(failover, engine_restart, deep_queue, routing, overload, health)
