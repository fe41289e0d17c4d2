"""How the commands start, fail and end."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.fork_server import FRESH
from tests.support.servers import Server
from tests.support.services import Service, assert_one_line_error, free_port, is_gone, run_octavo, wait_until
from tests.support.tiny_models import sentencepiece_tokenizer


def test_an_engine_warns_of_a_failed_handshake_only_if_it_repeats():
    def is_logged_after_another():
        worker.accept()[0].close()
        return "WARNING [engine] no worker at" in engine.log()

    with socket.create_server(("127.0.0.1", 0)) as worker:  # a stand-in that ends in mid-handshake
        worker.settimeout(60)
        flags = "--worker-address", f"127.0.0.1:{worker.getsockname()[1]}", "--link-secret", "secret"
        with Service("engine", *flags, "--engine-address", f"127.0.0.1:{free_port()}") as engine:
            worker.accept()[0].close()
            with worker.accept()[0]:
                assert "WARNING" not in engine.log()
            wait_until(is_logged_after_another)


def test_a_missing_model(tmp_path):
    assert_one_line_error(run_octavo("serve", tmp_path / "none", "--port", free_port()), "none", "not a folder")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert_one_line_error(run_octavo("serve", "nobody/nothing", "--port", free_port(), env=offline), "nobody/nothing")


def test_an_unsupported_model(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["T5Model"]}')
    sentencepiece_tokenizer().save_pretrained(tmp_path)  # or the gateway would have a complaint of its own
    assert_one_line_error(run_octavo("serve", tmp_path, "--port", free_port()), "T5Model", "LlamaForCausalLM")


def test_a_port_in_use(tiny, tiny_llama):
    assert_one_line_error(run_octavo("serve", tiny_llama, "--port", tiny.port), str(tiny.port), "in use")


def test_a_pool_too_small_for_the_context(tiny_llama):
    flags = "--max-model-len", 1000, "--num-gpu-blocks-override", 4, "--port", free_port()
    assert_one_line_error(run_octavo("serve", tiny_llama, *flags), "64 tokens", "1000")


def test_tcp_without_a_secret():
    assert_one_line_error(run_octavo("engine", "--engine-address", f"127.0.0.1:{free_port()}"), "OCTAVO_LINK_SECRET")


def assert_no_orphan_after(signum, server):
    (engine,) = wait_until(lambda: server.children("worker") and server.children("engine"))
    children = server.children()
    sockets = Path(next(word for word in engine.cmdline() if "unix:" in word).partition("unix:")[2]).parent
    server.process.send_signal(signum)
    assert server.process.wait(20) == (-signum if signum == signal.SIGKILL else 0)
    wait_until(lambda: all(map(is_gone, children)) and not sockets.exists())
    assert "Traceback" not in server.log()


def start_afresh(model, **options):
    """By vLLM's module, and with no fork server, so that each process makes its own imports."""
    module = [sys.executable, "-m", "octavo.entrypoints.openai.api_server"]
    return Server("--model", model, command=module, env=os.environ | FRESH, **options)


def test_only_the_worker_loads_torch_and_an_interrupt_leaves_no_orphan(tiny_llama):
    with start_afresh(tiny_llama) as server:
        server.complete("a")
        for role in ("api", "engine", "worker"):
            (child,) = server.children(role)
            assert any("libtorch" in mapping.path for mapping in child.memory_maps()) == (role == "worker")
        assert_no_orphan_after(signal.SIGINT, server)


def test_no_orphan_when_serve_is_killed(tiny_llama):
    with Server("serve", tiny_llama) as server:
        assert_no_orphan_after(signal.SIGKILL, server)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_no_orphan_when_serve_ends_while_it_loads(tiny_llama, signum):
    with start_afresh(tiny_llama, wait=False) as server:
        assert_no_orphan_after(signum, server)
