"""Requests that would harm others, tenants, the root path, and the records of refusals, on one server."""

import asyncio
import json
import re
import socket
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import requests
import uvicorn
from prometheus_client import CollectorRegistry
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from octavo_api import loop_budget
from octavo_api.errors import OverloadedError
from octavo_api.http import bodies
from octavo_api.http.bodies import _ParsedRequest
from octavo_api.http.connections import BoundedConnection
from octavo_api.http.gate import HttpMetrics
from octavo_api.settings import HttpSettings
from octavo_api.tenants import Claim, Tenant, Tenants
from tests.support.servers import Server, events, samples
from tests.support.services import wait_until

KEYS = {"key-1": "plain", "key-2": "a:b={c}", "ann": "ann-secret", "capped": "capped-secret"}
TENANTS = {"ann": {"api_key": [KEYS["ann"], "ann-next"]}, "capped": {"api_key": KEYS["capped"], "max_requests": 1}}
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tiny_llama):
    flags = ["--api-key", KEYS["key-1"], KEYS["key-2"], "--tenants", json.dumps(TENANTS)]
    flags += ["--root-path", "llm/", "--log-format", "json", "--served-model-name", "tiny"]
    with Server("serve", tiny_llama, *flags) as server:
        yield server


def key_of(tenant):
    return {"authorization": f"Bearer {KEYS[tenant]}"}


def post(server, body, path="/v1/completions", tenant="key-1", **options):
    data = body if isinstance(body, bytes) else json.dumps(body)
    return requests.post(server.url + path, data, headers=key_of(tenant), timeout=120, **options)


def error_of(reply, status):
    assert reply.status_code == status, reply.text[:1000]
    return reply.json()["error"]


def logged(server, **fields):
    lines = [json.loads(line) for line in server.log().splitlines()]
    return [line for line in lines if fields.items() <= line.items()]


@contextmanager
def stopped(server):
    """The gateway gets at once all that is sent meanwhile."""
    (gateway,) = server.children("api")
    gateway.suspend()
    try:
        yield
    finally:
        gateway.resume()


def answer_to(server, data):
    """All that the server sends until it closes the connection."""
    received = b""
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        try:
            connection.sendall(data)
            while piece := connection.recv(1 << 16):
                received += piece
        except ConnectionError:  # it closed with some of the data unread
            pass
    return received


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": "a " * 1000, "n": 1024, "echo": True, "logprobs": 20}, "prompt", "8388608 logprobs"),
        ({"prompt": "a " * 1000, "n": 1024, "prompt_logprobs": 20}, "prompt", "8388608 logprobs"),
        ({"prompt": [[5] * 2000] * 16, "n": 1024, "return_token_ids": True}, "prompt", "16777216 tokens"),
        ({"prompt": ["a"] * 16, "n": 1024, "max_tokens": 2000}, "max_tokens", "16777216 tokens"),
        ({"prompt": ["a"] * 2000, "guided_choice": ["s" * 200_000]}, "prompt", "268435456 bytes"),
    ],
)
def test_a_request_that_is_too_large_to_hold_or_answer_is_refused(server, fields, param, words, stream):
    error = error_of(post(server, fields | {"stream": stream}), 400)
    assert error["param"] == param
    assert words in error["message"]


def test_the_logprobs_of_long_outputs_are_limited_only_in_a_whole_reply(server):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "stop": [chr(c) for c in range(1, 128)]}
    assert error_of(post(server, body | {"max_tokens": 4000}, CHAT), 400)["param"] == "max_tokens"
    assert list(events(post(server, body | {"max_tokens": 4000, "stream": True}, CHAT, stream=True)))
    assert len(post(server, body, CHAT).json()["choices"]) == 128  # the default is cut to fit


def test_a_large_reply_comes_in_pieces_and_equals_small_ones(server):
    body = {"prompt": "a b " * 400, "echo": True, "logprobs": 20, "max_tokens": 3, "temperature": 0}
    small = post(server, body)
    large = post(server, body | {"n": 4})
    assert "content-length" in small.headers
    assert "content-length" not in large.headers
    (expected,) = small.json()["choices"]
    assert large.json()["choices"] == [expected | {"index": index} for index in range(4)]
    chunks = [chunk["choices"][0] for chunk in events(post(server, body | {"n": 2, "stream": True}, stream=True))]
    for column, values in expected["logprobs"].items():
        assert [value for chunk in chunks if chunk["index"] == 1 for value in chunk["logprobs"][column]] == values


