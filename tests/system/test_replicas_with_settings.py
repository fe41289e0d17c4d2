"""The settings that change a model, through `octavo serve` with two replicas, of which one is then restarted."""

import json

import pytest

from tests.support.hub import NAME, StandInHub, hub_environment
from tests.support.servers import Server
from tests.support.services import wait_until

# A stand-in for the machine's free memory, which a file beside it gives.
SITECUSTOMIZE = """
import pathlib, sys
if "worker" in sys.orig_argv:
    from octavo_runtime import resources
    resources.available_memory = lambda: int(pathlib.Path(__file__).with_name("free").read_text())
"""
SETTINGS = {
    "--hf-overrides": {"max_position_embeddings": 300},
    "--rope-scaling": {"rope_type": "linear", "factor": 2},
    "--override-generation-config": {"max_new_tokens": 3, "temperature": 0},
    "--chat-template": {"chat_template": "{{ greeting }} {{ messages[0].content }}"},
    "--default-chat-template-kwargs": {"greeting": "hello"},
}

pytestmark = pytest.mark.xdist_group("replicas with settings")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "free").write_text(str(40 << 20))
    return folder


@pytest.fixture(scope="module")
def server(tiny_llama, site):
    flags = ["-dp", 2, "--kv-cache-memory-bytes", "16M", "--hf-token", "made-up"]
    flags += [f"{flag}={json.dumps(value)}" for flag, value in SETTINGS.items()]
    with StandInHub(token="made-up", main=tiny_llama) as hub:
        env = hub_environment(hub, site / "home", PYTHONPATH=str(site))
        with Server("serve", NAME, *flags, env=env) as server:
            server.wait_for_replicas(2)
            yield server


def test_each_setting_takes_effect(server):
    chat = server.post("/tokenize", {"messages": [{"role": "user", "content": "a"}]}).json()
    assert chat["max_model_len"] == 600
    assert server.post("/detokenize", {"tokens": chat["tokens"]}).json()["prompt"] == "hello a"
    choices = server.complete("a", max_tokens=20, n=4, ignore_eos=True, return_token_ids=True)["choices"]
    (tokens,) = {tuple(choice["token_ids"]) for choice in choices}
    assert len(tokens) == 3
    assert "made-up" not in server.log()


def test_a_killed_worker_restarts_beside_a_full_pool(server, site):
    (site / "free").write_text(str(22 << 20))  # room for its pool, but not if this were halved again
    server.child("worker", 1).kill()
    wait_until(lambda: server.log().count("the KV pool holds") == 3, 120)
    server.wait_for_replicas(2)
