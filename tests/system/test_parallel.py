"""Tensor parallelism over gloo, with real processes."""

import contextlib
import json
import os

import pytest
import torch

from octavo import LLM, SamplingParams
from octavo_worker.service import _SHARED_SETTINGS
from octavo_worker.settings import WorkerSettings
from tests.support.servers import FEW_LAYERS, GPT2, SMOL, Server
from tests.support.services import Service, assert_one_line_error, free_port, is_gone, run_octavo, wait_until
from tests.support.tiny_models import save_model

PROMPTS = ["The", "Water boils at a temperature of", "The ferry left at dawn, and by noon it was gone. " * 4]
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 5, "ignore_eos": True}
SECRET = os.environ | {"OCTAVO_LINK_SECRET": "open sesame"}


def complete(server, prompts=PROMPTS, **fields):
    return server.complete(prompts, **GREEDY | fields, return_tokens_as_token_ids=True)["choices"]


def assert_same_within_1e_3(choices, expected):
    worst = 0.0
    for ours, theirs in zip(choices, expected, strict=True):
        assert ours["logprobs"]["tokens"] == theirs["logprobs"]["tokens"]
        for top, expected_top in zip(ours["logprobs"]["top_logprobs"], theirs["logprobs"]["top_logprobs"], strict=True):
            assert top.keys() == expected_top.keys()
            worst = max(worst, *(abs(top[token] - expected_top[token]) for token in top))
    print(f"logprobs differ from one rank's by at most {worst:.1e}")
    assert worst < 1e-3


@pytest.mark.exhaustive
def test_three_ranks_match_one_and_keep_their_bits_in_a_batch():
    command = "serve", SMOL, "--hf-overrides", json.dumps(FEW_LAYERS), "--dtype", "float32"
    with Server(*command) as one, Server(*command, "-tp", 3, "--no-enable-prefix-caching") as server:
        assert len(server.children("worker")) == 3
        together = complete(server)
        assert_same_within_1e_3(together, complete(one))
        assert [complete(server, prompt)[0]["logprobs"] for prompt in PROMPTS] == [c["logprobs"] for c in together]


def test_two_ranks_match_one_and_end_together(gpt2):
    with Server("serve", GPT2, "--tensor-parallel-size", 2) as server:
        assert_same_within_1e_3(complete(server), complete(gpt2))
        assert complete(server, logit_bias={50256: 100})[0]["logprobs"]["tokens"][0] == "token_id:50256"
        ranks = server.children("worker")
        listening = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        ranks[1].kill()
        wait_until(lambda: all(map(is_gone, ranks)), 10)
        wait_until(lambda: "rank 1 of 2 has died" in server.log())


def node_flags(port):
    return "-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--cpu-threads", 1


def test_two_nodes_match_one_rank_and_end_together(gpt2, tmp_path):
    flags, env = node_flags(free_port()), SECRET | {"OCTAVO_ENGINE_ADDRESS": f"unix:{tmp_path}/e"}
    env["OCTAVO_WORKER_ADDRESS"] = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Service("worker", GPT2, *flags, "--node-rank", rank, env=env)) for rank in (1, 0)]
        stack.enter_context(Service("engine", env=env))
        api = stack.enter_context(Server("api", GPT2, env=env))
        assert_same_within_1e_3(complete(api), complete(gpt2))
        nodes[1].process.kill()
        assert nodes[0].process.wait(10) == 1
        assert "rank 0 of 2 has died" in nodes[0].log()


def test_more_ranks_than_kv_heads(tmp_path):
    model, params = save_model(tmp_path, num_key_value_heads=1, intermediate_size=101), SamplingParams(**GREEDY)
    with LLM(model) as one, LLM(model, tensor_parallel_size=2) as two:
        expected, found = (llm.generate("hello there", params)[0].outputs[0] for llm in (one, two))
    assert found.token_ids == expected.token_ids
    assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


def test_a_model_served_through_the_triton_kernels_gives_the_cpus_tokens(tiny, tiny_llama):
    flags = "--device", "interpreter", "-tp", 2, "--max-num-batched-tokens", 8, "--max-num-seqs", 4
    with Server("serve", tiny_llama, *flags) as server:
        prompts = ["a", "hello, you", "be"]
        assert_same_within_1e_3(complete(server, prompts, max_tokens=6), complete(tiny, prompts, max_tokens=6))


def worker(model, *flags):
    return run_octavo("worker", model, "--worker-address", f"127.0.0.1:{free_port()}", *flags, env=SECRET)


def test_heads_that_do_not_divide():
    assert_one_line_error(worker(SMOL, "-tp", 2), "9 attention heads", "3 KV heads", "2 ranks", "1, 3, 9")


@pytest.mark.skipif(torch.cuda.device_count() >= 2, reason="this machine has the GPUs")
def test_more_ranks_than_gpus(tiny_llama):
    assert_one_line_error(
        worker(tiny_llama, "-tp", 2, "--device", "cuda"), "needs 2 GPU", f"sees {torch.cuda.device_count()}"
    )


def test_ranks_that_do_not_divide_over_nodes(tiny_llama):
    assert_one_line_error(worker(tiny_llama, "-tp", 3, "--nnodes", 2), "--tensor-parallel-size 3", "--nnodes 2")


@pytest.mark.parametrize(("rank", "words"), [(0, "node 1 of 2 did not join"), (1, "node 0 did not answer")])
def test_a_node_that_never_joins(tiny_llama, rank, words):
    result = worker(tiny_llama, *node_flags(free_port()), "--node-rank", rank, "--join-timeout", 1)
    assert_one_line_error(result, words, "--join-timeout")


def test_a_node_with_another_secret_is_turned_away_and_one_with_other_flags_is_named(tiny_llama):
    flags, address = node_flags(free_port()), f"127.0.0.1:{free_port()}"
    with Service("worker", tiny_llama, *flags, "--worker-address", address, env=SECRET) as leader:
        assert_one_line_error(
            worker(tiny_llama, *flags, "--node-rank", 1, "--link-secret", "wrong"), "OCTAVO_LINK_SECRET"
        )
        other = worker(tiny_llama, *flags, "--node-rank", 1, "--block-size", 32)
        assert_one_line_error(other, "--block-size 32", "rank 0 has unset")
        assert leader.process.wait(20) == 1


def test_ranks_compare_every_flag_but_those_of_their_own_machine():
    """A new flag fails this test until it is either compared or listed here."""
    through_their_effects = {"model", "revision", "hf_overrides", "rope_scaling", "runner", "task", "convert"}
    own = {"batch_invariant", "cpu_threads", "download_dir", "gpu_memory_utilization", "hf_token", "lora_modules"}
    own |= {"dual_stack", "link_secret", "status_address", "worker_address", "master_addr", "master_port", "node_rank"}
    own |= {"join_timeout", "shutdown_timeout", "stall_timeout", "log_format", "log_level", "profiler_config"}
    assert WorkerSettings.model_fields.keys() - _SHARED_SETTINGS == through_their_effects | own