def test_many_tokens_are_listed_and_spelt(server):
    text = "a b " * 20_000
    reply = post(server, {"prompt": text, "return_token_strs": True, "add_special_tokens": False}, "/tokenize").json()
    assert reply["token_strs"] == ["▁a", "▁b"] * 20_000 + ["▁"]
    assert post(server, {"tokens": reply["tokens"]}, "/detokenize").json() == {"prompt": text}


@pytest.mark.parametrize(
    "make",
    [
        lambda: b'{"prompt": [' + b"[1]," * 7_750_000 + b"[1]]}",
        lambda: b'{"prompt": "a", "logit_bias": {' + b'"1000000":1,' * 2_400_000 + b'"1":1}}',
        lambda: b'{"prompt": "a", "x": [' + (b"1" * 4000 + b",") * 8000 + b"1]}",
    ],
    ids=["lists", "logit_bias", "long numbers"],
)
def test_a_body_with_too_many_values_is_refused_before_it_is_parsed(server, make):
    body = make()[:-1] + b"!"  # which a parser would have complained of
    assert "2097152 JSON values" in error_of(post(server, body), 413)["message"]


def test_json_within_a_string_counts_only_where_it_is_parsed(server):
    text = "[" + "[1]," * 300_000 + "[1]]"
    assert post(server, {"prompt": "a", "user": text}).status_code == 200
    function = {"name": "f", "arguments": text}
    for call in ({"tool_calls": [{"function": function}]}, {"function_call": function}):
        body = {"messages": [*HELLO, {"role": "assistant"} | call]}
        assert "2097152 JSON values" in error_of(post(server, body, CHAT), 400)["message"]


def test_an_object_with_very_many_keys_is_refused_before_it_is_validated(server):
    keys = {f"x{index}": 1 for index in range(20_000)}
    error = error_of(post(server, {"prompt": "a", "structured_outputs": keys}), 400)
    assert (error["param"], "20000 keys" in error["message"]) == ("structured_outputs", True)
    assert "20001 fields" in error_of(post(server, {"prompt": "a"} | keys), 400)["message"]


def test_an_error_quotes_only_the_start_of_its_input(server):
    reply = post(server, {"prompt": "a", "logit_bias": {"x" * 1_000_000: 1}})
    assert error_of(reply, 400)["param"] == "logit_bias"
    assert len(reply.content) < 2000


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nx: ", b"GET /"], ids=["header", "path"])
def test_a_head_without_end_gets_a_431(server, start):
    before = server.metric("octavo_http_responses_total", status="431") or 0
    assert answer_to(server, start + b"a" * (65537 - len(start))).startswith(b"HTTP/1.1 431 ")
    assert server.metric("octavo_http_responses_total", status="431") == before + 1
    assert requests.get(f"{server.url}/health", headers={"x": "a" * 60_000}).status_code == 200


def test_pipelining_works_within_its_limit(server):
    request = b"GET /livez HTTP/1.1\r\n\r\n"
    last = b"GET /livez HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert answer_to(server, request * 99 + last).count(b" 200 OK") == 100
    assert answer_to(server, request * 10_000).count(b" 200 OK") < 1000
    assert logged(
        server,
        status=429,
        message="closed a connection with 429: more than 128 requests are pipelined on one connection",
    )


def test_a_hang_up_ends_a_request_that_has_another_pipelined_behind_it(server):
    body = json.dumps({"prompt": "a"})
    head = f"POST /v1/completions HTTP/1.1\r\nx-api-key: {KEYS['ann']}\r\ncontent-length: {len(body)}\r\n\r\n"
    (worker,) = server.children("worker")
    worker.suspend()
    try:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall((head + body).encode())
            wait_until(lambda: server.metric("octavo_requests_in_flight") == 1)
            connection.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
        wait_until(lambda: server.metric("octavo_requests_in_flight") == 0, seconds=10)
    finally:
        worker.resume()


