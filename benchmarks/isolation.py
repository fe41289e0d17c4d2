"""What one client's heaviest requests cost the others: pauses, waits and memory, at each limit and at a tenth of it.

The model is tiny, so that a step is short and what is measured is the work around it. Arguments select cases by
name, or by a pattern such as `echo*`.
"""

import asyncio
import contextlib
import fnmatch
import multiprocessing
import os
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import grpc
import psutil
import requests
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.common import cpu_seconds
from benchmarks.heavy_requests import (
    CHAT,
    HEAVY,
    HEAVY_KEY,
    WITH_IMAGES,
    WITH_SLOW_TEMPLATE,
    WITH_TILES,
    Unread,
    ids,
    part,
)
from octavo_runtime.resources import allow_many_connections
from tests.support.pictures import asking, noise, save_vision_model
from tests.support.servers import SMOL, Server
from tests.support.services import wait_until
from tests.support.tiny_models import random_model

ROLES = ("api", "engine", "worker")
SHARES = (0.1, 1)
CONTEXT = 32768
PYTHON_BATCH = "generate_50k_prompts"
HEAVY_SECONDS = 3  # after which the heavy client hangs up
IMAGE_SECONDS = 300  # or, with images, so long that they are encoded and answered
PROMISED_SECONDS = 0.5
BYSTANDER = {"x-api-key": "bystander"}  # a server with no keys ignores it
# As Gemma 4's, it searches the earlier messages for each message.
QUADRATIC_TEMPLATE = (
    "{% for m in messages %}{% set previous = namespace(role=none) %}{% for index in range(loop.index0 - 1, -1, -1) %}"
    "{% if not previous.role and messages[index].role != 'tool' %}{% set previous.role = messages[index].role %}"
    "{% endif %}{% endfor %}{{ m.role if m.role != previous.role }}:{{ m.content }}{% endfor %}"
)
_forks = multiprocessing.get_context("fork")


@contextlib.contextmanager
def tiny_model(**tokenizer_options):
    """With a real tokenizer, since grammars and allowed ids cost by the vocabulary."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, **tokenizer_options)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = random_model("llama", vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **shape, **heads)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


@contextlib.contextmanager
def tiny_vision_model(family):
    with tempfile.TemporaryDirectory() as folder:
        save_vision_model(folder, family, max_position_embeddings=CONTEXT, num_hidden_layers=1)
        yield folder


def short_prompt():
    return "/v1/completions", {"prompt": "b"}


def long_chat():
    """Long enough to be rendered and tokenized on the threads."""
    return CHAT, {"messages": [{"role": "user", "content": " international" * 300}]}


def new_image():
    return CHAT, {"messages": asking(noise(32, 32, seed=None))}


class Watch:
    """Threads that stand for the other clients, and one that samples memory."""

    def __init__(self, processes, server=None, newcomer=short_prompt):
        self.pause = 0  # the longest between two tokens of a stream
        self.wait = 0  # the longest for a new client's first token
        self.probe = 0  # the longest for /livez, which needs the gateway's loop and no step
        self.refusals = 0
        self.peak_bytes = dict.fromkeys(processes, 0)
        self.errors = []
        self._processes = processes
        self._server = server
        self._newcomer = newcomer
        self._is_streaming = threading.Event()
        self._is_over = threading.Event()
        clients = [self._stream, self._stream_under_a_grammar, self._arrive, self._ask_livez]
        works = [self._sample, *clients] if server else [self._sample]
        self._threads = [threading.Thread(target=self._repeat, args=[work]) for work in works]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        if self._server:
            self._is_streaming.wait(60)
        return self

    def __exit__(self, *exception):
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, work):
        try:
            while not self._is_over.is_set():
                work()
        except (AssertionError, KeyError, psutil.Error, requests.RequestException) as error:
            self.errors.append(error)

    def _sample(self):
        for role, process in self._processes.items():
            self.peak_bytes[role] = max(self.peak_bytes[role], process.memory_info().rss)
        time.sleep(0.02)

    def _stream_under_a_grammar(self):
        self._stream(guided_regex="[a-z ]+", min_tokens=CONTEXT - 9)

    def _stream(self, **fields):
        last = None
        events = self._server.stream("a", BYSTANDER, max_tokens=CONTEXT - 9, ignore_eos=True, **fields)
        with contextlib.closing(events):
            for event in filter(None, events):
                assert "error" not in event, event
                now = time.monotonic()
                self.pause = max(self.pause, now - (last or now))
                last = now
                self._is_streaming.set()
                if self._is_over.is_set():
                    return

    def _arrive(self):
        path, body = self._newcomer()
        start = time.monotonic()
        self.refusals += not self._server.post(path, body | {"max_tokens": 1}, headers=BYSTANDER).ok
        self.wait = max(self.wait, time.monotonic() - start)
        time.sleep(0.1)

    def _ask_livez(self):
        start = time.monotonic()
        assert self._server.status("/livez") == 200
        self.probe = max(self.probe, time.monotonic() - start)
        time.sleep(0.05)


async def _exchange(port, data, seconds):
    """The status, or how it ended without one. The reply is read and dropped."""
    status = b""
    writer = None
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
            writer.write(data)
            if isinstance(data, Unread):
                await asyncio.Future()
            status = (await reader.readline())[9:12]
            while await reader.read(1 << 20):
                pass
    except TimeoutError:
        return f"{status.decode()} hung up".strip()
    except ConnectionError:
        pass
    finally:
        if writer:
            writer.transport.abort()
    return status.decode() or "closed"


def _counted(outcomes):
    counts = Counter(outcomes)
    return ", ".join(f"{count} x {name}" if counts.total() > 1 else name for name, count in counts.items())


def over_http(port, make, seconds, share):
    connections = make(share)

    async def exchange_all():
        return _counted(await asyncio.gather(*(_exchange(port, data, seconds) for data in connections)))

    return lambda: asyncio.run(exchange_all())


def huge_grpc_message(address, share):
    message = bytes(part(1 << 30, share))

    def send():
        with grpc.insecure_channel(address) as channel:
            call = channel.stream_stream("/octavo.v1.Engine/Generate")(iter([message]), timeout=HEAVY_SECONDS)
            return call.code().name

    return send


def _health_watches(address, num_calls, name_bytes, compression=None):
    request = health_pb2.HealthCheckRequest(service="a" * name_bytes)

    def send():
        with grpc.insecure_channel(address, compression=compression) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch
            calls = [watch(request, timeout=HEAVY_SECONDS) for _ in range(num_calls)]
            return _counted(call.code().name for call in calls)

    return send


def health_watch_of_30_mib(address, share):
    return _health_watches(address, num_calls=8, name_bytes=part(30 << 20, share), compression=grpc.Compression.Gzip)


def health_watch_at_the_limit(address, share):
    """The largest messages that the gateways' port takes."""
    return _health_watches(address, num_calls=8, name_bytes=part((64 << 20) - 16, share))


