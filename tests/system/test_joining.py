"""Nodes that do not belong in a group, with real processes."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.services import Service, assert_one_line_error, free_port, wait_until
from tests.system.test_parallel import SECRET, node_flags, worker


def start_node(model, flags, rank):
    address = f"127.0.0.1:{free_port()}"
    return Service("worker", model, *flags, "--node-rank", rank, "--worker-address", address, env=SECRET)


@pytest.fixture(scope="module")
def fine_tuned(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tuned") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.q_proj.weight"][3, 5] += 0.01
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_a_node_with_the_same_config_and_other_weights_is_refused(tiny_llama, fine_tuned):
    flags = node_flags(free_port())
    with start_node(tiny_llama, flags, rank=0) as leader:
        assert_one_line_error(worker(fine_tuned, *flags, "--node-rank", 1), "node 1 has weights", "node 0 has")
        assert leader.process.wait(20) == 1


def test_only_the_newcomer_to_a_running_group_is_refused(tiny_llama, tmp_path):
    flags = node_flags(free_port())
    copy = shutil.copytree(tiny_llama, tmp_path / "mounted elsewhere")
    newcomers = {
        "rank 5 has": ("-tp", 6, "--nnodes", 6, "--node-rank", 5),
        "--hf-overrides": ("--node-rank", 1, "--hf-overrides", '{"rope_theta": 500}'),
        "already joined": ("--node-rank", 1),
    }
    with start_node(tiny_llama, flags, rank=0) as leader, start_node(copy, flags, rank=1) as follower:
        wait_until(lambda: "ready on 2" in leader.log(), 240)
        for words, wrong in newcomers.items():
            assert_one_line_error(worker(tiny_llama, *flags, *wrong), words)
        wait_until(lambda: leader.log().count("refused a newcomer") >= len(newcomers))
        assert (leader.process.poll(), follower.process.poll()) == (None, None)
