"""A trainer's changes, on real processes. Each reply is compared with that of a model started on its version."""

import asyncio
import contextlib
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch

from octavo import LLM, AsyncLLM, SamplingParams
from octavo.lora.request import LoRARequest
from tests.support import hub
from tests.support.adapters import save_adapter
from tests.support.replicas import Replica
from tests.support.servers import Server, events
from tests.support.services import wait_until
from tests.support.tiny_models import edit_tensors, random_model, save_model

PROMPTS = [[1, *range(10, 50), last] for last in range(60, 64)]  # they share two blocks
SHORT, LONG = 24, 1500
FIELDS = {"seed": 3, "temperature": 1, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def runs(tiny_llama, tmp_path_factory):
    """A trainer's folder."""
    folder = tmp_path_factory.mktemp("runs")
    model = random_model("llama")
    for seed in (1, 2):
        save_adapter(model, folder / f"adapter{seed}", seed=seed)
    for name in ("v1", "v2"):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
        model.save_pretrained(shutil.copytree(tiny_llama, folder / name))
    return folder


def generate(llm, max_tokens=SHORT, **options):
    """The tokens and logprobs of each of PROMPTS."""
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    results = llm.generate(prompts, SamplingParams(max_tokens=max_tokens, **FIELDS), use_tqdm=False, **options)
    outputs = [result.outputs[0] for result in results]
    return [[(t, each[t].logprob) for t, each in zip(out.token_ids, out.logprobs, strict=True)] for out in outputs]


class Expected(dict):
    """By version: what a model that was started on it gives."""

    def __init__(self, folders):
        self.folders = folders

    def __missing__(self, version):
        with LLM(self.folders[version]) as llm:
            self[version] = generate(llm, LONG)
        return self[version]


@pytest.fixture(scope="module")
def expected(tiny_llama, runs):
    return Expected({"default": tiny_llama, "v1": runs / "v1", "v2": runs / "v2"})


def begin(server, place=0, max_tokens=SHORT, **fields):
    """The version that a stream's head names, and its chunks."""
    body = {"prompt": PROMPTS[place], "max_tokens": max_tokens, "stream": True, "return_token_ids": True}
    reply = server.post("/v1/completions", body | FIELDS | fields, stream=True)
    return reply.headers.get("x-weight-version"), filter(None, events(reply))


def tokens_of(chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    pairs = (zip(each["token_ids"], each["logprobs"]["token_logprobs"], strict=True) for each in choices)
    return list(itertools.chain.from_iterable(pairs))


def ask(server, **options):
    version, chunks = begin(server, **options)
    return version, tokens_of(chunks)


def cached_tokens(server):
    return server.complete(PROMPTS[0], max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]


def get(server, path):
    return requests.get(server.url + path, timeout=120).json()


def post(server, path, status=200, **body):
    reply = server.post(path, {name: str(value) if isinstance(value, Path) else value for name, value in body.items()})
    assert reply.status_code == status, reply.text
    return reply


def update(server, folder, status=200, **fields):
    return post(server, "/update_weights_from_disk", status, model_path=folder, weight_version=folder.name, **fields)


@pytest.fixture(scope="module")
def running(tiny_llama, runs):
    flags = "--enable-trainer-routes", "--trainer-dirs", runs, "--enable-lora", "--max-loras", 2
    with Server("serve", tiny_llama, *flags) as server:
        yield server


@pytest.fixture
def server(running, runs):
    post(running, "/wake_up")
    update(running, runs / "v1")
    return running


def test_server_info_has_what_trl_reads(running):
    config = get(running, "/server_info?config_format=json")["vllm_config"]
    model = {"dtype": "torch.float32", "quantization": None, "logprobs_mode": "raw_logprobs"}
    assert (model | {"return_sampling_mask": False}).items() <= config["model_config"].items()
    assert config["lora_config"] == {"max_loras": 2, "max_lora_rank": 16}
    assert (config["parallel_config"]["data_parallel_size"], config["weight_transfer_config"]) == (1, None)


def test_adapters_are_loaded_replaced_and_unloaded(server, runs):
    def load(name, folder, status=200, **fields):
        return post(server, "/v1/load_lora_adapter", status, lora_name=name, lora_path=runs / folder, **fields).text

    assert load("policy", "adapter1") == "Success: LoRA adapter 'policy' added successfully."
    load("other", "adapter2")
    base, first, second = (ask(server, model=name)[1] for name in (None, "policy", "other"))
    assert base != first != second != base
    assert "load_inplace" in load("policy", "adapter2", status=400)
    load("policy", "adapter2", load_inplace=True)
    _, running = begin(server, model="policy", max_tokens=LONG)
    for name in ("policy", "other"):
        assert name in [card.id for card in server.client.models.list()]
        post(server, "/v1/unload_lora_adapter", lora_name=name)
        post(server, "/v1/unload_lora_adapter", 404, lora_name=name)
        post(server, "/v1/completions", 404, prompt="a", model=name)
    tokens = tokens_of(running)
    assert (len(tokens), tokens[:SHORT]) == (LONG, second)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def test_a_bad_adapter_or_checkpoint_gets_a_400_and_changes_nothing(server, runs, expected):
    bad = runs / "bad"
    for name in ("half adapter", "empty adapter"):
        shutil.copytree(runs / "adapter1", bad / name)
    for name in ("half", "partial"):
        shutil.copytree(runs / "v2", bad / name)
    cut_short(bad / "half adapter/adapter_model.safetensors")
    (bad / "empty adapter/adapter_model.safetensors").unlink()
    save_adapter(random_model("llama", intermediate_size=32), bad / "foreign adapter")
    cut_short(bad / "half/model.safetensors")
    edit_tensors(bad / "partial", {"model.norm.weight": None})
    save_model(bad / "foreign", num_hidden_layers=1)
    post(server, "/v1/load_lora_adapter", lora_name="kept", lora_path=runs / "adapter1")
    adapted = ask(server, model="kept")

    adapters = {
        "missing": "not a folder",
        "half": "adapter_config.json",
        "half adapter": "adapter_model.safetensors",
        "empty adapter": "has no adapter_model.safetensors",
        "foreign adapter": "made for another model",
    }
    for name, cause in adapters.items():
        fields = {"lora_name": "kept", "lora_path": bad / name, "load_inplace": True}
        assert cause in post(server, "/v1/load_lora_adapter", 400, **fields).text
    checkpoints = {
        "missing": "not a folder",
        "half": "model.safetensors",
        "partial": "lacks the tensor norm.weight",
        "foreign": "num_hidden_layers",
        "half adapter": "adapter",
    }
    for name, cause in checkpoints.items():
        assert cause in update(server, bad / name, 400).text
    assert ask(server) == ("v1", expected["v1"][0][:SHORT])
    assert ask(server, model="kept") == adapted
    post(server, "/v1/unload_lora_adapter", lora_name="kept")


def test_no_cached_block_outlives_a_reset_or_its_version(server, runs):
    cached_tokens(server)
    assert cached_tokens(server) == 32
    assert post(server, "/reset_prefix_cache").json() == {"success": True}
    assert [cached_tokens(server), cached_tokens(server)] == [0, 32]
    assert post(server, "/reset_encoder_cache").text == ""
    assert update(server, runs / "v2").json()["success"]
    assert [cached_tokens(server), cached_tokens(server)] == [0, 32]


@pytest.mark.parametrize("aborts", [False, True])
def test_a_stream_ends_on_its_own_version_or_is_aborted(server, runs, expected, aborts):
    version, running = begin(server, max_tokens=LONG)
    post(server, "/pause?mode=keep")  # so that the stream is sure to be unfinished
    update(server, runs / "v2", abort_all_requests=aborts)
    assert get(server, "/weight_info") == {"weight_version": "v2"}
    post(server, "/resume")
    chunks = list(running)
    tokens = tokens_of(chunks)
    assert (version, tokens) == ("v1", expected["v1"][0][: len(tokens)])
    assert (chunks[-1]["choices"][0]["finish_reason"], len(tokens) < LONG) == ("abort" if aborts else "length", aborts)
    assert ask(server)[0] == "v2"


@pytest.mark.parametrize("level", [1, 2])
def test_requests_wait_through_a_sleep(server, expected, level):
    _, kept = begin(server, max_tokens=LONG)
    assert post(server, f"/sleep?level={level}&mode=keep").json() == {"status": "sleeping", "level": level}
    assert server.metric("vllm:engine_sleep_state", sleep_state="awake") == 0
    _, late = begin(server, place=1)
    assert "asleep" in post(server, "/resume", 400).text
    assert post(server, "/wake_up?tags=weights").json() == {"status": "sleeping", "tags": ["weights"]}
    assert get(server, "/is_sleeping") == {"is_sleeping": True}
    assert (server.metric("octavo_requests_held"), server.metric("octavo_paused"), server.status()) == (2, 1, 200)
    assert post(server, "/wake_up?tags=kv_cache").json()["status"] == "awake"
    assert get(server, "/is_paused") == {"is_paused": False}
    assert (tokens_of(kept), tokens_of(late)) == (expected["v1"][0], expected["v1"][1][:SHORT])


@pytest.mark.parametrize("path", ["/pause?mode=now", "/sleep?level=3", "/sleep?level=deep", "/wake_up?tags=all"])
def test_a_bad_query_is_named(server, path):
    assert post(server, path, 400).json()["error"]["param"] in path
    assert get(server, "/is_paused") == {"is_paused": False}


@pytest.mark.exhaustive
@pytest.mark.parametrize("role", ["api", "engine", "worker"])
def test_changes_outlive_a_restart(server, runs, expected, role):
    post(server, "/v1/load_lora_adapter", lora_name=role, lora_path=runs / "adapter1")
    adapted = ask(server, model=role)
    post(server, "/sleep")
    (child,) = server.children(role)
    child.kill()
    wait_until(lambda: server.children(role) not in ([], [child]))
    server.wait_until_healthy()
    assert get(server, "/is_sleeping") == {"is_sleeping": True}
    post(server, "/wake_up")
    assert [ask(server), ask(server, model=role)] == [("v1", expected["v1"][0][:SHORT]), adapted]


@pytest.mark.exhaustive
def test_a_worker_that_finds_other_files_after_a_restart_serves_nothing_until_the_next_update(server, runs, expected):
    update(server, shutil.copytree(runs / "v2", runs / "reused"))
    shutil.copytree(runs / "v1", runs / "reused", dirs_exist_ok=True)
    server.children("worker")[0].kill()
    wait_until(lambda: "have changed since the update" in server.log(), 240)
    assert server.status() == 503
    update(server, runs / "reused")
    assert ask(server) == ("reused", expected["v1"][0][:SHORT])


@pytest.mark.exhaustive
def test_offloaded_blocks_do_not_cross_versions(tiny_llama, runs, expected, tmp_path):
    flags = "--max-model-len", 128, "--num-gpu-blocks-override", 10, "--kv-offloading-size", 0.001
    flags += "--kv-offloading-dir", tmp_path, "--enable-trainer-routes", "--trainer-dirs", runs
    with Server("serve", tiny_llama, *flags) as server:

        def evict():
            for first in range(100, 104):
                server.complete([first] * 120, max_tokens=1)

        cached_tokens(server)
        evict()
        assert cached_tokens(server) == 32
        evict()
        update(server, runs / "v1")
        assert (cached_tokens(server), ask(server)) == (0, ("v1", expected["v1"][0][:SHORT]))


@pytest.mark.exhaustive
def test_weights_come_from_a_revision_on_the_hub(tiny_llama, runs, expected, tmp_path):
    with (
        hub.StandInHub(main=tiny_llama, step1=runs / "v1") as stand_in,
        Server("serve", hub.NAME, "--enable-trainer-routes", env=hub.hub_environment(stand_in, tmp_path)) as server,
    ):
        assert "step2" in post(server, "/update_weights_from_disk", 400, model_path=hub.NAME, revision="step2").text
        reply = post(server, "/update_weights_from_disk", model_path=hub.NAME, revision="step1")
        assert ask(server) == (reply.json()["weight_version"], expected["v1"][0][:SHORT])


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["worker", "engine", "gateway"])
def test_new_weights_under_load_on_two_replicas_and_two_gateways_with_a_kill(tiny_llama, runs, expected, victim):
    for version in expected.folders:
        assert len(expected[version]) == len(PROMPTS)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Replica(tiny_llama)) for _ in range(2)]
        flags = "--enable-trainer-routes", "--trainer-dirs", runs, "--engine-address", *(r.address for r in replicas)

        def start_gateway():
            gateway = stack.enter_context(Server("api", *flags, env=replicas[0].env))
            gateway.wait_for_replicas(2)
            return gateway

        gateways = [start_gateway(), start_gateway()]
        replies, has_ended, doomed = [], threading.Event(), []

        def client(number):
            while not has_ended.is_set():
                gateway, place, max_tokens = gateways[number % 2], number % 4, (SHORT, 200, LONG)[number % 3]
                try:
                    version, tokens = ask(gateway, place=place, max_tokens=max_tokens)
                except requests.RequestException:
                    assert gateway in doomed
                    has_ended.wait(0.1)
                else:
                    assert tokens == expected[version][place][:max_tokens]
                    replies.append((gateway, version))

        def wait_for_replies(version):
            def have_come():
                for each in filter(lambda each: each.done(), clients):
                    each.result()
                return all(replies.count((gateway, version)) >= 3 for gateway in gateways)

            wait_until(have_come, 240)

        pool = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(has_ended.set)
        clients = [pool.submit(client, number) for number in range(6)]
        wait_for_replies("default")
        update(gateways[1], runs / "v1")
        wait_for_replies("v1")

        # The kill comes once the change is decided, and while streams on the old version keep it from ending.
        version, old = begin(gateways[1], max_tokens=LONG, n=8)
        updating = pool.submit(update, gateways[0], runs / "v2")
        wait_until(lambda: get(gateways[1], "/weight_info") == {"weight_version": "v2"})
        assert not updating.done()
        if victim == "gateway":
            doomed.append(gateways[0])
            gateways[0].process.kill()
            gateways[0] = start_gateway()
        else:
            max(replicas, key=Replica.in_flight).kill(victim)
            for replica in replicas:
                replica.start()
            updating.result()
            assert sum(gateway.metric("octavo_requests_moved_total") for gateway in gateways) > 0
        first_choice = [chunk for chunk in old if chunk["choices"][0]["index"] == 0]
        assert (version, tokens_of(first_choice)) == ("v1", expected["v1"][0])
        wait_for_replies("v2")
        has_ended.set()
        for each in clients:
            each.result()

        for alone, other in itertools.permutations(replicas):  # each replica has the newest version
            gateways[0].wait_for_replicas(2)
            other.kill("engine")
            assert [ask(gateway) for gateway in gateways] == [("v2", expected["v2"][0][:SHORT])] * 2
            assert alone.grpc_health() == [True, True]
            other.start()


