"""What a real server says of itself: in its log, its replies, its metrics, its profiles and at /health."""

import contextlib
import gzip
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from octavo import LLM, SamplingParams
from octavo_api.dialects.openai.reply_schemas import Completion
from octavo_proto import HEARTBEAT_SECONDS
from tests.support.hub import NAME, StandInHub, hub_environment
from tests.support.servers import Server
from tests.support.services import assert_one_line_error, run_octavo, wait_until

BLOCKS = 64  # of 16 tokens
STATUS_SECONDS = 0.1
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "made later"


@pytest.fixture(scope="module")
def server(tiny_llama, traces):
    """Two requests run at once, and a step has two tokens, so a long prompt takes as many steps as a long output."""
    flags = ["--max-num-seqs", 2, "--max-num-batched-tokens", 2, "--num-gpu-blocks-override", BLOCKS]
    flags += ["--speculative-config", "none", "--log-stats-interval", STATUS_SECONDS, "--served-model-name", "tiny"]
    flags += ["--profiler-config", json.dumps({"profiler": "torch", "torch_profiler_dir": str(traces)})]
    flags += ["--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"]
    with Server("serve", tiny_llama, *flags) as running:
        running.complete([1], max_tokens=2)
        yield running


def logged(server, name):
    """The fields of a request's line."""
    line = wait_until(lambda: re.search(rf" tokens in, .* request_id=cmpl-{name}\n", server.log()))[0]
    fields = dict(re.findall(r"(\w+)=(\S+)", line))
    return fields | {key: float(text.rstrip("s")) for key, text in fields.items() if re.fullmatch(r"[\d.]+s?", text)}


def diagnosis(line):
    return "preempted" if line["preemptions"] else max(("queue", "prompt", "decode"), key=line.get)


@contextlib.contextmanager
def worker_stopped(server):
    """So that the requests which are sent meanwhile meet, however fast the machine is."""
    worker = server.child("worker", 0)
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def open_streams(server, **max_tokens_by_name):
    """The engine gets them in this order."""
    streams = []
    for name, max_tokens in max_tokens_by_name.items():
        body = {"prompt": [2], "stream": True, "request_id": name, "max_tokens": max_tokens, "ignore_eos": True}
        streams.append(server.post("/v1/completions", body, stream=True))
        wait_until(lambda: server.metric("octavo_requests_in_flight") == len(streams))
    return streams


def run_together(server, **max_tokens_by_name):
    with worker_stopped(server):
        streams = open_streams(server, **max_tokens_by_name)
    assert all("[DONE]" in stream.text for stream in streams)


def test_the_log_alone_tells_a_queued_request_a_preempted_one_and_a_long_prompt_apart(server):
    run_together(server, first=300, second=300, third=1)
    run_together(server, older=600, younger=600)  # which do not both fit
    reply = server.complete([4] * 1000, max_tokens=1, request_id="long", include_metrics=True)
    server.complete([4] * 1000, max_tokens=1, request_id="again")

    lines = {name: logged(server, name) for name in ("third", "younger", "long")}
    assert list(map(diagnosis, lines.values())) == ["queue", "preempted", "prompt"]
    assert lines["younger"]["preemptions"] == server.metric("vllm:num_preemptions_total")
    assert lines["younger"]["preemptions"] == server.metric("vllm:request_num_preemptions_sum")
    assert 0 < lines["younger"]["preempted"] < lines["younger"]["decode"]
    assert (lines["long"]["cached_tokens"], logged(server, "again")["cached_tokens"]) == (0, 992)

    metrics = Completion.model_validate(reply).metrics
    in_reply = metrics.queue_time_ms, metrics.time_to_first_token_ms, metrics.generation_time_ms
    in_log = [1000 * lines["long"][phase] for phase in ("queue", "prompt", "decode")]
    assert in_reply == pytest.approx(in_log, abs=0.6)
    assert metrics.finish_reason == lines["long"]["finish_reason"] == "length"


def test_a_request_that_is_cut_short_ends_in_the_phase_that_it_had_reached(server):
    with worker_stopped(server):
        streams = open_streams(server, begun=9, queued=9)  # the first fills both steps that may be in flight
        seen = len(server.log())
        # Enough lines for a heartbeat, which tells the gateway what has begun.
        wait_until(lambda: server.log().count("1 running, 1 waiting", seen) > 2 * HEARTBEAT_SECONDS / STATUS_SECONDS)
        for stream in reversed(streams):
            stream.close()
        begun, queued = logged(server, "begun"), logged(server, "queued")
    assert begun["prompt"] > 0 == begun["decode"]
    assert queued["queue"] > 0 == queued["prompt"]
    assert begun["finish_reason"] == queued["finish_reason"] == "abort"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"n": 2}),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "a", "max_output_tokens": 3, "ignore_eos": True}),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"max_tokens": 3, "ignore_eos": True}}),
    ],
)
def test_a_reply_has_metrics_once_and_only_on_request(server, path, body, stream):
    assert '"metrics"' not in server.post(path, body | {"stream": stream}).text
    reply = server.post(path, body | {"stream": stream, "include_metrics": True})
    (metrics,) = map(json.loads, re.findall(r'"metrics":({.*?})', reply.text))
    assert metrics["mean_itl_ms"] == pytest.approx(metrics["generation_time_ms"] / 2, abs=0.001)
    assert (metrics["preemptions"], metrics["moves"], metrics["finish_reason"]) == (0, 0, "length")


