"""Models that are only a shape, for benchmarks that download nothing. Their weights are random."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from octavo_runtime import __version__
from octavo_runtime.addresses import private_folder
from octavo_runtime.errors import StartupError

PREFIX = "shape:"

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings"),
)
_SHAPES = {
    "deepseek-v3": (129280, 7168, 18432, 61, 128, 128, 64, 163840, False),
    "gemma-4-26b-a4b": (262144, 2816, 2112, 30, 16, 8, 256, 262144, True),
    "gpt-oss-20b": (201088, 2880, 2880, 24, 64, 8, 64, 131072, False),
    "llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8, 128, 131072, False),
    "qwen3-0.6b": (151936, 1024, 3072, 28, 16, 8, 128, 40960, True),
    "qwen3-30b-a3b": (151936, 2048, 6144, 48, 32, 4, 128, 40960, False),
    "qwen3.5-27b": (248320, 5120, 17408, 64, 24, 4, 256, 262144, False),
    "toy": (300, 64, 96, 2, 4, 2, 16, 256, False),
    "toy-experts": (300, 64, 96, 1, 4, 2, 16, 256, False),
}
_ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_QWEN3_MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
# What each has beyond a plain Llama. None lists `layer_types`: its family's default pattern is the published one, and
# holds for any num_hidden_layers.
_FAMILY_FIELDS: dict[str, dict[str, Any]] = {
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "rope_parameters": _YARN | {"rope_theta": 1.5e5, "factor": 32.0, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "qwen3-30b-a3b": _QWEN3_MOE | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3.5-27b": {
        "model_type": "qwen3_5",
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "toy-experts": _QWEN3_MOE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def _config(shape: str) -> dict[str, Any]:
    """vLLM reads it too, so that both can be timed on one folder."""
    fields: dict[str, Any] = dict(zip(_FIELDS, _SHAPES[shape], strict=True))
    fields |= _FAMILY_FIELDS.get(shape, {})
    model_type = fields.pop("model_type", "llama")
    top = {"architectures": [_ARCHITECTURES[model_type]], "model_type": model_type, "dtype": "bfloat16"}
    if model_type == "qwen3_5":  # vLLM knows only the architecture that also takes images
        return top | {"text_config": fields}
    return top | fields


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """A token for each byte, and then numbers to fill the vocabulary."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *(f" {token}" for token in range(256, vocab_size))]
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": [], "byte_fallback": True}
    return {"added_tokens": [], "model": model, "decoder": {"type": "ByteFallback"}}


def shape_folder(name: str) -> Path:
    shape = name.removeprefix(PREFIX).lower()
    if shape not in _SHAPES:
        raise StartupError(f"there is no {name}; the built-in shapes are {', '.join(PREFIX + s for s in _SHAPES)}")
    vocab_size = _SHAPES[shape][_FIELDS.index("vocab_size")]
    files = {
        "config.json": _config(shape),
        "tokenizer.json": _tokenizer(vocab_size),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
        },
    }
    folder = private_folder() / f"{shape}-{__version__}"
    folder.mkdir(exist_ok=True)
    for file_name, content in files.items():
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:  # other services read it meanwhile
            json.dump(content, draft)
        os.replace(draft.name, folder / file_name)
    return folder
