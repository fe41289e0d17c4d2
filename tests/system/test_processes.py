"""How the commands start, fail and end."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import openai
import pytest
import requests

from octavo_proto import SECRET_METADATA_KEY
from octavo_proto import engine_pb2 as pb
from octavo_proto.engine_pb2_grpc import EngineStub
from tests.support.servers import SMOL, Server
from tests.support.services import Service, assert_one_line_error, free_port, is_gone, run_octavo, wait_until

ENDLESS = {"model": "", "prompt": "a", "max_tokens": 4000, "n": 64, "extra_body": {"ignore_eos": True}}


def test_a_missing_model(tmp_path):
    assert_one_line_error(run_octavo("serve", tmp_path / "none", "--port", free_port()), "none", "not a folder")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert_one_line_error(run_octavo("serve", "nobody/nothing", "--port", free_port(), env=offline), "nobody/nothing")


def test_an_unsupported_model(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    assert_one_line_error(run_octavo("serve", tmp_path, "--port", free_port()), "BertModel", "LlamaForCausalLM")


def test_a_port_in_use(tiny, tiny_llama):
    assert_one_line_error(run_octavo("serve", tiny_llama, "--port", tiny.port), str(tiny.port), "in use")


def test_a_pool_too_small_for_the_context(tiny_llama):
    flags = "--max-model-len", 1000, "--num-gpu-blocks-override", 4, "--port", free_port()
    assert_one_line_error(run_octavo("serve", tiny_llama, *flags), "64 tokens", "1000")


def test_tcp_without_a_secret():
    assert_one_line_error(run_octavo("engine", "--engine-address", f"127.0.0.1:{free_port()}"), "OCTAVO_LINK_SECRET")


def test_only_the_worker_loads_torch(tiny):
    for role in ("api", "engine", "worker"):
        (child,) = tiny.children(role)
        assert any("libtorch" in mapping.path for mapping in child.memory_maps()) == (role == "worker")


@pytest.mark.parametrize(
    ("signum", "when"),
    [(signal.SIGINT, "ready"), (signal.SIGKILL, "ready"), (signal.SIGTERM, "loading"), (signal.SIGKILL, "loading")],
)
def test_no_orphan_however_serve_ends(tiny_llama, signum, when):
    module = [sys.executable, "-m", "octavo.entrypoints.openai.api_server"]
    with Server("--model", tiny_llama, command=module, wait=when == "ready") as server:
        (engine,) = wait_until(lambda: server.children("worker") and server.children("engine"))
        children = server.children()
        sockets = Path(next(word for word in engine.cmdline() if "unix:" in word).partition("unix:")[2]).parent
        server.process.send_signal(signum)
        assert server.process.wait(20) == (-signum if signum == signal.SIGKILL else 0)
        wait_until(lambda: all(map(is_gone, children)) and not sockets.exists())
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("role", ["engine", "worker"])
def test_a_dead_child_fails_its_requests(tiny_llama, role):
    with Server("serve", tiny_llama) as server, ThreadPoolExecutor() as pool:
        children = server.children()
        whole = pool.submit(server.client.completions.create, **ENDLESS)
        stream = server.client.completions.create(**ENDLESS, stream=True)
        for _ in range(500):
            next(stream)
        server.children(role)[0].kill()
        with pytest.raises(openai.APIError, match="the request was lost"):
            list(stream)
        assert whole.exception(20).status_code == 503
        assert server.process.wait(20) == 1
        assert f"the {role} process was killed by SIGKILL" in server.log()
        assert all(map(is_gone, children))


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_the_request(smol, stream):
    (worker,) = smol.children("worker")
    body = json.dumps({"prompt": "a", "max_tokens": 1900, "n": 16, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", smol.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: worker.cpu_percent(0.2) > 20)
    wait_until(lambda: worker.cpu_percent(0.2) == 0, 10)
    assert smol.client.completions.create(model=SMOL, prompt="a", max_tokens=1).usage.completion_tokens == 1


@pytest.fixture(scope="module")
def apart(tiny_llama):
    """The three commands over TCP, configured by variables, and the gateway started first."""
    engine_address = f"127.0.0.1:{free_port()}"
    settings = {
        "OCTAVO_MODEL": tiny_llama,
        "OCTAVO_ENGINE_ADDRESS": engine_address,
        "OCTAVO_WORKER_ADDRESS": f"localhost:{free_port()}",
        "OCTAVO_LINK_SECRET": "open sesame",
        "OCTAVO_PORT": "tcp://127.0.0.1:9",
    }
    env = os.environ | settings
    with Server("api", "--api-key", "unused", env=env, wait=False) as api, Service("engine", env=env):
        assert wait_until(api.status) == 503
        with Service("worker", env=env):
            api.wait_until_healthy()
            yield api, env


def test_services_run_apart(apart, tiny):
    api, _ = apart
    request = {"model": "", "prompt": "a", "seed": 4}
    assert api.client.completions.create(**request).choices == tiny.client.completions.create(**request).choices


def test_the_api_key_guards_all_but_probes(apart):
    api, _ = apart
    assert [api.status(path) for path in ("/ping", "/v1/models", "/openapi.json")] == [200, 401, 401]
    assert requests.get(f"{api.url}/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401


def test_an_engine_with_the_wrong_secret_gets_no_worker(apart):
    api, env = apart
    other = {"OCTAVO_LINK_SECRET": "wrong", "OCTAVO_ENGINE_ADDRESS": f"127.0.0.1:{free_port()}"}
    with Service("engine", env=env | other) as engine:
        wait_until(lambda: "link secret" in engine.log())
    assert api.client.completions.create(model="", prompt="a").choices


@pytest.mark.parametrize(
    ("secret", "fields", "code"),
    [
        (b"wrong", {}, grpc.StatusCode.UNAUTHENTICATED),
        (b"open sesame", {"prompt_tokens": [10**6]}, grpc.StatusCode.INVALID_ARGUMENT),
        (b"open sesame", {"max_tokens": 10**6}, grpc.StatusCode.INVALID_ARGUMENT),
        (b"open sesame", {"sampling": {"logit_bias": {10**6: 1}}}, grpc.StatusCode.INVALID_ARGUMENT),
    ],
)
def test_a_bad_grpc_message_ends_only_its_own_stream(apart, secret, fields, code):
    api, env = apart
    message = pb.GatewayMessage(requests=[{"prompt_tokens": [1], "max_tokens": 1} | fields])
    with grpc.insecure_channel(env["OCTAVO_ENGINE_ADDRESS"]) as channel, pytest.raises(grpc.RpcError) as error:
        list(EngineStub(channel).Generate(iter([message]), metadata=[(SECRET_METADATA_KEY, secret)], timeout=20))
    assert error.value.code() == code
    assert api.client.completions.create(model="", prompt="a").choices
