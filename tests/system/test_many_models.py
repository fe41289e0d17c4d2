"""Several tiny models behind one gateway, on real processes."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import tempfile

import pytest
import requests
import yaml

from octavo._client import CHAT, EMBEDDINGS, RERANK, connect
from octavo_runtime.resources import available_memory
from tests.support import pooling
from tests.support.adapters import save_adapter
from tests.support.servers import Server, events, samples
from tests.support.services import Service, assert_one_line_error, free_port, run_octavo, wait_until
from tests.support.tiny_models import random_model

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
TENANTS = {
    "all": {"api_key": "all"},
    "rag": {"api_key": "rag", "models": ["chat", "embed", "rank"]},
    "old": {"api_key": "old", "models": "v1"},
    "tuned": {"api_key": "tuned", "models": ["tuned"]},
}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    pooling.save_body(folder / "embed", "BertModel")
    pooling.save_modules(folder / "embed", {"pooling_mode_mean_tokens": True})
    pooling.save_body(folder / "rank", "BertForSequenceClassification", num_labels=1)
    save_adapter(random_model("llama"), folder / "adapter")
    shutil.copytree(tiny_llama, folder / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    config = {
        "chat-template": TEMPLATE,
        "speculative-config": "none",
        "models": [
            {"model": tiny_llama, "served-model-name": ["old", "v1"], "max-model-len": 64},
            {"model": tiny_llama, "served-model-name": "new", "max-model-len": 96, "enable-lora": True},
            *({"model": str(folder / name), "served-model-name": name} for name in ("embed", "rank", "broken")),
        ],
        "aliases": {"chat": {"old": 1, "new": 1}},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    access = "--tenants", json.dumps(TENANTS), "--admin-key", "admin"
    trainer = "--enable-trainer-routes", "--trainer-dirs", folder
    memory = available_memory()
    with Server("serve", "--config", folder / "config.yaml", *access, *trainer) as server:
        server.wait_for_replicas(4)
        server.folder, server.memory = folder, memory
        yield server


def ask(server, path, status=200, key="all", **body):
    reply = server.post(path, body, headers={"authorization": f"Bearer {key}"})
    assert reply.status_code == status, reply.text
    return reply.json() if reply.text.startswith("{") else reply.text


def refusal(server, path, status, **body):
    return ask(server, path, status, **body)["error"]["message"]


def get(server, path, key="all"):
    return requests.get(server.url + path, headers={"authorization": f"Bearer {key}"}, timeout=60)


def listed(server, key="all"):
    return {card["id"]: card["max_model_len"] for card in get(server, "/v1/models", key).json()["data"]}


def test_every_route_goes_to_the_model_that_is_named(server):
    for name, answers in (("old", "old"), ("v1", "old"), ("new", "new")):
        replies = [
            ask(server, "/v1/completions", model=name, prompt="a", max_tokens=1),
            ask(server, "/v1/chat/completions", model=name, messages=HI, max_tokens=1),
            ask(server, "/v1/messages", model=name, messages=HI, max_tokens=1),
            ask(server, "/v1/responses", model=name, input="Hi", max_output_tokens=1),
            ask(server, "/inference/v1/generate", model=name, token_ids=[1], sampling_params={"max_tokens": 1}),
        ]
        assert {reply["model"] for reply in replies} == {answers}
    lengths = {name: ask(server, "/tokenize", model=name, prompt="a")["max_model_len"] for name in ("old", "new")}
    assert lengths == {"old": 64, "new": 96}
    assert ask(server, "/v1/score", model="embed", text_1="a", text_2="a")["data"][0]["score"] == pytest.approx(1)
    assert "generates none" in refusal(server, "/v1/completions", 400, model="embed", prompt="a")
    assert listed(server) == {"old": 64, "v1": 64, "new": 96, "embed": 402, "rank": 402, "broken": None, "chat": 64}


def test_a_request_with_no_model_goes_to_the_only_one_for_its_route(server):
    assert ask(server, "/v1/embeddings", input="a")["model"] == "embed"
    assert ask(server, "/v1/rerank", query="a", documents=["b"])["model"] == "rank"
    assert "has several: 'old', 'new'" in refusal(server, "/v1/completions", 400, prompt="a")
    assert ask(server, "/v1/completions", key="old", prompt="a")["model"] == "old"
    assert ask(server, "/v1/completions", key="rag", prompt="a")["model"] in ("old", "new")


def test_a_client_finds_a_model_for_its_route_with_no_probe(server):
    async def find(route):
        async with connect(server.url, "rag") as client:
            return (await client.find_model(None, [route]))[0]

    before = server.metric("http_requests_total", method="POST")
    assert [asyncio.run(find(route)) for route in (CHAT, EMBEDDINGS, RERANK)] == ["chat", "embed", "rank"]
    assert server.metric("http_requests_total", method="POST") == before


def test_a_key_uses_and_learns_of_only_its_own_models(server):
    assert list(listed(server, "rag")) == ["embed", "rank", "chat"]
    assert list(listed(server, "old")) == ["old", "v1"]
    for name in ("new", "chat", "nothing"):
        message = f"model: {name!r} does not exist: the models are 'old', 'v1'"
        assert refusal(server, "/v1/completions", 404, key="old", model=name, prompt="a") == message
        assert refusal(server, "/tokenize", 404, key="old", model=name, prompt="a") == message
        assert get(server, f"/v1/models/{name}", "old").json()["error"]["message"] == message


def test_health_names_no_model_where_a_key_is_limited(tiny_llama, tmp_path):
    models = [{"served-model-name": name, "engine-address": f"unix:/nowhere/{name}"} for name in ("old", "hidden")]
    (tmp_path / "models.json").write_text(json.dumps({"models": models}))
    flags = "--models-file", tmp_path / "models.json", "--tenants", json.dumps(TENANTS)
    with Server("api", tiny_llama, *flags, wait=False) as api:
        wait_until(lambda: api.status("/readyz") == 200, 120)
        reply = requests.get(api.url + "/health", timeout=60)
    assert reply.status_code == 503
    assert reply.json()["error"]["message"] == "no model is ready: each is loading, or the log says why not"


def test_a_wrong_edit_does_not_end_a_gateway_that_has_had_no_replica(tiny_llama, tmp_path):
    file, entry = tmp_path / "models.json", {"served-model-name": "a", "engine-address": "unix:/nowhere/a"}
    file.write_text(json.dumps({"models": [entry]}))
    with Server("api", tiny_llama, "--models-file", file, wait=False) as api:
        wait_until(lambda: api.status("/readyz") == 200, 120)
        file.write_text(json.dumps({"models": [entry | {"hold-timeout": "soon"}]}))
        wait_until(lambda: "the model 'a' keeps its old settings" in api.log())
        assert api.status("/readyz") == 200


def test_a_conversation_stays_with_one_of_an_aliases_models(server):
    answered = []
    for number in range(12):
        first = [{"role": "user", "content": f"Hi {number}"}]
        later = [*first, {"role": "assistant", "content": "Yes?"}, *HI]
        turns = ("/v1/chat/completions", first), ("/v1/chat/completions", later), ("/v1/messages", later)
        (model,) = {ask(server, path, model="chat", messages=each, max_tokens=1)["model"] for path, each in turns}
        answered.append(model)
    assert set(answered) == {"old", "new"}


def test_a_model_whose_worker_cannot_load_says_why(server):
    wait_until(lambda: "'broken' cannot be served" in server.log())
    assert "safetensors" in refusal(server, "/v1/completions", 503, model="broken", prompt="a")
    assert server.status("/health") == server.status("/readyz") == 200


def test_the_pools_together_take_half_of_the_memory_and_mostly_go_to_models_that_generate(server):
    found = re.findall(r"\[worker (\w+)\] ready on .* holds (\d+) tokens", server.log())
    bytes_a_token = {}
    for name, folder in (("old", "broken"), ("new", "broken"), ("embed", "embed"), ("rank", "rank")):
        config = json.loads((server.folder / folder / "config.json").read_text())
        heads = config.get("num_key_value_heads", config["num_attention_heads"])
        width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        bytes_a_token[name] = 2 * 4 * config["num_hidden_layers"] * heads * width
    pools = {name: int(tokens) * bytes_a_token[name] for name, tokens in found}
    assert pools["old"] == pytest.approx(pools["new"], rel=0.01)
    assert pools["old"] > 4 * pools["embed"]
    assert sum(pools.values()) < 0.75 * server.memory  # alone, each would take half


def test_metrics_are_labelled_by_model(server):
    before = server.metric("vllm:generation_tokens_total", model_name="old")
    ask(server, "/v1/completions", model="new", prompt="a", max_tokens=3, ignore_eos=True)
    assert server.metric("vllm:generation_tokens_total", model_name="old") == before
    assert server.metric("http_requests_total", model_name="new", handler="/v1/completions", status="2xx") > 0
    found = samples(server.url)
    ready = {each.labels["model_name"]: each.value for each in found if each.name == "octavo_replicas_ready"}
    assert ready == {"old": 1, "new": 1, "embed": 1, "rank": 1, "broken": 0}
    engines = {each.labels["model_name"] for each in found if each.name == "vllm:num_requests_running"}
    assert engines == {"old", "new", "embed", "rank"}
    assert len({(each.name, *sorted(each.labels.items())) for each in found}) == len(found)
    types = re.findall("# TYPE .*", get(server, "/metrics").text)
    assert len(set(types)) == len(types)


def test_a_trainer_changes_one_model_and_its_adapters_are_routed(server):
    adapter = {"key": "admin", "lora_path": str(server.folder / "adapter"), "model": "new"}
    for taken in ("old", "chat"):
        assert "is named" in refusal(server, "/v1/load_lora_adapter", 400, lora_name=taken, **adapter)
    ask(server, "/v1/load_lora_adapter", lora_name="tuned", **adapter)
    assert get(server, "/v1/models/tuned").json()["parent"] == "new"
    assert get(server, "/v1/models/tuned", "tuned").json()["parent"] is None  # which that key may not use
    assert ask(server, "/v1/completions", model="tuned", prompt="a")["model"] == "tuned"
    ask(server, "/v1/completions", 404, key="rag", model="tuned", prompt="a")
    ask(server, "/v1/unload_lora_adapter", key="admin", lora_name="tuned")
    ask(server, "/v1/completions", 404, model="tuned", prompt="a")

    assert "has several" in refusal(server, "/pause", 400, key="admin")
    assert "is an alias" in refusal(server, "/pause?model=chat", 400, key="admin")
    ask(server, "/pause?model=new", key="admin")
    paused = {name: get(server, f"/is_paused?model={name}", "admin").json()["is_paused"] for name in ("old", "new")}
    ask(server, "/v1/completions", model="old", prompt="a")
    ask(server, "/resume?model=new", key="admin")
    assert paused == {"old": False, "new": True}


def test_a_start_fails_with_two_models_of_one_name_or_none_that_loads(tiny_llama):
    assert_one_line_error(run_octavo("serve", tiny_llama, tiny_llama), "both have the name")
    result = run_octavo("serve", "/nowhere/a", "/nowhere/b", "--port", 0)
    assert result.returncode == 1
    assert "/nowhere/a" in result.stderr.splitlines()[-1] and "/nowhere/b" in result.stderr.splitlines()[-1]


def test_a_gateway_follows_its_file_and_loses_no_stream(tiny_llama, tmp_path):
    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())  # pytest's own are too long for a socket's name
        to_worker = "--worker-address", f"unix:{sockets}/worker"
        stack.enter_context(Service("worker", tiny_llama, *to_worker))
        engine = stack.enter_context(Service("engine", *to_worker, "--engine-address", f"unix:{sockets}/engine"))
        file = tmp_path / "models.json"

        def publish(text):
            """As a kubelet does: in a new folder, to which a link then moves."""
            folder = tempfile.mkdtemp(dir=tmp_path)
            with open(f"{folder}/models.json", "w") as content:
                content.write(text)
            (tmp_path / "next").symlink_to(folder)
            (tmp_path / "next").replace(tmp_path / "data")

        def serve(**entries):
            models = [{"model": tiny_llama, "served-model-name": name} | own for name, own in entries.items()]
            publish(json.dumps({"models": models}))

        def stream(name):
            body = {"prompt": "a", "max_tokens": 300, "seed": 1, "ignore_eos": True, "stream": True, "model": name}
            return filter(None, events(api.post("/v1/completions", body, stream=True)))

        def text_of(chunks):
            return "".join(chunk["choices"][0]["text"] for chunk in chunks)

        file.symlink_to(tmp_path / "data" / "models.json")
        os.symlink(f"{sockets}/engine", f"{sockets}/own")  # which stands in for an engine of its own
        own = {"engine-address": f"unix:{sockets}/own"}
        tcp = {"engine-address": "127.0.0.1:1"}
        serve(kept={}, removed=own, changed={}, wrong={"hold-timeout": "soon"}, tcp=tcp)
        flags = "--models-file", file, "--engine-address", f"unix:{sockets}/engine", "--stall-timeout", 100
        status = f"127.0.0.1:{free_port()}"
        api = stack.enter_context(Server("api", *flags, "--status-address", status))
        api.wait_for_replicas(3)
        page = requests.get(f"http://{status}/metrics", {"name[]": "octavo_requests_held"}, timeout=60).text
        assert re.findall("(?m)^[^#].*", page) == [
            f'octavo_requests_held{{model_name="{name}"}} 0.0' for name in listed(api)
        ]
        assert "--hold-timeout soon" in refusal(api, "/v1/completions", 503, model="wrong", prompt="a")
        assert "OCTAVO_LINK_SECRET" in refusal(api, "/v1/completions", 503, model="tcp", prompt="a")
        expected = text_of(stream("kept"))

        with engine.suspended():  # so that the streams outlast the change
            streams = [stream(name) for name in ("kept", "removed", "changed")]
            serve(kept={}, removed=own | {"seed": "x"}, changed={}, tcp=tcp)  # an idle successor, removed with it
            wait_until(lambda: "the model 'removed' keeps its old settings" in api.log())
            serve(kept={}, changed={"max-logprobs": 1}, added={}, late={"model": str(tmp_path / "late")})
            wait_until(lambda: list(listed(api)) == ["kept", "changed", "added", "late"])
            ask(api, "/v1/completions", 404, model="removed", prompt="a")
            assert "is not a folder" in refusal(api, "/v1/completions", 503, model="late", prompt="a")
            wait_until(lambda: "'tcp' has been removed" in api.log())  # so the unused models have been closed
            assert not re.search("'(removed|changed)' has been", api.log())
        assert [text_of(each) for each in (*streams, stream("added"))] == [expected] * 4
        wait_until(lambda: "'removed' has been removed" in api.log() and "'changed' has been replaced" in api.log())
        ask(api, "/v1/completions", 400, model="changed", prompt="a", logprobs=2)
        assert "'kept'" not in api.log()
        assert api.log().count("'removed' has been removed") == 1
        assert api.metric("octavo_idle_seconds", model_name="removed") is None

        shutil.copytree(tiny_llama, tmp_path / "copy")
        (tmp_path / "copy").rename(tmp_path / "late")
        wait_until(lambda: api.metric("octavo_replicas_ready", model_name="late"))
        assert text_of(stream("late")) == expected

        publish('{"models": [{"model": "a"}, {"model": "a"}]}')
        wait_until(lambda: "keeping the models as they are: models 1 and 2 both" in api.log())
        for change, logged in ({"tokenizer": "/nowhere"}, " for now: "), ({"seed": "x"}, ": --seed x"):
            serve(kept=change)
            wait_until(lambda logged=logged: f"the model 'kept' keeps its old settings{logged}" in api.log())
            assert (list(listed(api)), text_of(stream(None))) == (["kept"], expected)

        # A mistyped model, which in the chart is also a new name for the same engines.
        publish(
            json.dumps({"models": [{"model": tiny_llama, "served-model-name": "kept"}], "aliases": {"a": {"kept": 1}}})
        )
        wait_until(lambda: "a" in listed(api))
        publish(json.dumps({"models": [{"model": "/typo"}], "aliases": {"a": {"/typo": 1}, "b": {"/typo": 1}}}))
        wait_until(lambda: "the model '/typo' keeps its old settings for now" in api.log())
        assert (list(listed(api)), text_of(stream("b"))) == (["kept", "a", "b"], expected)
        assert get(api, "/v1/models/a").json()["root"] == "a"
        assert "'kept' has been" not in api.log()
        renamed = {"model": tiny_llama, "served-model-name": "renamed"}
        publish(json.dumps({"models": [renamed], "aliases": {"kept": {"renamed": 1}}}))
        wait_until(lambda: text_of(stream("kept")) == expected and list(listed(api)) == ["renamed", "kept"])
        wait_until(lambda: "'kept' has been replaced" in api.log())
        assert api.metric("octavo_tenant_requests_in_flight", model_name="kept") is None
        assert api.metric("octavo_tenant_requests_in_flight", model_name="renamed") == 0
        serve(kept={})
        wait_until(lambda: text_of(stream("kept")) == expected and list(listed(api)) == ["kept"])

        # A new revision, whose files have loaded and whose engine is not up yet.
        serve(kept={"model": str(tmp_path / "late"), "engine-address": f"unix:{sockets}/next"})
        wait_until(lambda: f"unix:{sockets}/next" in api.log())
        assert (get(api, "/v1/models/kept").json()["root"], text_of(stream("kept"))) == (tiny_llama, expected)
        with engine.suspended():
            begun = stream("kept")
            os.symlink(f"{sockets}/engine", f"{sockets}/next")  # which stands in for a new engine
        wait_until(lambda: get(api, "/v1/models/kept").json()["root"] == str(tmp_path / "late"))
        assert [text_of(begun), text_of(stream("kept"))] == [expected] * 2

        serve(misspelt={"engine-address": f"unix:{sockets}/next", "hold-timeout": "soon"})
        wait_until(lambda: "the model 'misspelt' keeps its old settings: --hold-timeout soon" in api.log())
        assert text_of(stream("kept")) == expected
