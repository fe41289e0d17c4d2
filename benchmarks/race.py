"""`make race`: running servers take turns at the same workloads. docs/performance.md has the method."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from functools import partial
from typing import NamedTuple

import aiohttp

from benchmarks.common import in_turn, token_ids

SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 40, "min_p": 0, "ignore_eos": True}


class Workload(NamedTuple):
    clients: int
    conversations: list  # each a list of (prompt, output tokens), sent one after another
    shared: int = 0  # tokens that all prompts begin with

    @property
    def output_tokens(self):
        return sum(count for turns in self.conversations for _, count in turns)

    @property
    def new_prompt_tokens(self):
        """That a perfect prefix cache leaves to compute."""
        return self.shared + sum(len(turns[-1][0]) - self.shared for turns in self.conversations)


def single(chance):
    return Workload(clients=1, conversations=[[(token_ids(chance, 32), 128)] for _ in range(3)])


def batch(chance):
    lengths = random.Random(0)  # the same in every round
    turns = [(token_ids(chance, lengths.randint(16, 128)), lengths.randint(32, 128)) for _ in range(64)]
    return Workload(clients=32, conversations=[[turn] for turn in turns])


def long(chance):
    return Workload(clients=1, conversations=[[(token_ids(chance, 1900), 16)] for _ in range(2)])


def chat(chance):
    system = token_ids(chance, 512)
    conversations = []
    for _ in range(8):
        prompts = itertools.accumulate((token_ids(chance, 48) for _ in range(3)), initial=system)
        conversations.append([(prompt, 32) for prompt in prompts][1:])
    return Workload(clients=8, conversations=conversations, shared=len(system))


WORKLOADS = {workload.__name__: workload for workload in (single, batch, long, chat)}


async def _stream(session, body):
    counted = None
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if b'"usage":' in line:
                counted = (json.loads(line.partition(b":")[2])["usage"] or {}).get("completion_tokens")
    if counted != body["max_tokens"]:
        raise SystemExit(f"{reply.url} gave {counted} tokens for a max_tokens of {body['max_tokens']}")


async def _speed(url, workload, models):
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as session:
        async with session.get("/v1/models") as reply:
            models = models or [(await reply.json())["data"][0]["id"]]
        queue = zip(workload.conversations, itertools.cycle(models))

        async def client():
            for turns, model in queue:
                for prompt, count in turns:
                    streaming = {"stream": True, "stream_options": {"include_usage": True}}
                    await _stream(
                        session, {"model": model, "prompt": prompt, "max_tokens": count} | SAMPLING | streaming
                    )

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(workload.clients)))
        return workload.output_tokens / (time.perf_counter() - start)


def speed(url, workload, models=()):
    """Output tokens a second. The conversations go to `models` in turn; by default, to the server's first."""
    return asyncio.run(_speed(url, workload, models))


def limit(workload, arguments):
    """The speed if each step took only the longer of reading the weights and multiplying by them."""
    flop_seconds = 2 * arguments.parameters / (arguments.gflops * 1e9)
    read_seconds = arguments.weight_bytes / (arguments.gigabytes_per_second * 1e9)
    step_seconds = max(read_seconds, workload.clients * flop_seconds)
    seconds = workload.new_prompt_tokens * flop_seconds + workload.output_tokens / workload.clients * step_seconds
    return workload.output_tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL", help="the first is set against each other")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    limits = parser.add_argument_group("with all of these, the first server's share of the machine's limit is shown")
    for name in ("--parameters", "--weight-bytes", "--gflops", "--gigabytes-per-second"):
        limits.add_argument(name, type=float)
    arguments = parser.parse_args()
    urls = dict(server.split("=", 1) for server in arguments.servers)
    chance = random.Random()  # unseeded, so that no prompt is in a cache from an earlier race

    warm_up = Workload(clients=2, conversations=[[(token_ids(chance, 32), 4)] for _ in range(2)])
    in_turn(urls, partial(speed, workload=warm_up))
    for name in arguments.workloads:
        speeds = {server: [] for server in urls}
        for _ in range(arguments.rounds):
            workload = WORKLOADS[name](chance)
            for server, found in in_turn(urls, partial(speed, workload=workload)).items():
                speeds[server].append(found)
        medians = {server: statistics.median(rounds) for server, rounds in speeds.items()}
        first = next(iter(medians.values()))
        cells = [f"{server} {median:.4g} ({first / median:.2f}x)" for server, median in medians.items()]
        if arguments.gflops:
            cells.append(f"{first / limit(workload, arguments):.0%} of the limit")
        print(f"{name:7}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
