import json
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import Server, events
from tests.support.services import wait_until

LONG = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tiny_llama):
    flags = "--max-num-seqs", 1, "--max-num-queued-reqs", 8, "--scheduling-policy", "priority", "--no-failover"
    with Server("serve", tiny_llama, "--cpu-threads", 1, *flags) as server:
        yield server


@pytest.fixture
def narrow(running):
    running.wait_until_idle()
    return running


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_it_has_room(narrow, stream):
    filling = {"prompt": "a", "n": 8, "stream": True, **LONG}
    fillers = [narrow.post("/v1/completions", filling, stream=True) for _ in range(8)]
    reply = narrow.post("/v1/completions", {"prompt": "a", "stream": stream})
    assert (reply.status_code, reply.headers["retry-after"], reply.json()["error"]["code"]) == (429, "1", 429)
    assert narrow.metric("octavo_requests_refused_total", reason="overloaded") > 0
    for filler in fillers:
        filler.close()
    narrow.wait_until_idle()
    assert narrow.complete("a")["choices"]


@pytest.mark.parametrize("n", [256, 1024])
def test_one_request_with_many_choices_does_not_shut_out_the_next_client(tiny, n):
    large = tiny.stream("a", n=n, max_tokens=120, ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        next(large)
        first_end = pool.submit(lambda: next(event for event in large if event["choices"][0]["finish_reason"]))
        assert tiny.complete("b", max_tokens=2)["choices"]
        assert not first_end.done()
    large.close()
    tiny.wait_until_idle()


def test_a_lower_priority_goes_first(narrow, tiny):
    filler = narrow.stream("a", n=7, max_tokens=400, ignore_eos=True)
    next(filler)
    narrow.complete("b", priority=-1)
    assert narrow.metric("octavo_requests_in_flight") > 0
    filler.close()
    assert tiny.post("/v1/completions", {"prompt": "a", "priority": 1}).json()["error"]["param"] == "priority"


@pytest.mark.exhaustive
def test_a_client_that_stops_reading_gives_up_its_place_and_loses_nothing(narrow):
    body = {"prompt": "a", "n": 3, "seed": 1, "return_token_ids": True, **LONG}
    expected = [choice["token_ids"] for choice in narrow.complete(**body)["choices"]]
    before = narrow.metric("vllm:generation_tokens_total")
    bulky = {"stream": True, "logprobs": 20, "return_tokens_as_token_ids": True, "request_id": "x" * 256}
    reply = narrow.post("/v1/completions", body | bulky, stream=True)
    wait_until(lambda: narrow.metric("vllm:generation_tokens_total") > before)
    narrow.wait_until_idle()
    assert narrow.metric("vllm:generation_tokens_total") - before < 3 * LONG["max_tokens"]
    tokens = [[] for _ in expected]
    for event in filter(None, events(reply)):
        tokens[event["choices"][0]["index"]] += event["choices"][0]["token_ids"]
    assert tokens == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_the_request_and_frees_its_blocks(narrow, stream):
    body, before = (
        json.dumps({"prompt": "a", "n": 64, "stream": stream, **LONG}),
        narrow.metric("vllm:prompt_tokens_total"),
    )
    with socket.create_connection(("127.0.0.1", narrow.port)) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-request-id: gone-{stream}\r\ncontent-length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: narrow.metric("vllm:prompt_tokens_total") > before)
    narrow.wait_until_idle()
    assert any("cut short" in line and f"cmpl-gone-{stream}" in line for line in narrow.log().splitlines())


def test_health_is_answered_while_huge_prompts_are_tokenized(smol):
    with ThreadPoolExecutor() as pool:
        busy = [pool.submit(smol.post, "/tokenize", {"prompt": "word soup " * 100_000}) for _ in range(2)]
        waits = []
        while not all(each.done() for each in busy):
            start = time.monotonic()
            assert smol.status() == 200
            waits.append(time.monotonic() - start)
    assert [each.result().status_code for each in busy] == [200] * 2
    assert len(waits) > 5
    assert statistics.median(waits) < 0.1


def test_without_failover_a_lost_replica_fails_its_requests_and_serve_recovers(narrow):
    stream = narrow.stream("a", n=4, **LONG)
    next(stream)
    narrow.children("engine")[0].kill()
    assert "the request was lost" in list(stream)[-1]["error"]["message"]
    narrow.children("api")[0].kill()
    wait_until(lambda: "the api process was killed by SIGKILL; restarting it" in narrow.log())
    narrow.wait_until_healthy()