def test_steps_and_blocks_are_counted_and_an_idle_server_is_silent(server):
    names = ["vllm:iteration_tokens_total_sum", "octavo_step_requests_sum", "octavo_step_seconds_count"]
    names += ["octavo_kv_cache_evictions_total", "vllm:kv_block_idle_before_evict_seconds_count"]
    server.complete([6] * (16 * BLOCKS - 1), max_tokens=1)  # which leaves all blocks but one cached
    server.wait_until_idle()
    before = list(map(server.metric, names))
    server.complete([7] * 64, max_tokens=1)
    server.wait_until_idle()
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [64, 32, 32, 3, 3]
    blocks = [server.metric("octavo_kv_cache_blocks", state=state) for state in ("used", "cached", "empty")]
    assert blocks == [0, BLOCKS, 0]

    def is_silent():
        earlier = server.log()
        time.sleep(4 * STATUS_SECONDS)
        return server.log() == earlier

    wait_until(is_silent)
    assert re.search(
        r"status of tiny: \d running, 0 waiting, .*; [1-9]\d* prompt and .* [1-9]\d* evictions", server.log()
    )


def events_of(path):
    return [each for each in json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"] if each["ph"] == "X"]


def test_a_profile_has_steps_with_their_kernels_and_changes_no_token(server, traces):
    def tokens():
        return server.complete([8, 9, 10], max_tokens=8, ignore_eos=True, seed=1, logprobs=1)["choices"]

    expected = tokens()
    assert requests.post(f"{server.url}/stop_profile").json() == {"traces": []}
    assert server.post("/start_profile", {"profile_prefix": "mine", "delay_iterations": 1, "max_iterations": 3})
    assert requests.post(f"{server.url}/start_profile")  # with no body, and it changes nothing
    assert tokens() == expected
    (path,) = requests.post(f"{server.url}/stop_profile").json()["traces"]
    assert list(traces.iterdir()) == list(traces.glob("mine_*.pt.trace.json.gz")) == [Path(path)]

    events = events_of(path)
    steps = [event for event in events if event["name"].startswith("step")]
    assert [step["name"] for step in steps] == ["step: 1 requests, 1 tokens"] * 3
    kernels = [event for event in events if event["cat"] == "kernel"]
    for step in steps:
        within = [kernel["name"] for kernel in kernels if step["ts"] < kernel["ts"] < step["ts"] + step["dur"]]
        assert {"linear", "attend"} <= set(within)


@pytest.mark.parametrize("body", [{"profile_prefix": "../up"}, {"max_iterations": -1}, {"delay_iterations": 2**40}])
def test_a_wrong_field_of_a_profile_is_named(server, body):
    assert [server.post("/start_profile", body).json()["error"]["param"]] == list(body)


@pytest.mark.parametrize("config", ['{"profiler": "torch"}', '{"profiler": "proton"}', "torch"])
def test_a_wrong_profiler_config_is_one_line(config):
    assert_one_line_error(run_octavo("serve", "unused", "--profiler-config", config), "--profiler-config")


@pytest.mark.exhaustive
def test_every_rank_writes_a_profile_of_a_bounded_number_of_steps(tiny_llama, tmp_path):
    config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces"), "torch_profiler_with_stack": True}
    llm = LLM(tiny_llama, tensor_parallel_size=2, speculative_config="none", profiler_config=config)
    try:
        (tmp_path / "traces").touch()
        with pytest.raises(ValueError, match="cannot write traces"):
            llm.start_profile()
        (tmp_path / "traces").unlink()
        llm.start_profile()
        llm.generate("a", SamplingParams(max_tokens=300, ignore_eos=True))
        assert len(llm.stop_profile()) == 1
    finally:
        llm.shutdown()
    files = (tmp_path / "traces").iterdir()
    assert [sum(event["name"].startswith("step") for event in events_of(file)) for file in files] == [200, 200]


def test_health_tells_how_far_the_start_has_got_and_an_early_request_waits(tiny_llama, tmp_path):
    def health():
        return requests.get(f"{server.url}/health", timeout=30).text

    with StandInHub(main=tiny_llama) as hub, ThreadPoolExecutor() as pool:
        small_files, weights = threading.Event(), threading.Event()
        hub.gates = {"config.json": small_files, ".safetensors": weights}
        flags = "--enable-per-request-metrics", "--disable-log-stats", "--log-stats-interval", STATUS_SECONDS
        flags += "--speculative-config", "none"
        with Server("serve", NAME, *flags, env=hub_environment(hub, tmp_path), wait=False) as server:
            wait_until(lambda: server.status() == 503, 120)
            early = pool.submit(server.complete, "a", max_tokens=300, ignore_eos=True)
            assert "the gateway is starting" in health()
            small_files.set()
            wait_until(lambda: "config.json" in hub.downloads and "loading (downloading" in health(), 120)
            weights.set()
            assert early.result()["metrics"]["finish_reason"] == "length"
            assert server.status() == 200
    assert "status of" not in server.log()