def test_scrapes_at_once_share_a_page_that_is_no_older_than_they(server):
    before = server.metric("octavo_http_responses_total")
    post(server, {"prompt": "a"})
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(40)]
        with stopped(server):
            for connection in connections:
                connection.sendall(b"GET /metrics HTTP/1.1\r\nconnection: close\r\n\r\n")
        pages = {connection.makefile().read().partition("\n\n")[2] for connection in connections}
    assert len(pages) < 10
    for page in pages:
        assert sum(map(float, re.findall(r"(?m)^octavo_http_responses_total\S+ (.*)", page))) == before + 1


def test_clients_that_hang_up_on_many_choices_leave_nothing_behind(server):
    body = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    before = len(logged(server, outcome="cut short"))
    replies = [post(server, body, stream=True) for _ in range(8)]
    for reply in replies:
        reply.close()
    wait_until(lambda: len(logged(server, outcome="cut short")) == before + 8)
    server.wait_until_idle()
    assert server.metric("octavo_tenant_requests_in_flight") == 0


def test_a_large_body_is_not_parsed_once_its_client_has_left():
    body = b'{"prompt": [' + b"1," * 200_000 + b"!"  # a parser would make this a 400
    messages = [{"type": "http.request", "body": body}, {"type": "http.disconnect"}]

    async def receive():  # a stand-in for the connection
        return messages.pop(0)

    scope = {"type": "http", "headers": []}
    with pytest.raises(ClientDisconnect):
        asyncio.run(_ParsedRequest(scope, receive).parse(Claim(Tenant("", 1 << 30)), may_be_empty=False))


def test_large_bodies_that_come_together_are_not_parsed_in_one_pass_of_the_loop(monkeypatch):
    order = []

    def slow_parser(data, name):  # a stand-in that uses up a round
        order.append("parsed")
        time.sleep(loop_budget._ROUND_SECONDS)

    async def parse():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b" " * 100_000})
        scope = {"type": "http", "headers": []}
        await _ParsedRequest(scope, messages.get).parse(Claim(Tenant("", 1 << 30)), may_be_empty=False)

    async def main():
        parsing = asyncio.gather(*(parse() for _ in range(4)))
        while not parsing.done():
            order.append("pass")
            await asyncio.sleep(0)

    monkeypatch.setattr(bodies, "parse_json", slow_parser)
    asyncio.run(main())
    assert order.count("parsed") == 4
    assert ("parsed", "parsed") not in pairwise(order)


def test_a_head_that_trickles_in_gets_a_408():
    async def unreached(scope, receive, send):
        raise AssertionError("a stand-in for the application, which gets no request")

    async def main():
        metrics = HttpMetrics(CollectorRegistry(), model_name="m", tenants=[])
        config = uvicorn.Config(unreached, log_config=None)
        options = {"config": config, "server_state": uvicorn.server.ServerState(), "app_state": {}}
        connection = partial(BoundedConnection, metrics=metrics, head_seconds=0.1, **options)
        async with await asyncio.get_running_loop().create_server(connection, "127.0.0.1", 0) as listener:
            reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\n")
            answer = asyncio.create_task(reader.readline())
            while not answer.done():
                writer.write(b"x: y\r\n")
                await asyncio.wait([answer], timeout=0.03)
            writer.close()
            return answer.result()

    assert asyncio.run(asyncio.wait_for(main(), 30)).startswith(b"HTTP/1.1 408 ")


@pytest.mark.parametrize("tenant", KEYS)
def test_metrics_and_logs_have_the_tenants_name_and_never_its_key(server, tenant):
    names = ["octavo_tenant_prompt_tokens_total", "octavo_tenant_generation_tokens_total"]
    before = [server.metric(name, tenant=tenant) or 0 for name in names]
    reply = post(server, {"prompt": [5] * 7, "max_tokens": 4, "ignore_eos": True}, tenant=tenant).json()
    assert [server.metric(name, tenant=tenant) for name in names] == [before[0] + 7, before[1] + 4]
    (line,) = logged(server, request_id=reply["id"], tenant=tenant, prompt_tokens=7, completion_tokens=4)
    assert line["seconds"] > 0
    assert KEYS[tenant] not in requests.get(f"{server.url}/metrics").text + server.log()


