"""The three commands over TCP, configured by variables, stopped and started one at a time."""

import itertools
import queue
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import requests
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from octavo_proto import SECRET_METADATA_KEY
from octavo_proto import engine_pb2 as pb
from octavo_proto.engine_pb2_grpc import EngineStub
from tests.support.replicas import SECRET, Replica
from tests.support.servers import Server
from tests.support.services import Service, free_port, wait_until

LONG = {"max_tokens": 2000, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tiny_llama):
    replica = Replica(tiny_llama)
    with Server("api", "--api-key", "unused", env=replica.env, wait=False) as api:
        assert [wait_until(api.status), api.status("/livez"), api.status("/readyz")] == [503, 200, 200]
        with ThreadPoolExecutor() as pool:
            early = pool.submit(api.client.completions.create, model="", prompt="a")
            with replica:
                assert early.result().choices
                yield api, replica


@pytest.fixture
def apart(running):
    running[1].start()
    running[0].wait_until_healthy()
    return running


def stream(api, **fields):
    return api.stream("a", headers={"authorization": "Bearer unused"}, **LONG | fields)


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events if event)


@pytest.fixture(scope="module")
def expected(running):
    return text_of(stream(running[0]))


def test_services_run_apart(apart, tiny):
    request = {"model": "", "prompt": "a", "seed": 4}
    assert apart[0].client.completions.create(**request).choices == tiny.client.completions.create(**request).choices


def test_the_api_key_guards_all_but_probes_and_metrics(apart):
    api, _ = apart
    assert [api.status(path) for path in ("/ping", "/metrics", "/v1/models", "/openapi.json")] == [200, 200, 401, 401]
    assert requests.get(f"{api.url}/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401


def test_a_stream_is_held_until_a_new_engine_attaches_to_the_same_worker(apart, expected):
    api, replica = apart
    events = stream(api)
    before = [next(events)]
    replica.kill("engine")
    before += itertools.takewhile(bool, events)  # up to the first keep-alive
    assert (api.status(), api.status("/readyz"), api.metric("octavo_requests_held")) == (503, 200, 1)
    assert replica.probes("worker") == [200, 200]
    replica.start()
    assert text_of([*before, *events]) == expected
    assert replica.services["worker"].log().count("loading") == 1


@pytest.mark.parametrize("role", ["engine", "worker"])
def test_with_no_other_replica_a_drain_finishes_its_requests(apart, expected, role):
    api, replica = apart
    moved, events = api.metric("octavo_requests_moved_total"), stream(api)
    first = next(events)
    replica.services[role].process.terminate()
    assert text_of([first, *events]) == expected
    assert replica.services[role].process.wait(20) == 0
    assert api.metric("octavo_requests_moved_total") == moved
    if role == "worker":
        assert (replica.probes("engine"), replica.grpc_health(), replica.in_flight()) == ([200, 503], [True, False], 0)
    else:
        assert replica.probes("worker") == [200, 200]


@pytest.mark.exhaustive
def test_gateways_that_go(apart, expected):
    _, replica = apart
    with Server("api", env=replica.env) as other:
        events = stream(other)
        first, busy = next(events), other.stream("b", n=64, **LONG)
        next(busy)
        other.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: replica.in_flight() == 0)
        other.process.send_signal(signal.SIGCONT)
        busy.close()
        other.wait_until_healthy()
        last = stream(other)
        opening = next(last)
        other.process.terminate()
        wait_until(lambda: other.status("/readyz") == 503)
        assert (other.status("/livez"), other.post("/v1/completions", {"prompt": "a"}).status_code) == (200, 503)
        assert [text_of([first, *events]), text_of([opening, *last])] == [expected] * 2
        assert other.process.wait(20) == 0


def test_a_stream_moves_only_to_the_same_weights_and_waits_a_bounded_time(apart, tiny_llama, tmp_path):
    _, replica = apart
    weights = Path(shutil.copytree(tiny_llama, tmp_path / "tuned")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1024] + bytes(1024))
    tuned = Replica(str(weights.parent))
    flags = "--hold-timeout", 1, "--engine-address", replica.address, tuned.address
    with tuned, Server("api", *flags, env=replica.env) as api:
        api.wait_for_replicas(2)
        events = stream(api, n=8)
        next(events)
        (replica if replica.in_flight() else tuned).kill("engine")
        assert "--hold-timeout" in list(events)[-1]["error"]["message"]
        assert api.complete("a")["choices"]


def test_a_gateway_refuses_an_engine_of_another_model(apart):
    status_address = f"127.0.0.1:{free_port()}"
    with Server("api", "shape:toy", "--status-address", status_address, env=apart[1].env, wait=False) as api:
        wait_until(lambda: "refusing it, since its model" in api.log())
        assert (api.status(), api.status("/readyz")) == (503, 503)
        assert requests.get(f"http://{status_address}/readyz", timeout=30).status_code == 503
        assert "is not this gateway's shape:toy" in requests.get(f"{api.url}/readyz", timeout=30).text
        assert "is not this gateway's shape:toy" in api.post("/v1/completions", {"prompt": "a"}).text


@pytest.mark.parametrize(("secret", "words"), [("wrong", "link secret"), (SECRET, "another engine is attached")])
def test_a_second_engine_does_not_get_the_worker(apart, secret, words):
    api, replica = apart
    other = {"OCTAVO_LINK_SECRET": secret, "OCTAVO_ENGINE_ADDRESS": f"127.0.0.1:{free_port()}"}
    with Service("engine", env=replica.env | other) as engine:
        wait_until(lambda: words in engine.log())
    assert api.client.completions.create(model="", prompt="a").choices
    assert replica.grpc_health() == [True, True]


