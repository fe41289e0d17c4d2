"""Seeded streams and seeded faults against a server with several replicas."""

import asyncio
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import aiohttp
import psutil
from requests import post

from octavo_runtime.status import probe
from tests.support.servers import events
from tests.support.services import is_gone, wait_until

FAULTS = list(itertools.product((signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM), ("engine", "worker")))
FLAGS = "-dp", 2, "--stall-timeout", 3
POISONS = [66] * 5, [67] * 5  # see faulty/sitecustomize.py
_WORDS = (
    "the",
    "tide",
    "came",
    "in",
    "slowly",
    "and",
    "a",
    "heron",
    "stood",
    "by",
    "old",
    "stone",
    "bridge",
    "at",
    "dawn",
)
_LIST = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 9, "maxItems": 30}
_TOOLS = [{"function": {"name": "note", "parameters": {"properties": {"lines": _LIST}, "required": ["lines"]}}}]
_VARIATIONS = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"stop": ["e t", ". "], "min_tokens": 12},
    {"n": 3},
    {"logprobs": 2},
    {"structured_outputs": {"json": _LIST}},
]


def with_bugs(folder):
    """The environment for a server whose services have the stand-ins for bugs."""
    paths = filter(None, [str(Path(__file__).parent / "faulty"), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HUNG_MARK": f"{folder}/hung"}


def make_requests(seed, count, max_tokens):
    chance, made = random.Random(seed), []
    for index in range(count):
        text = " ".join(chance.choices(_WORDS, k=chance.randint(2, 30)))
        body = {"seed": index, "max_tokens": chance.randint(max_tokens // 2, max_tokens), "return_token_ids": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        for variation in chance.sample(_VARIATIONS, 2):
            body |= variation
        if index % 2:
            made.append(("/v1/completions", body | {"prompt": text, "echo": index % 4 == 1}))
        else:
            scores = {"logprobs": True, "top_logprobs": 2} if "logprobs" in body else {}
            body |= {"tools": _TOOLS, "tool_choice": "required", "structured_outputs": None} if index % 6 == 0 else {}
            made.append(("/v1/chat/completions", body | scores | {"messages": [{"role": "user", "content": text}]}))
    return made


def _join(total, part):
    """Merge a chunk as a client does: text and lists grow, and other values are replaced."""
    for name, value in part.items():
        if name == "tool_calls":
            for call in value:
                _join(total.setdefault(f"call {call['index']}", {}), call["function"])
        elif name == "content" and not value:
            continue
        elif isinstance(value, dict):
            _join(total.setdefault(name, {}), value)
        elif isinstance(value, str | list) and name in total:
            total[name] += value
        elif value is not None:
            total[name] = value


def read_stream(server, request):
    choices, usage = defaultdict(dict), None
    for event in filter(None, events(server.post(*request, stream=True))):
        assert "error" not in event, event
        for choice in event["choices"]:
            _join(choices[choice["index"]], choice)
        usage = event.get("usage")
    del usage["prompt_tokens_details"]
    return dict(choices), usage


class Load:
    """Clients that repeat the requests until told to stop, and compare each stream with its undisturbed run."""

    def __init__(self, server, requests, clients):
        self.server, self.requests, self.clients = server, requests, clients
        self.pool, self.ended, self.turns = ThreadPoolExecutor(clients + 2), threading.Event(), itertools.count()
        self.expected = list(self.pool.map(lambda request: read_stream(server, request), requests))
        self.running, self.seen = [], set()

    def repeat(self, name, work, pause=0):
        def run():
            count = 0
            try:
                while not count or not self.ended.wait(pause):
                    count += work()
            finally:
                self.ended.set()
            return {name: count}

        self.running.append(self.pool.submit(run))

    def start_streams(self):
        def stream():
            index = next(self.turns) % len(self.requests)
            assert read_stream(self.server, self.requests[index]) == self.expected[index], self.requests[index]
            self.seen.add(index)
            return 1

        for _ in range(self.clients):
            self.repeat("streams", stream)

    def start_queue(self, depth):
        """Each prompt is a request of its own, and all are sent at once."""
        bodies = [{"prompt": [5 + index % 50, 6], "seed": index, "max_tokens": 16} for index in range(depth)]
        expected = complete_all(self.server, bodies)

        def burst():
            assert complete_all(self.server, bodies) == expected
            return depth

        self.repeat("queued requests", burst, pause=2)

    def send_poison(self, prompt):
        reply = post(f"{self.server.url}/v1/completions", json={"prompt": prompt, "n": 2}, timeout=600)
        assert (reply.status_code, "crashed on this request" in reply.text) == (500, True), reply.text
        return 1

    def stop(self):
        self.ended.set()
        self.pool.shutdown()
        return sum((Counter(future.result()) for future in self.running), Counter())


def complete_all(server, bodies):
    """The text for each, with all in flight together."""

    async def complete(http, body):
        async with http.post(f"{server.url}/v1/completions", json=body) as reply:
            assert reply.status == 200, await reply.text()
            return (await reply.json())["choices"][0]["text"]

    async def run():
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            return await asyncio.gather(*(complete(http, body) for body in bodies))

    return asyncio.run(run())


def _status_path(process):
    (flag,) = [word for word in process.cmdline() if word.startswith("--status-address=")]
    return flag.removeprefix("--status-address=unix:")


def _strike(server, replicas, faults, chance):
    """One outage: of one replica, of several or of all, at once or in quick succession."""
    count = min(chance.choice((1, *range(1, replicas + 1))), len(faults))
    outage = [(faults.pop(), replica) for replica in chance.sample(range(replicas), count)]
    gap = chance.choice((0, 0, 0.3))
    time.sleep(chance.uniform(0, 0.4))
    struck = {}
    for (signum, role), replica in outage:
        try:
            process = server.child(role, replica)
            path = _status_path(process)
            # One that is stopped before its launcher has seen it ready is taken to be loading, and given minutes.
            if signum == signal.SIGSTOP:
                wait_until(partial(probe, path, "/readyz", 1), 240)
                time.sleep(0.25)
            process.send_signal(signum)
        except (ValueError, psutil.NoSuchProcess):  # a poisoned request has just ended it
            faults.append((signum, role))
        else:
            struck[process] = path
        time.sleep(gap)
    wait_until(lambda: all(map(is_gone, struck)), 60)
    wait_until(lambda: all(probe(path, "/readyz", 1) for path in struck.values()), 240)
    server.wait_for_replicas(replicas)


def run_chaos(server, requests, num_faults, seed, clients, replicas=2, queue=0, poison_every=None):
    """Returns what ran under the faults, and the faults. Only poisoned requests may fail, and nothing may change."""
    server.wait_for_replicas(replicas)
    chance, faults = random.Random(seed), list(itertools.islice(itertools.cycle(FAULTS), num_faults))
    chance.shuffle(faults)
    left, load = faults.copy(), Load(server, requests, clients)
    try:
        if queue:
            load.start_queue(queue)
        load.start_streams()
        if poison_every:
            poisons = itertools.cycle(POISONS)
            load.repeat("poisoned requests", lambda: load.send_poison(next(poisons)), pause=poison_every)
        while left and not load.ended.is_set():
            _strike(server, replicas, left, chance)
        wait_until(lambda: load.ended.is_set() or len(load.seen) == len(requests), 240)
    finally:
        counts = load.stop()
    server.wait_for_replicas(replicas)
    server.wait_until_idle()
    return counts, Counter(f"{signum.name} {role}" for signum, role in faults)