@pytest.mark.exhaustive
def test_llm_sleeps_and_takes_new_weights(tiny_llama, runs, expected):
    with LLM(tiny_llama, enable_sleep_mode=True) as llm:
        assert (llm.get_weight_version(), llm.reset_prefix_cache(), llm.reset_mm_cache()) == ("default", True, None)
        llm.sleep(level=2)
        with pytest.raises(RuntimeError, match="wake_up"):
            generate(llm)
        assert (llm.wake_up(tags=["weights"]), llm.is_sleeping()) == (False, True)
        with pytest.raises(ValueError, match="not a folder"):
            llm.update_weights_from_disk(runs / "missing")
        assert llm.update_weights_from_disk(runs / "v1") == llm.get_weight_version() != "default"
        assert (llm.wake_up(tags=["kv_cache"]), llm.is_sleeping()) == (True, False)
        assert generate(llm, LONG) == expected["v1"]


@pytest.mark.exhaustive
def test_async_llm_pauses_and_takes_adapters_and_weights(tiny_llama, runs, expected):
    async def run(llm):
        def stream(max_tokens, **options):
            params = SamplingParams(max_tokens=max_tokens, **FIELDS)
            return llm.generate({"prompt_token_ids": PROMPTS[0]}, params, **options)

        async def last(results):
            return [result async for result in results][-1].outputs[0]

        running = stream(LONG)
        await anext(running)
        await llm.pause_generation()
        assert ((await last(running)).finish_reason, await llm.is_paused()) == ("abort", True)
        late = asyncio.create_task(last(stream(SHORT)))
        assert await llm.update_weights_from_disk(runs / "v1", weight_version="v1") == await llm.get_weight_version()
        await llm.resume_generation()
        await llm.sleep(mode="wait")
        assert await llm.is_sleeping() and await llm.wake_up() and await llm.reset_prefix_cache()
        await llm.reset_encoder_cache()
        assert (await late).token_ids == [token for token, _ in expected["v1"][0][:SHORT]]

        adapter = LoRARequest("policy", 7, shutil.copytree(runs / "adapter1", runs / "overwritten"))
        first = await last(stream(SHORT, lora_request=adapter))
        shutil.copytree(runs / "adapter2", adapter.lora_path, dirs_exist_ok=True)
        assert await llm.add_lora(adapter) and await llm.list_loras() == {7}
        assert (await last(stream(SHORT, lora_request=adapter))).logprobs != first.logprobs
        assert [await llm.remove_lora(7), await llm.remove_lora(7), await llm.list_loras()] == [True, False, set()]

    with AsyncLLM(tiny_llama, enable_lora=True) as llm:
        asyncio.run(run(llm))