def test_a_tenant_at_its_cap_gets_a_429_and_no_other_does(server):
    head = f"POST /v1/completions HTTP/1.1\r\nauthorization: Bearer {KEYS['capped']}\r\ncontent-length: 9\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
        unfinished.sendall(head.encode())
        wait_until(lambda: server.metric("octavo_tenant_requests_in_flight", tenant="capped") == 1)
        refused = post(server, {"prompt": "a"}, tenant="capped")
        assert "tenant capped is at its cap of 1" in error_of(refused, 429)["message"]
        assert refused.headers["retry-after"] == "1"
        assert post(server, {"prompt": "a"}, tenant="ann").status_code == 200
        assert requests.get(f"{server.url}/v1/models", headers=key_of("capped")).status_code == 200
    wait_until(lambda: server.metric("octavo_http_responses_total", tenant="capped", status="499") == 1)
    wait_until(lambda: "with 499: the client left before the request was ready to run" in server.log())
    for stream in (False, True) * 5:  # its place is free by the time that a reply has ended
        assert post(server, {"prompt": "a", "max_tokens": 1, "stream": stream}, tenant="capped").status_code == 200


def test_a_tenants_large_requests_share_its_memory():
    tenant = Tenant(name="t", max_bytes=8 << 20)
    first = Claim(tenant)
    first.reserve(9 << 20)  # it is alone
    small = Claim(tenant)
    small.reserve(1000)
    large = Claim(tenant)
    with pytest.raises(OverloadedError, match="--tenant-memory-bytes"):
        large.reserve(2 << 20)
    large.release()
    first.release()
    Claim(tenant).reserve(2 << 20)
    assert (tenant.num_requests, tenant.num_bytes) == (2, (2 << 20) + 1000)


@pytest.mark.parametrize(
    "tenants",
    [
        {},
        {"hush": "hush"},
        {"hush hush": {"api_key": "k"}},
        {"key-1": {"api_key": "hush"}},
        {"a": {"api_key": ""}},
        {"a": {"api_key": []}},
        {"a": {"api_key": "k", "hush": 1}},
        {"a": {"api_key": "hush", "max_requests": 0}},
        {"a": {"api_key": "hush"}, "b": {"api_key": "hush"}},
    ],
)
def test_wrong_tenants_are_refused_without_a_key_in_the_message(tenants):
    with pytest.raises(ValidationError, match="tenant") as caught:
        HttpSettings(tenants=json.dumps(tenants))
    assert "hush" not in caught.value.errors()[0]["msg"]


def test_tenants_alone_require_a_key_and_may_name_one_of_api_key():
    settings = HttpSettings(api_key=["k", "other"], tenants={"a": {"api_key": ["k", "j"]}})
    assert [Tenants(settings).find(f"Bearer {key}").name for key in ("k", "j", "other")] == ["a", "a", "key-2"]
    assert "other" not in repr(settings)
    assert Tenants(HttpSettings(tenants={"a": {"api_key": "k"}})).find("") is None


def test_the_log_says_whether_a_key_is_required(server, tiny):
    assert logged(server, message="an API key is required; tenants: ann, capped, key-1, key-2")
    assert "no API key is required" in tiny.log()


