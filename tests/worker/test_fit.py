"""What a worker advises when a model is too large."""

from dataclasses import replace

import pytest

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.checkpoint.quantization.schemes import MXFP4, NVFP4, Format, ModelOpt
from octavo_worker.kernels.interface import Code
from octavo_worker.models.llama import Llama
from octavo_worker.models.registry import read_config
from octavo_worker.startup.memory import check_fit


@pytest.fixture(scope="module")
def config():
    return read_config(ModelFiles.open("shape:llama-3.1-8b"))


@pytest.mark.parametrize(
    ("kind", "gib", "advice"),
    [
        ("cpu", 10, "they would fit with --quantization int8 (7.9 GiB) or --quantization int4 (5.1 GiB)"),
        ("cuda", 6, "they would fit with --quantization int4 (5.1 GiB) or --tensor-parallel-size 4 (3.7 GiB)"),
        ("cpu", 2, "find more memory"),
    ],
)
def test_the_refusal_gives_both_sizes_and_what_would_fit(config, kind, gib, advice):
    device = {"usable": gib << 30, "on_gpu": kind == "cuda", "more_memory": "find more memory"}
    with pytest.raises(StartupError) as refusal:
        check_fit(config=config, quantization=Quantization(), itemsize=2, ranks=1, **device)
    assert str(refusal.value) == f"the weights take 15.0 GiB on each rank, and {gib:.1f} GiB are usable: {advice}"


@pytest.mark.parametrize(
    ("exempt", "gib"),
    [
        ({}, 5.4),
        ({"ignore": ["lm_head", "model.layers.*.self_attn.q_norm"]}, 5.4),
        ({"ignore": ["re:.*self_attn.*"]}, 7.2),
        ({"exclude_modules": [f"model.layers.{index}.self_attn*" for index in range(32)]}, 7.2),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, 7.2),
    ],
)
def test_attention_that_a_checkpoint_leaves_dense_counts_so(config, exempt, gib):
    scheme = ModelOpt.model_validate({"quant_method": "modelopt", "quant_algo": "NVFP4"} | exempt)
    assert round(Quantization(scheme=scheme).weight_bytes(config.parameters, itemsize=2) / 2**30, 1) == gib


def config_of(shape, **overrides):
    return read_config(replace(ModelFiles.open(f"shape:{shape}"), overrides=overrides))


def test_experts_in_fp4_beside_fp8_count_so():
    config = config_of("deepseek-v3", expert_dtype="fp4")
    scheme = config.quantization_config
    assert scheme.format_of("layers.3.mlp.experts.7.up_proj") == MXFP4
    assert scheme.format_of("layers.3.mlp.shared_experts.up_proj") == Format(Code.FLOAT8, rows=128, columns=128)
    experts = 58 * 256 * 3 * 7168 * 2048
    by_layer, tables, _ = config.parameters
    expected = experts * 17 / 32 + (sum(by_layer.values()) - experts) + 2 * tables
    assert Quantization(scheme=scheme).weight_bytes(config.parameters, itemsize=2) == expected


def test_another_type_of_experts_is_refused():
    with pytest.raises(StartupError, match="expert_dtype is 'int2'"):
        config_of("deepseek-v3", expert_dtype="int2")


def test_settings_name_layers_as_the_files_do(monkeypatch):
    monkeypatch.setattr(Llama, "tensor_renames", ((r"^trunk\.", ""), (r"\.ffn\.", ".mlp.")))
    layers = {
        "trunk.layers.0.ffn": {"quant_algo": "W4A16_NVFP4"},
        "trunk.layers.1.ffn.gate_proj": {"quant_algo": "FP8"},
    }
    exempt = ["trunk.layers.0.ffn.up_proj", "trunk.layers.1.ffn.gate"]
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    scheme = config_of("toy", quantization_config=settings | {"exclude_modules": exempt}).quantization_config
    names = [f"layers.{index}.mlp.{part}_proj" for index in range(2) for part in ("gate", "up")]
    assert list(map(scheme.format_of, names)) == [NVFP4, None, Format(Code.FLOAT8), None]
