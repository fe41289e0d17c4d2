"""Large models that have no built-in shape: their real widths and formats, with one layer of each kind.

A field that is left out has its family's default, which is the published value.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

_FIELDS = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
_NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "factor": 40.0, "mscale_all_dim": 1.0}
_DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 16}
_NEMOTRON = {"hybrid_override_pattern": "M*E", "num_key_value_heads": 2, "max_position_embeddings": 262144}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 8, "attention_k_eq_v": True}


def _model(*sizes: object, **fields: object) -> dict[str, Any]:
    return dict(zip(_FIELDS, sizes, strict=True)) | fields | {"dtype": "bfloat16"}


CUT_MODELS = {
    "gemma-4-12b": _model("gemma4_unified_text", 262144, 3840, 15360, 2, 16, **_GEMMA, num_global_key_value_heads=1),
    "kimi-k2.5": _model("kimi_k25", 163840, 7168, 18432, 2, 64, **_DEEPSEEK, **_INT4, n_group=1, topk_group=1)
    | {"rope_parameters": _YARN},
    "nemotron-3-nano": _model("nemotron_h", 131072, 2688, 1856, 3, 32, **_NEMOTRON, **_NVFP4, mamba_num_heads=64)
    | {"n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
    "nemotron-3-super": _model("nemotron_h", 131072, 4096, 2688, 3, 32, **_NEMOTRON, moe_latent_size=1024)
    | {"n_routed_experts": 32, "num_experts_per_tok": 22, "moe_intermediate_size": 2688}
    | {
        "moe_shared_expert_intermediate_size": 5376,
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"},
    },
    "deepseek-v3.2": _model("deepseek_v32", 129280, 7168, 18432, 2, 128, **_DEEPSEEK, **_FP8, rope_parameters=_YARN),
    "glm-5.2": _model("glm_moe_dsa", 154880, 6144, 12288, 2, 64, **_DEEPSEEK, **_FP8, index_topk_pattern="FS"),
    "deepseek-v4-flash": _model("deepseek_v4", 129280, 4096, 2048, 3, 64, **_FP8, expert_dtype="fp4")
    | {"n_routed_experts": 16, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
    "glm-5.3-flash": _model("glm5_next", 154880, 4096, 12288, 2, 64, **_DEEPSEEK, **_FP8, index_kpool=4)
    | {"layer_types": ["linear_attention", "indexed_attention"]},
    "qwen3.8-flash-next": _model("qwen4_exp_text", 248320, 2560, 1, 2, 24, full_attention_interval=2, num_experts=16)
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "linear_num_value_heads": 48}
    | {"indexer_n_heads": 4, "indexer_head_dim": 128, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25}
    | {"ple_layer_ids": [1], "ngram_vocab_size_base": 50000, "eos_token_id": 248044},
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
    (folder / "config.json").write_text(json.dumps(CUT_MODELS[name]))
    return str(folder)
