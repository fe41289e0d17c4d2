"""Seeded streams and seeded faults against a server with two replicas."""

import itertools
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from octavo_runtime.status import probe
from tests.support.servers import events
from tests.support.services import is_gone, wait_until

FAULTS = list(itertools.product((signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM), ("engine", "worker")))
FLAGS = "-dp", 2, "--stall-timeout", 3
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


def read_stream(server, request, on_chunk=lambda: None):
    choices, usage = defaultdict(dict), None
    for event in filter(None, events(server.post(*request, stream=True))):
        assert "error" not in event, event
        on_chunk()
        for choice in event["choices"]:
            _join(choices[choice["index"]], choice)
        usage = event.get("usage")
    del usage["prompt_tokens_details"]
    return dict(choices), usage


def _status_path(process):
    (flag,) = [word for word in process.cmdline() if word.startswith("--status-address=")]
    return flag.removeprefix("--status-address=unix:")


def _inject(server, faults, chance, chunks, ended):
    def settle():
        """Three crashes with no progress between them mark a request as poisoned, so let every client advance."""
        server.wait_for_replicas(2)
        before = chunks.copy()
        wait_until(lambda: ended.is_set() or all(now > then for now, then in zip(chunks, before, strict=True)), 120)

    while faults and not ended.is_set():
        settle()
        struck, status_paths = [], []
        for replica in chance.sample((0, 1), min(chance.choice((1, 1, 2)), len(faults))):  # now and then, both
            time.sleep(chance.uniform(0.2, 0.6))
            signum, role = faults.pop()
            struck.append(server.child(role, replica))
            status_paths.append(_status_path(struck[-1]))
            struck[-1].send_signal(signum)
        wait_until(lambda: all(map(is_gone, struck)), 60)  # noqa: B023
        # The gateway may not have noticed yet, and a successor that is stopped while it loads is given minutes.
        wait_until(lambda: all(probe(path, "/readyz", 1) for path in status_paths), 240)  # noqa: B023
    settle()


def run_chaos(server, requests, num_faults, seed, clients):
    """Returns how many streams ran under the faults, and the faults. Every stream must equal its undisturbed run."""
    server.wait_for_replicas(2)
    with ThreadPoolExecutor(clients) as pool:
        expected = list(pool.map(lambda request: read_stream(server, request), requests))
        chance, faults = random.Random(seed), list(itertools.islice(itertools.cycle(FAULTS), num_faults))
        chance.shuffle(faults)
        turns, chunks, ended = itertools.count(), [0] * clients, threading.Event()

        def client(number):
            def count_chunk():
                chunks[number] += 1

            streams = 0
            try:
                while (turn := next(turns)) < len(requests) or not ended.is_set():
                    index = turn % len(requests)
                    assert read_stream(server, requests[index], count_chunk) == expected[index], requests[index]
                    streams += 1
            finally:
                ended.set()
            return streams

        running = [pool.submit(client, number) for number in range(clients)]
        try:
            _inject(server, faults.copy(), chance, chunks, ended)
        finally:
            ended.set()
        streams = sum(future.result() for future in running)
    server.wait_for_replicas(2)
    server.wait_until_idle()
    return streams, Counter(f"{signum.name} {role}" for signum, role in faults)