@pytest.mark.parametrize(
    ("secret", "fields", "code"),
    [
        ("wrong", {}, grpc.StatusCode.UNAUTHENTICATED),
        (SECRET, {"prompt_tokens": [10**6]}, grpc.StatusCode.INVALID_ARGUMENT),
        (SECRET, {"max_tokens": 10**6}, grpc.StatusCode.INVALID_ARGUMENT),
        (SECRET, {"sampling": {"logit_bias": {10**6: 1}}}, grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_a_bad_grpc_message_ends_only_its_own_stream(apart, secret, fields, code):
    api, replica = apart
    message = pb.GatewayMessage(requests=[{"prompt_tokens": [1], "max_tokens": 1} | fields])
    metadata = [(SECRET_METADATA_KEY, secret.encode())]
    with grpc.insecure_channel(replica.address) as channel, pytest.raises(grpc.RpcError) as error:
        list(EngineStub(channel).Generate(iter([message]), metadata=metadata, timeout=20))
    assert error.value.code() == code
    assert api.client.completions.create(model="", prompt="a").choices


def peak_kibibytes(replica):
    status = Path(f"/proc/{replica.services['engine'].process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0])


@pytest.mark.parametrize(
    ("method", "mebibytes", "code"),
    [
        ("/octavo.v1.Engine/Generate", 60, grpc.StatusCode.UNAUTHENTICATED),
        ("/octavo.v1.Engine/Metrics", 60, grpc.StatusCode.UNAUTHENTICATED),
        ("/grpc.health.v1.Health/Check", 65, grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
)
def test_a_huge_message_with_no_secret_is_refused_unread(apart, method, mebibytes, code):
    before = peak_kibibytes(apart[1])
    with grpc.insecure_channel(apart[1].address) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary(method)(bytes(mebibytes << 20), timeout=20)
    assert error.value.code() == code
    assert peak_kibibytes(apart[1]) - before < mebibytes << 9


@pytest.mark.parametrize(
    ("compression", "code", "mebibytes"),
    [
        (grpc.Compression.Gzip, grpc.StatusCode.UNIMPLEMENTED, 15),
        (grpc.Compression.NoCompression, grpc.StatusCode.RESOURCE_EXHAUSTED, 240),  # half of what is sent
    ],
)
def test_long_names_in_health_calls_are_not_kept(apart, compression, code, mebibytes):
    before = peak_kibibytes(apart[1])
    request = HealthCheckRequest(service="a" * (30 << 20))
    with grpc.insecure_channel(apart[1].address) as channel:
        calls = [HealthStub(channel).Watch(request, timeout=60, compression=compression) for _ in range(16)]
        for call in calls:
            with pytest.raises(grpc.RpcError) as error:
                next(call)
            assert error.value.code() == code
    assert peak_kibibytes(apart[1]) - before < mebibytes << 10
    assert apart[1].grpc_health() == [True, True]


def test_watchers_are_counted_and_crowd_out_no_probe(apart):
    with grpc.insecure_channel(apart[1].address) as channel:

        def watch():
            call = HealthStub(channel).Watch(HealthCheckRequest(service="readiness"), timeout=60)
            try:
                return call if next(call).status == HealthCheckResponse.SERVING else None
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

        calls = [watch() for _ in range(33)]
        assert [call is not None for call in calls] == [True] * 32 + [False]
        assert apart[1].grpc_health() == [True, True]
        calls[0].cancel()
        wait_until(watch)


@pytest.mark.parametrize("sent", [[], [b"\xff\xff"]])
def test_a_health_call_that_sends_no_request_is_ended(apart, sent):
    silence = queue.Queue()
    messages = itertools.chain(sent, iter(silence.get, None))
    with grpc.insecure_channel(apart[1].address) as channel, pytest.raises(grpc.RpcError) as error:
        channel.stream_unary("/grpc.health.v1.Health/Check")(messages, timeout=20)
    silence.put(None)
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_an_engine_starts_nothing_beside_a_trial_and_a_suspect_only_once_confirmed(apart):
    kinds = {1: {"is_suspect": True, "trial": 7}, 2: {"is_suspect": True}, 3: {}}
    submitted = [{"id": number, "prompt_tokens": [1], "max_tokens": 1} | kind for number, kind in kinds.items()]
    outbox, history, waiting, unconfirmed = queue.Queue(), [], [], []
    outbox.put(pb.GatewayMessage(requests=submitted))
    with grpc.insecure_channel(apart[1].address) as channel:
        for message in EngineStub(channel).Generate(
            iter(outbox.get, None), 20, [(SECRET_METADATA_KEY, SECRET.encode())]
        ):
            history += [f"token {number}" for number in message.ids]
            history += [f"start {number}" for number in message.started_ids]
            waiting += message.status.waiting_ids
            unconfirmed += message.started_ids
            if waiting:  # the one that is no suspect is reported while it is held
                outbox.put(pb.GatewayMessage(confirmed_ids=unconfirmed, tried_ids=message.ids))
                unconfirmed = []
            if "token 3" in history:
                break
    outbox.put(None)
    assert waiting == [3]
    history.remove("start 3")
    assert history == ["start 1", "token 1", "start 2", "token 2", "token 3"]
