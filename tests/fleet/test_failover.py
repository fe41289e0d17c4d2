"""Two replicas under `octavo serve`, and what goes wrong with them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import chaos
from tests.support.dialects import typed_events
from tests.support.servers import Server, events, samples
from tests.support.services import wait_until

LONG = {"max_tokens": 600, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def running_pair(tiny_llama, tmp_path_factory):
    env = chaos.with_bugs(tmp_path_factory.mktemp("marks"))
    with Server("serve", tiny_llama, *chaos.FLAGS, "--served-model-name", "tiny", "--log-format", "json", env=env) as s:
        yield s


@pytest.fixture
def pair(running_pair):
    running_pair.wait_for_replicas(2)
    return running_pair


def test_a_conversation_stays_where_it_is_cached_and_a_burst_spreads(pair):
    for first in range(5, 13):
        prompt = [first] * 200
        pair.complete(prompt, max_tokens=300, ignore_eos=True)
        assert pair.complete([*prompt, 9])["usage"]["prompt_tokens_details"]["cached_tokens"] == 192

    def queries():
        return [pair.metric("vllm:prefix_cache_queries_total", engine=engine) for engine in "01"]

    before = queries()
    pair.complete([[5] * 200 + [last] for last in range(10, 30)])
    assert all(now > then for now, then in zip(queries(), before, strict=True))


def test_metrics_count_everything_once(pair):
    names = "vllm:prompt_tokens_total", "vllm:generation_tokens_total", "vllm:request_success_total"
    names += "vllm:time_to_first_token_seconds_count", "vllm:inter_token_latency_seconds_count"
    names += "vllm:e2e_request_latency_seconds_count", "vllm:request_queue_time_seconds_count"
    names += "vllm:request_prompt_tokens_sum", "vllm:request_generation_tokens_sum", "vllm:prefix_cache_queries_total"
    before = [pair.metric(name) or 0 for name in names]
    pair.complete([5] * 7, max_tokens=4, ignore_eos=True)
    assert [pair.metric(name) - then for name, then in zip(names, before, strict=True)] == [
        7,
        4,
        1,
        1,
        3,
        1,
        1,
        7,
        4,
        7,
    ]
    series = samples(pair.url)
    assert {sample.labels["model_name"] for sample in series} == {"tiny"}
    assert not {s.name for s in series if "engine" in s.labels} & {s.name for s in series if "engine" not in s.labels}
    assert pair.metric("vllm:cache_config_info", block_size="16") == 2


def test_an_engine_times_a_requests_prompt_and_its_whole_run(pair):
    names = [f"vllm:request_{phase}_time_seconds" for phase in ("prefill", "inference")]

    def totals():
        return [pair.metric(f"{name}_{total}") or 0 for total in ("count", "sum") for name in names]

    before = totals()
    pair.complete([5] * 7, max_tokens=4, ignore_eos=True)
    prefills, runs, prefill_seconds, run_seconds = (now - then for now, then in zip(totals(), before, strict=True))
    assert (prefills, runs) == (1, 1)
    assert 0 < prefill_seconds < run_seconds


def test_streams_survive_every_kind_of_fault_unchanged(pair):
    chaos.run_chaos(pair, chaos.make_requests(0, 16, 100), len(chaos.FAULTS), seed=0, clients=6)
    assert pair.metric("octavo_requests_moved_total", reason="crash") > 0
    assert pair.metric("octavo_requests_moved_total", reason="drain") > 0
    moves = [event for event in map(json.loads, pair.log().splitlines()) if event["message"].startswith("moving")]
    assert all("cmpl-" in event["request_id"] for event in moves)
    assert moves


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.exhaustive
def test_a_call_survives_a_killed_worker_in_each_dialect(pair, path):
    schema = {"type": "object", "properties": {"text": {"type": "string", "minLength": 1500}}, "required": ["text"]}
    function = {"name": "note", "parameters": schema}
    body = {"messages": [{"role": "user", "content": "a"}], "input": "a", "seed": 1, "stream": True}
    body |= {"max_tokens": 1200, "max_output_tokens": 1200} | {
        "/v1/chat/completions": {"tools": [{"function": function}], "tool_choice": "required"},
        "/v1/responses": {"tools": [{"type": "function", **function}], "tool_choice": "required"},
        "/v1/messages": {"tools": [{"name": "note", "input_schema": schema}], "tool_choice": {"type": "any"}},
    }[path]

    def arguments():
        reply = pair.post(path, body, stream=True)
        for event in filter(None, events(reply) if "chat" in path else typed_events(reply)):
            match event:
                case {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]}:
                    yield text
                case {"type": "response.function_call_arguments.delta", "delta": text} | {
                    "delta": {"partial_json": text}
                }:
                    yield text

    expected = "".join(arguments())
    moves = pair.metric("octavo_requests_moved_total", reason="crash") or 0
    queries = [pair.metric("vllm:prefix_cache_queries_total", engine=engine) for engine in "01"]
    pieces = arguments()
    opening = next(pieces)
    serving = int(pair.metric("vllm:prefix_cache_queries_total", engine="0") == queries[0])
    pair.child("worker", serving).kill()
    assert len(expected) > 500
    assert opening + "".join(pieces) == expected
    assert pair.metric("octavo_requests_moved_total", reason="crash") == moves + 1


def test_metrics_answer_while_an_engine_dies(pair):
    engine = pair.child("engine", 0)

    def scrape():
        while engine.is_running():
            assert pair.status("/metrics") == 200

    with ThreadPoolExecutor() as pool:
        scrapers = [pool.submit(scrape) for _ in range(4)]
        engine.suspend()  # so that scrapes are waiting for it when it goes
        time.sleep(0.3)
        engine.kill()
        for scraper in scrapers:
            scraper.result()


def test_a_poisoned_request_fails_alone(pair):
    expected = pair.complete("a", n=4, **LONG)["choices"]
    with ThreadPoolExecutor() as pool:
        neighbours = [pool.submit(pair.complete, "a", n=4, **LONG) for _ in range(2)]
        reply = pair.post("/v1/completions", {"prompt": [66] * 5, "n": 8})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert "3 replicas crashed" in reply.json()["error"]["message"]
    assert [neighbour.result()["choices"] for neighbour in neighbours] == [expected] * 2
    assert pair.log().count("exited with status 70") <= 3


def test_a_request_that_crashes_an_engine_after_some_tokens_fails_alone(pair):
    expected = pair.complete("a", n=4, **LONG)["choices"]
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(pair.complete, "a", n=4, **LONG)
        reply = pair.post("/v1/completions", {"prompt": [68] * 5, "max_tokens": 1000, "ignore_eos": True})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert neighbour.result()["choices"] == expected


def test_a_hung_step_is_noticed_and_its_request_moved(pair):
    assert pair.complete([77] * 5, seed=1)["choices"] == pair.complete([77] * 5, seed=1)["choices"]
    wait_until(lambda: "a step made no progress for 3 s" in pair.log())
