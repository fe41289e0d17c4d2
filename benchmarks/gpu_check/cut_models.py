"""Large models that have no built-in shape: their real widths, experts and formats, with one layer of each kind.

A field that is left out has its family's default. Those that change no kernel, such as a rope's, are left out too.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class CutModel(NamedTuple):
    config: dict[str, Any]
    gib: float  # of GPU memory that the rule's check needs


_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "layers.0.mlp"],
}
_DENSE_THEN_EXPERTS = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
_NEMOTRON = {
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*E",
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
}


def _model(model_type: str, sizes: tuple[int, int, int, int], gib: float, **fields: object) -> CutModel:
    config = {"model_type": model_type, "dtype": "bfloat16", **dict(zip(_SIZES, sizes, strict=True))}
    return CutModel(config | fields, gib)


CUT_MODELS = {
    "nemotron-3-nano": _model(
        "nemotron_h",
        (131072, 2688, 1856, 32),
        gib=7,
        **_NEMOTRON,
        mamba_num_heads=64,
        n_routed_experts=128,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["layers.1.mixer"]},
    ),
    "deepseek-v4-flash": _model(
        "deepseek_v4",
        (129280, 4096, 2048, 64),
        gib=19,
        num_hidden_layers=3,
        compress_ratios=[0, 4, 128],
        num_hash_layers=1,
        expert_dtype="fp4",
        quantization_config=_FP8,
    ),
    "deepseek-v3.2": _model(
        "deepseek_v32", (129280, 7168, 18432, 128), gib=22, **_DENSE_THEN_EXPERTS, quantization_config=_FP8
    ),
    "glm-5.3-flash": _model(
        "glm5_next",
        (154880, 4096, 12288, 64),
        gib=17,
        **_DENSE_THEN_EXPERTS,
        layer_types=["linear_attention", "indexed_attention"],
        index_kpool=4,
        quantization_config=_FP8,
    ),
    "qwen3.8-flash-next": _model(
        "qwen4_exp_text",
        (248320, 2560, 640, 24),
        gib=20,
        num_hidden_layers=2,
        full_attention_interval=2,
        moe_intermediate_size=640,
        shared_expert_intermediate_size=640,
        linear_num_value_heads=48,
        output_gate_type="sigmoid",
        partial_rotary_factor=0.25,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        ple_layer_ids=[1],
        ngram_vocab_size_base=50_000,  # of 20 million, which would take 95 GiB
        eos_token_id=248044,
    ),
    "glm-5.2": _model(
        "glm_moe_dsa",
        (154880, 6144, 12288, 64),
        gib=20,
        **_DENSE_THEN_EXPERTS,
        indexer_types=["full", "shared"],
        quantization_config=_FP8,
    ),
    "nemotron-3-super": _model(
        "nemotron_h",
        (131072, 4096, 2688, 32),
        gib=11,
        **_NEMOTRON,
        n_routed_experts=512,
        num_experts_per_tok=22,
        moe_latent_size=1024,
        moe_intermediate_size=2688,
        moe_shared_expert_intermediate_size=5376,
        quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "kimi-k2.5": _model(
        "kimi_k25",
        (163840, 7168, 18432, 64),
        gib=22,
        **_DENSE_THEN_EXPERTS,
        max_position_embeddings=262144,
        n_routed_experts=384,
        n_group=1,
        topk_group=1,
        quantization_config=_INT4_EXPERTS,
    ),
    "gemma-4-12b": _model(
        "gemma4_unified_text",
        (262144, 3840, 15360, 16),
        gib=10,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        num_key_value_heads=8,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        final_logit_softcapping=30.0,
    ),
}


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="octavo-cut-")


def model_of(name: str) -> str:
    """What a worker takes for one of these, or for a built-in shape. It needs `--load-format dummy`."""
    if name not in CUT_MODELS:
        return f"shape:{name}"
    folder = Path(_folder().name, name)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CUT_MODELS[name].config))
    return str(folder)
