"""Mixtures of experts as files store them, and what is refused. test_models.py checks their arithmetic."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.stored import Stored, part_by_input
from octavo_worker.models.registry import read_config
from octavo_worker.parallel.shard import Shard
from tests.support.in_process import generate
from tests.support.probes import load, next_logprobs
from tests.support.tiny_models import EXPERT_FAMILIES, convert_to_bin, edit_config, random_model

TOKENS = list(range(3, 40))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family as transformers saves it by default, which is as its published checkpoints are."""
    folders = {family: tmp_path_factory.mktemp(family) for family in EXPERT_FAMILIES}
    for family, folder in folders.items():
        random_model(family).save_pretrained(folder)
    return folders


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda family: shutil.copytree(saved[family], tmp_path / family)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def one_by_one(tensors):
    """From transformers' fused parameters to a layer for each projection, as quantizers write them."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        block = name.removesuffix(".gate_up_proj")
        gates, ups = tensors.pop(name).chunk(2, dim=1)
        for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{block}.down_proj")}.items():
            tensors |= {f"{block}.{expert}.{part}_proj.weight": weight.clone() for expert, weight in enumerate(stack)}
    return tensors


@pytest.mark.parametrize(
    ("family", "published_name"),
    [
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
        ("mixtral", "block_sparse_moe.experts.6.w3.weight"),
        ("qwen2_moe", "mlp.experts.6.up_proj.weight"),
        ("qwen3_moe", "mlp.experts.6.up_proj.weight"),
    ],
)
def test_each_way_of_storing_experts_gives_the_same_bits(saved, tmp_path, family, published_name):
    assert f"model.layers.0.{published_name}" in load_file(saved[family] / "model.safetensors")
    expected = next_logprobs(saved[family], TOKENS)
    random_model(family).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert next_logprobs(tmp_path, TOKENS) == expected
    rewrite(tmp_path, one_by_one)
    assert next_logprobs(tmp_path, TOKENS) == expected
    convert_to_bin(tmp_path)
    assert next_logprobs(tmp_path, TOKENS) == expected


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("qwen3_moe", "layers.1.mlp.experts.5.up_proj.weight"),
        ("qwen3_moe", "layers.0.mlp.gate.weight"),
        ("qwen2_moe", "layers.0.mlp.shared_expert.down_proj.weight"),
        ("mixtral", "layers.0.block_sparse_moe.experts.0.w1.weight"),
        ("granitemoe", "layers.1.block_sparse_moe.output_linear.weight"),
    ],
)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_missing_tensor_is_named(copy_of, family, missing, quantization):
    folder = copy_of(family)
    rewrite(folder, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != f"model.{missing}"})
    with pytest.raises(StartupError, match=f"lacks the tensor {re.escape(missing)}$"):
        load(folder, quantization=quantization)


def test_a_missing_first_expert_is_named_as_the_file_names_the_others(tmp_path):
    random_model("mixtral").save_pretrained(tmp_path, save_original_format=False)
    rewrite(tmp_path, lambda tensors: {name: t for name, t in one_by_one(tensors).items() if ".experts.0." not in name})
    with pytest.raises(StartupError, match=r"lacks the tensor layers\.0\.mlp\.experts\.0\.gate_proj\.weight"):
        load(tmp_path)


def test_a_fused_tensor_that_lacks_an_expert_is_named(copy_of):
    folder = copy_of("granitemoe")
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    rewrite(folder, lambda tensors: tensors | {name: tensors[name][:-1]})
    with pytest.raises(StartupError, match=r"input_linear\.weight is \[6, 200, 72\].*implies \[7, 200, 72\]"):
        load(folder)


def test_experts_that_are_not_stored_alike_are_named(copy_of):
    folder = copy_of("mixtral")
    name = "model.layers.0.block_sparse_moe.experts.4.w2.weight"
    rewrite(folder, lambda tensors: tensors | {name: tensors[name].half()})
    with pytest.raises(StartupError, match=r"experts\.4\.w2 is torch\.float16, but .*experts\.0\.w2 is torch\.float32"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid'"),
        ("qwen3_moe", {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size is 64"),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "config.json, num_experts_per_tok is 8, of only 7 experts"),
        ("qwen2_moe", {"n_group": 4}, "n_group is 4"),
        ("qwen2_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("mixtral", {"routed_scaling_factor": 2.5}, "routed_scaling_factor is 2.5"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("mixtral", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size is 64"),
        ("mixtral", {"swiglu_limit": 7.0}, "swiglu_limit is 7.0"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size is 64"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("granitemoe", {"architectures": ["GraniteMoeHybridForCausalLM"]}, "it is a GraniteMoeHybridForCausalLM"),
    ],
)
def test_a_router_or_setting_that_we_lack_is_refused_from_the_config_alone(saved, tmp_path, family, changes, message):
    shutil.copy(saved[family] / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        read_config(ModelFiles.open(str(tmp_path)))


def test_other_routers_settings_are_accepted_at_their_harmless_values(saved, tmp_path):
    harmless = {"routed_scaling_factor": 1.0, "scoring_func": "softmax", "shared_expert_intermediate_size": None}
    fields = json.loads((saved["qwen3_moe"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | harmless))
    assert read_config(ModelFiles.open(str(tmp_path))).expert_count == 7


def test_expert_parallelism_needs_an_expert_for_each_rank(saved, tiny_llama, tmp_path):
    with pytest.raises(StartupError, match=r"--enable-expert-parallel.*has none"):
        read_config(ModelFiles.open(tiny_llama)).check_divisible(size=2, expert_parallel=True)
    shutil.copy(saved["mixtral"] / "config.json", tmp_path)
    edit_config(tmp_path, num_local_experts=4)
    with pytest.raises(StartupError, match=r"each of the 6 rank.*has 4"):
        read_config(ModelFiles.open(str(tmp_path))).check_divisible(size=6, expert_parallel=True)


def test_a_layer_narrower_than_the_ranks_is_refused():
    with pytest.raises(StartupError, match=r"experts\.0\.w2 has 1 input.*2 ranks"):
        part_by_input(Stored("experts.0.w2"), outputs=8, count=1, unit=1, shard=Shard(rank=1, size=2))


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_dummy_experts_need_no_file(saved, tmp_path, family):
    shutil.copy(saved[family] / "config.json", tmp_path)
    assert all(-20 < logprob < 0 for logprob in next_logprobs(tmp_path, TOKENS, load_format="dummy"))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")  # in rows of padding
@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_router_in_float32_beside_16_bit_weights_is_not_rounded(tmp_path, device):
    flags = {"device": device, "dtype": "bfloat16", "enforce_eager": True, "max_num_batched_tokens": 4}
    random_model("qwen3_moe", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    name = "model.layers.0.mlp.gate.weight"
    rounded = load_file(tmp_path / "model.safetensors")[name].float()

    def logprobs(router):
        rewrite(tmp_path, lambda tensors: tensors | {name: router})
        worker = load(tmp_path, **flags)
        assert worker[1].dtype.endswith("with float32 routers")
        ((output,),) = generate(worker, [(TOKENS[:4], 1, Sampling(temperature=0, logprobs=5))])
        assert all(-20 < logprob < 0 for logprob in output.logprobs.top_logprobs)
        return output.logprobs

    tied = rounded[:1].repeat(len(rounded), 1)
    exact = tied * (1 + (torch.rand(tied.shape, generator=torch.Generator().manual_seed(0)) - 0.5) * 2**-10)
    assert exact.bfloat16().float().equal(tied)
    assert logprobs(exact) != logprobs(tied)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_experts_give_the_bits_of_separate_ones(tmp_path, transposed):
    random_model("qwen3_vl_moe", moe_intermediate_size=48).save_pretrained(tmp_path, save_original_format=False)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    others = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    fused = {}
    separate = {}
    for name in [name for name in others if ".experts." in name]:
        codes = (others.pop(name) * 100).to(torch.float8_e4m3fn)
        scales = torch.rand(len(codes), *(-(-size // 16) for size in codes.shape[1:])) / 50
        block, _, projection = name.rpartition(".")
        parts = projection.split("_")[:-1]
        for suffix, stack in {"": codes, "_scale_inv": scales}.items():
            fused[name + suffix] = stack.mT.contiguous() if transposed else stack
            for part, matrices in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
                for expert, matrix in enumerate(matrices):
                    separate[f"{block}.{expert}.{part}_proj.weight{suffix}"] = matrix.clone()
    rewrite(tmp_path, lambda _: others | separate)
    expected = next_logprobs(tmp_path, TOKENS)
    rewrite(tmp_path, lambda _: others | fused)
    assert next_logprobs(tmp_path, TOKENS) == expected