@pytest.mark.parametrize("root", ["", "/llm"])
def test_routes_and_their_guard_are_the_same_under_the_root_path(server, root):
    assert [server.status(root + path) for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
    assert [server.status(root + path) for path in ("/llm/llm/health", "/llmhealth", "/llm")] == [401] * 3
    assert post(server, {"prompt": "a"}, f"{root}/v1/completions").status_code == 200
    assert requests.get(f"{server.url}{root}/openapi.json", headers=key_of("ann")).json()["servers"] == [
        {"url": "/llm"}
    ]
    assert "/llm/openapi.json" in requests.get(f"{server.url}{root}/docs", headers=key_of("ann")).text


@pytest.mark.parametrize(
    ("path", "key", "fields", "status", "handler", "cause"),
    [
        (CHAT, "hushed", {}, 401, "none", "the API key is missing or wrong"),
        ("/v1/nothing", "plain", {}, 404, "none", "Not Found"),
        (CHAT, "plain", {"model": "hushed"}, 404, CHAT, "model: ... does not exist"),
        (CHAT, "plain", {"messages": [{"role": "user", "content": "hushed" * 999}]}, 400, CHAT, "maximum context"),
        (CHAT, "plain", {"messages": [{"role": "user", "content": [{"type": "hushed"}]}]}, 400, CHAT, "messages: "),
        (CHAT, "plain", {"logit_bias": {"hushed": 1}}, 400, CHAT, "logit_bias: "),
        (CHAT, "plain", {"guided_regex": "(hushed"}, 400, CHAT, "guided_regex: "),
    ],
)
def test_a_refusal_is_counted_and_logged_with_its_cause_but_no_prompt(
    server, path, key, fields, status, handler, cause
):
    def counts():
        by_class = server.metric("http_requests_total", method="POST", handler=handler, status="4xx")
        return by_class or 0, server.metric("octavo_http_responses_total", status=str(status)) or 0

    before = counts()
    headers = {"authorization": f"Bearer {key}", "x-request-id": f"refused-{before}"}
    assert server.post(path, {"messages": HELLO} | fields, headers=headers).status_code == status
    assert counts() == (before[0] + 1, before[1] + 1)
    line = logged(server, request_id=headers["x-request-id"], status=status, path=path)[-1]
    assert cause in line["message"]
    assert "hushed" not in json.dumps(line)


def test_no_client_chooses_a_label(server):
    requests.request("PURGE", f"{server.url}/mine", headers=key_of("ann"))
    requests.get(f"{server.url}/v1/models/mine", headers=key_of("ann"))
    labels = {value for sample in samples(server.url) for value in sample.labels.values()}
    assert {"other", "none", "/v1/models/{name:path}"} <= labels
    assert not any("mine" in label or "PURGE" in label for label in labels)


def test_the_metrics_that_vllms_dashboards_read(server):
    counts = {
        "vllm:time_per_output_token_seconds_count": 6,
        "vllm:inter_token_latency_seconds_count": 6,
        "vllm:request_time_per_output_token_seconds_count": 2,
        "vllm:request_decode_time_seconds_count": 2,
        "vllm:request_max_num_generation_tokens_sum": 4,
        "vllm:request_params_n_sum": 2,
        "vllm:request_params_max_tokens_sum": 8,
    }
    names = [*counts, "vllm:request_decode_time_seconds_sum", "vllm:inter_token_latency_seconds_sum"]
    before = {name: server.metric(name) for name in names}
    post(server, {"prompt": "a", "n": 2, "max_tokens": 4, "ignore_eos": True})
    *added, decoding, between_tokens = (server.metric(name) - before[name] for name in names)
    assert added == list(counts.values())
    assert decoding == pytest.approx(between_tokens)
    assert server.metric("process_resident_memory_bytes") > 1 << 20


def test_the_docs_list_the_metrics_that_a_server_shows(server):
    post(server, {"prompt": "a"})
    page = requests.get(f"{server.url}/metrics").text
    shown = set(re.findall(r"(?m)^# TYPE (?!process_|python_)(?:vllm:|octavo_)?(\w+)(?<!_created) ", page))
    tables = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    cells = re.findall(r"(?m)^\| (?:Engine|Gateway) \|(.*?)\|", tables)
    assert shown == set(re.findall(r"`(\w+)[{`]", " ".join(cells)))


@pytest.mark.parametrize("role", ["api", "engine", "worker"])
def test_every_service_shows_its_process(server, role):
    (child,) = server.children(role)
    (address,) = [word for word in child.cmdline() if word.startswith("--status-address=")]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address.partition("unix:")[2])
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        page = connection.makefile().read()
    assert page.count("\nprocess_cpu_seconds_total ") == 1
