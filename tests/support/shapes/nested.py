"""Checkpoints that also take images."""

from tests.support.shapes.basic import DELTA, DELTA_EXPERTS, LLAMA, QWEN_EXPERTS, WINDOWED
from tests.support.shapes.basic import SHAPES as TEXT

# Its config has no field for each layer's own embedding.
SHAPES = {"gemma4_unified_text": {key: value for key, value in TEXT["gemma4_text"].items() if "layer_input" not in key}}
EXPERT_FAMILIES = []
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
_GEMMA4_TOWER = {"standardize": True, "patch_size": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 4, 4]}}
# Checkpoints that also take images: the text model's config, and the vision model's.
NESTED = {
    "gemma3": (TEXT["gemma3_text"], _ENCODER | {"image_size": 32, "patch_size": 4}),
    "gemma4": (
        TEXT["gemma4_text"],
        _ENCODER | {"num_key_value_heads": 2, "position_embedding_size": 64, "head_dim": 8} | _GEMMA4_TOWER,
    ),
    "gemma4_unified": (
        SHAPES["gemma4_unified_text"],
        {"patch_size": 4, "mm_embed_dim": 20, "output_proj_dims": 20, "mm_posemb_size": 70},
    ),
    "idefics3": (LLAMA | {"model_type": "llama"}, _ENCODER | {"image_size": 32, "patch_size": 8}),
    "kimi_k25": (
        TEXT["deepseek_v3"] | {"model_type": "deepseek_v3"},
        _ENCODER | {"pos_emb_height": 5, "pos_emb_width": 5},
    ),
    "mistral3": (TEXT["mistral"] | {"model_type": "mistral"}, _ENCODER | {"patch_size": 6}),
    # transformers has no head_dim for these two.
    "qwen2_vl": (
        LLAMA | WINDOWED | _MROPE | {"hidden_size": 144},
        {"embed_dim": 16, "depth": 1, "num_heads": 2, "hidden_size": 144},
    ),
    "qwen2_5_vl": (LLAMA | WINDOWED | _MROPE | {"hidden_size": 144}, _QWEN_ENCODER | {"out_hidden_size": 144}),
    "qwen3_5": (LLAMA | DELTA, _QWEN_ENCODER),
    "qwen3_5_moe": (LLAMA | DELTA_EXPERTS, _QWEN_ENCODER),
    "qwen3_vl": (LLAMA | _MROPE, _QWEN_ENCODER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (LLAMA | _MROPE | QWEN_EXPERTS, _QWEN_ENCODER | {"deepstack_visual_indexes": [0]}),
}
