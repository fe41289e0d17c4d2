"""What a family may ask of the loader. Llama is patched to stand in for one that does."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import Checkpoint, RandomWeights, read_indices
from octavo_worker.models.llama import Llama
from octavo_worker.models.registry import read_config
from tests.support.in_process import generate
from tests.support.probes import load, next_logprobs
from tests.support.tiny_models import edit_tensors, save_model

TOKENS = list(range(3, 40))
RENAMES = ((r"^trunk\.", ""), (r"^layers\.(\d+)\.ffn\.", r"layers.\1.mlp."), (r"\.mlp\.w2\.", ".mlp.down_proj."))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Path(save_model(tmp_path_factory.mktemp("plain")))


@pytest.fixture
def respelt(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(Llama, "tensor_renames", RENAMES)
    folder = shutil.copytree(plain, tmp_path / "respelt")
    tensors = {
        name.replace("model.", "trunk.").replace(".mlp.", ".ffn.").replace("down_proj", "w2"): tensor
        for name, tensor in load_file(plain / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def config_only(plain, tmp_path):
    """Whatever reads its weights fails."""
    return shutil.copytree(plain, tmp_path / "config-only", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def blocks_of_128(monkeypatch):
    monkeypatch.setattr(Llama, "block_multiple", 128)


def test_renames_apply_in_order_to_a_target_and_to_a_draft_model(plain, respelt):
    draft = {"method": "draft_model", "model": str(respelt), "num_speculative_tokens": 2}
    assert next_logprobs(respelt, TOKENS, speculative_config=draft) == next_logprobs(plain, TOKENS)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("trunk.layers.0.ffn.w2.weight", r"tensor {} is \[3\]"), ("trunk.layers.0.ffn.w4.weight", "not use: {}$")],
)
def test_an_error_spells_a_renamed_tensor_as_its_file_does(respelt, name, problem):
    edit_tensors(respelt, {name: torch.ones(3)})
    with pytest.raises(StartupError, match=problem.format(re.escape(name))):
        load(respelt)


@pytest.mark.usefixtures("blocks_of_128")
@pytest.mark.parametrize(
    ("flags", "block_size"), [({}, 128), ({"num_gpu_blocks_override": 3}, 128), ({"block_size": 256}, 256)]
)
def test_a_block_is_as_large_as_the_family_needs(plain, flags, block_size):
    worker = load(plain, **flags)
    capacity = worker[1].capacity
    assert capacity.block_size == block_size
    assert capacity.num_blocks == flags.get("num_gpu_blocks_override", capacity.num_blocks)
    assert len(generate(worker, [(TOKENS, 3, Sampling())])[0]) == 3


@pytest.mark.usefixtures("blocks_of_128")
def test_a_block_size_that_does_not_fit_is_refused_before_the_weights(config_only):
    with pytest.raises(StartupError, match="--block-size is 64, but a LlamaForCausalLM needs a multiple of 128"):
        load(config_only, block_size=64)


@pytest.mark.usefixtures("blocks_of_128")
def test_a_draft_model_that_needs_large_blocks_is_refused_before_the_weights(config_only):
    draft = {"method": "draft_model", "model": str(config_only), "num_speculative_tokens": 2}
    with pytest.raises(StartupError, match=r"the draft model \S+ needs KV blocks of 128 tokens"):
        load(config_only, speculative_config=draft)


def test_mtp_is_refused_before_the_weights_if_the_family_has_no_head(config_only):
    with pytest.raises(StartupError, match="the method mtp is not implemented for LlamaForCausalLM"):
        load(config_only, speculative_config={"method": "mtp", "num_speculative_tokens": 1})


def test_the_tensors_of_an_mtp_head_are_harmless_whatever_their_type(plain, respelt):
    scale = torch.ones(2, 2).to(torch.float8_e8m0fnu)
    edit_tensors(respelt, {"mtp.0.ffn.w2.scale": scale, "mtp.layers.0.eh_proj.weight": torch.ones(2, 2)})
    assert next_logprobs(respelt, TOKENS) == next_logprobs(plain, TOKENS)


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (torch.tensor([[0, 7]]), "holds 0 to 7, but config.json implies 0 to 6"),
        (torch.tensor([[-1, 3]], dtype=torch.int32), "holds -1 to 3"),
        (torch.tensor([[0.0, 3.0]]), "is torch.float32"),
    ],
)
def test_a_table_of_experts_is_checked(respelt, table, problem):
    edit_tensors(respelt, {"trunk.tid2eid": table})
    checkpoint = Checkpoint(ModelFiles.open(str(respelt)), safetensors_only=True, renames=RENAMES)
    with pytest.raises(StartupError, match=f"tensor trunk.tid2eid {problem}"):
        read_indices(checkpoint, "tid2eid", 1, 2, count=7)


def test_a_random_table_of_experts_names_them_all_and_is_the_same_each_time(plain):
    weights = RandomWeights(read_config(ModelFiles.open(str(plain))), torch.bfloat16, torch.device("cpu"))
    first, second = (read_indices(weights, "tid2eid", 100, 2, count=7) for _ in range(2))
    assert first.unique().tolist() == list(range(7))
    assert first.equal(second)