def health_watch_1k_calls(address, share):
    return _health_watches(address, num_calls=part(1000, share), name_bytes=1000)


# From a peer that lacks the secret
TO_ENGINE = {
    load.__name__: load
    for load in (huge_grpc_message, health_watch_of_30_mib, health_watch_at_the_limit, health_watch_1k_calls)
}


def _heavy_client(pipe, prepare, arguments):
    send = prepare(*arguments)
    pipe.send("ready")
    pipe.recv()
    pipe.send(send())


class Bench:
    """One server, beside which each heavy client is watched in turn."""

    def __init__(self, server, newcomer):
        self._newcomer = newcomer
        self.long_pauses = []
        self.failures = []
        self._server = server
        self._processes = self._find_processes()

    @property
    def engine_address(self):
        words = self._processes["engine"].cmdline()
        return next(word.partition("=")[2] for word in words if word.startswith("--engine-address="))

    def measure(self, label, prepare, *arguments):
        """The heavy client is a process of its own, and builds its request before the watch begins."""
        pipe, its_pipe = _forks.Pipe()
        client = _forks.Process(target=_heavy_client, args=(its_pipe, prepare, arguments))
        client.start()
        its_pipe.close()
        pipe.recv()
        with Watch(self._processes, self._server, self._newcomer) as watch:
            pipe.send("go")
            notes = [pipe.recv()]
            client.join()
            wait_until(lambda: watch.errors or self._has_let_go(), 120)
            time.sleep(0.2)  # for the engine and the worker to hear of it
        if watch.refusals:
            notes.append(f"{watch.refusals} newcomers refused")
        if watch.pause > PROMISED_SECONDS:
            self.long_pauses.append(label)
        failures = [f"{role} restarted" for role in self._restarted()] + [repr(error) for error in watch.errors]
        self.failures += [f"{label}: {failure}" for failure in failures]
        seconds = [f"{longest:.2f}" for longest in (watch.pause, watch.wait, watch.probe)]
        memory = [watch.peak_bytes[role] >> 20 for role in ROLES]
        _print_row(label, cells=seconds + memory, note="; ".join(notes + failures))

    def _has_let_go(self):
        """Whether the gateway is left with only the bystanders' requests and a newcomer's."""
        with contextlib.suppress(requests.ConnectionError):  # it restarts, which the watch finds too
            return self._server.metric("octavo_tenant_requests_in_flight") <= 3
        return False

    def _find_processes(self):
        self._server.wait_until_healthy()
        return {role: self._server.children(role)[0] for role in ROLES}

    def _restarted(self):
        before = self._processes
        self._processes = self._find_processes()
        return [role for role in ROLES if self._processes[role] != before[role]]


