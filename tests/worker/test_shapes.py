"""The built-in shapes, and the random weights that they run with."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import RandomWeights
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.checkpoint.sources import DenseLayer, Sources
from octavo_worker.checkpoint.stored import Stacked, Stored
from octavo_worker.kernels.interface import Code
from octavo_worker.models.registry import read_config
from tests.support import in_process, probes

CPU = torch.device("cpu")
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}


@cache
def files_of(shape):
    """Opening a shape writes its whole tokenizer."""
    return ModelFiles.open(f"shape:{shape}")


def config_of(shape, **overrides):
    return read_config(replace(files_of(shape), overrides=overrides))


def open_layer(config, stored, outputs=256, inputs=384):
    """As a worker would, and the dense weights that it stands for."""
    quantization = choose_quantization(None, config.quantization_config)
    sources = Sources(RandomWeights(config, torch.float32, CPU), quantization, dtype=torch.float32, device=CPU)
    layer = sources.open(stored, outputs, inputs, columns=slice(0, inputs), role="layer")
    return layer, sources.dense(stored, outputs, inputs)(slice(0, outputs))


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("llama-3.1-8b", 8.03),
        ("qwen3-0.6b", 0.596),
        ("qwen3-30b-a3b", 30.53),
        ("qwen3.5-27b", 26.89),
        ("gemma-4-26b-a4b", 25.22),
        ("gpt-oss-20b", 20.91),
        ("deepseek-v3", 671.0),
    ],
)
def test_a_shape_has_the_named_models_size(shape, billions):
    assert config_of(shape).parameters.total == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "trait", "expected"),
    [
        ("qwen3.5-27b", "is_recurrent", [True, True, True, False]),
        ("gemma-4-26b-a4b", "window", [1024, 0]),
        ("gpt-oss-20b", "window", [128, 0]),
        ("deepseek-v3", "has_experts", [False, False, False, True]),
    ],
)
def test_a_few_layers_hold_every_kind(shape, trait, expected):
    config = config_of(shape, num_hidden_layers=len(expected))
    assert [getattr(config, trait)(index) for index in range(config.num_hidden_layers)] == expected


@pytest.mark.parametrize(
    ("shape", "overrides", "code", "block", "error"),
    [
        ("deepseek-v3", {}, Code.FLOAT8, (128, 128), 0.04),
        ("gpt-oss-20b", {}, Code.FLOAT4, (1, 32), 0.15),
        ("llama-3.1-8b", GPTQ, Code.UINT4, (1, 128), 0.15),
    ],
)
def test_random_weights_take_the_checkpoints_codes_and_blocks(shape, overrides, code, block, error):
    layer, dense = open_layer(config_of(shape, **overrides), Stored("experts.up", stacked=Stacked(1, num_experts=2)))
    rows = slice(0, len(dense))
    scales = layer.read(rows).scales
    assert layer.code == code
    assert (len(dense) // len(scales.unique_consecutive(dim=0)), dense.shape[1] // scales.shape[1]) == block
    assert (layer.weights(rows) - dense).std() < error * dense.std()


def test_gpt_oss_keeps_its_attention_dense():
    layer, _ = open_layer(config_of("gpt-oss-20b"), Stored("layers.0.self_attn.q_proj"))
    assert isinstance(layer, DenseLayer)


@pytest.mark.parametrize(
    ("shape", "is_wide"), [("qwen3-30b-a3b", True), ("gemma-4-26b-a4b", False), ("llama-3.1-8b", False)]
)
def test_the_embedding_is_wide_before_experts_unless_it_is_the_head(shape, is_wide):
    embedding = RandomWeights(config_of(shape), torch.float32, CPU).read("embed_tokens.weight", 8, 64)
    assert (embedding.std() > 1) == is_wide


@pytest.mark.parametrize(
    ("shape", "narrower"),
    [
        ("qwen3.5-27b", {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "num_attention_heads": 4}),
        ("gemma-4-26b-a4b", {"num_experts": 8, "moe_intermediate_size": 32}),
        ("gpt-oss-20b", {"num_local_experts": 4}),
        ("deepseek-v3", {"n_routed_experts": 16, "moe_intermediate_size": 160, "num_attention_heads": 2}),
    ],
)
def test_a_narrowed_shape_generates(shape, narrower):
    sizes = {"num_hidden_layers": 4, "vocab_size": 300, "hidden_size": 160, "intermediate_size": 96}
    flags = {"load_format": "dummy", "max_model_len": 32, "kv_cache_memory_bytes": "32M"}
    worker = probes.load(files_of(shape).folder, hf_overrides=sizes | narrower, **flags)
    (outputs,) = in_process.generate(worker, [([3, 4, 5], 3, Sampling(logprobs=0))])
    assert [-20 < output.logprobs.logprob < 0 for output in outputs] == [True] * 3