def _print_row(label, cells, note):
    print(f"{label:44}{''.join(f'{cell:>7}' for cell in cells)}  {note}", flush=True)


class Setup(NamedTuple):
    """A server, and the loads that it takes."""

    loads: dict
    make_model: Callable
    flags: tuple = ()
    newcomer: Callable = short_prompt
    seconds: float = HEAVY_SECONDS


_KEYS = "--api-key", HEAVY_KEY, BYSTANDER["x-api-key"]
_AS_PUBLISHED = "--mm-processor-kwargs.max_pixels", 1 << 24
SETUPS = [
    Setup(HEAVY | TO_ENGINE, tiny_model),
    Setup(WITH_SLOW_TEMPLATE, partial(tiny_model, chat_template=QUADRATIC_TEMPLATE), _KEYS, long_chat),
    Setup(WITH_IMAGES, partial(tiny_vision_model, "qwen3_vl"), _AS_PUBLISHED, seconds=IMAGE_SECONDS),
    Setup(WITH_TILES, partial(tiny_vision_model, "idefics3"), _KEYS, new_image, IMAGE_SECONDS),
]


def beside_a_server(setup, names):
    """Returns what failed."""
    environment = os.environ | {"OCTAVO_LINK_SECRET": secrets.token_hex()}
    flags = "--max-num-batched-tokens", 512, "--cpu-threads", 1, "--kv-cache-memory-bytes", "256M"
    with setup.make_model() as model, Server("serve", model, *flags, *setup.flags, env=environment) as server:
        first_uses = "/v1/completions", {"prompt": "a", "guided_regex": "a", "logprobs": 1, "echo": True}
        for path, body in (first_uses, setup.newcomer()):  # whatever is loaded at its first use
            server.post(path, body | {"max_tokens": 2}, headers=BYSTANDER).raise_for_status()
        bench = Bench(server, setup.newcomer)
        _print_row("", cells=[], note=f"{'longest, s':>19}{'peak memory, MiB':>21}")
        _print_row("", cells=["pause", "wait", "probe", *ROLES], note="the heavy client got")
        bench.measure("nothing", lambda: lambda: time.sleep(2) or "")
        for name in names:
            load = setup.loads[name]
            sender = (
                (load, bench.engine_address) if name in TO_ENGINE else (over_http, server.port, load, setup.seconds)
            )
            for share in SHARES:
                bench.measure(f"{name} x {share}", *sender, share)
    print(f"pauses of over {PROMISED_SECONDS} s, a step included: {', '.join(bench.long_pauses) or 'none'}")
    return bench.failures


def _generate(pipe, model, num_prompts):
    from octavo import LLM, SamplingParams

    prompt = ids(499)
    prompts = [{"prompt_token_ids": [1000 + index % 30000, *prompt]} for index in range(num_prompts)]
    with LLM(model, cpu_threads=1, kv_cache_memory_bytes="256M") as llm:
        pipe.send("loaded")
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        pipe.recv()  # stay until the watch is over


def python_batch(model, share):
    """`LLM.generate` has no bystander, so this shows only memory, until the engine has worked for some seconds."""
    label = f"{PYTHON_BATCH} x {share}"
    pipe, its_pipe = _forks.Pipe()
    program = _forks.Process(target=_generate, args=(its_pipe, model, part(50_000, share)))
    program.start()
    its_pipe.close()
    pipe.recv()
    caller = psutil.Process(program.pid)  # which is also the gateway
    children = {role: child for child in caller.children() for role in ROLES if role in child.cmdline()}
    with Watch({"api": caller} | children) as watch:
        idle_seconds = cpu_seconds(children["worker"])
        wait_until(lambda: cpu_seconds(children["worker"]) > idle_seconds + HEAVY_SECONDS or watch.errors, 240)
    program.kill()  # its services end with it
    failures = [f"a process restarted: {error!r}" for error in watch.errors]
    _print_row(label, cells=["", "", "", *(watch.peak_bytes[role] >> 20 for role in ROLES)], note="; ".join(failures))
    return [f"{label}: {failure}" for failure in failures]


def _selected(patterns):
    names = [*(name for setup in SETUPS for name in setup.loads), PYTHON_BATCH]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"{pattern} is not one of {', '.join(names)}")
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def main():
    names = _selected(sys.argv[1:])
    allow_many_connections()
    failures = []
    for setup in SETUPS:
        if served := [name for name in names if name in setup.loads]:
            failures += beside_a_server(setup, served)
    if PYTHON_BATCH in names:
        with tiny_model() as model:
            for share in SHARES:
                failures += python_batch(model, share)
    if failures:
        raise SystemExit("\n".join(failures))
    print("no process restarted, and no bystander's stream broke")


if __name__ == "__main__":
    main()
