"""Models with an indexer. With two or three heads, many of its scores are exactly 0, and so tie."""

from tests.support.shapes.basic import LATENT, LLAMA, SIGMOID

_INDEXER = {"index_topk": 12, "index_n_heads": 2, "index_head_dim": 20}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
_DSA = LLAMA | SIGMOID | LATENT | _INDEXER
_V4 = {name: value for name, value in LLAMA.items() if name != "intermediate_size"} | _INDEXER
_V4 |= {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 40, "qk_rope_head_dim": 10, "q_lora_rank": 27}
_V4 |= {"o_groups": 2, "o_lora_rank": 22, "sliding_window": 5, "index_topk": 3, "index_n_heads": 3, "hc_eps": 1e-3}
_V4 |= {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45, "num_hash_layers": 1}
_V4 |= {"compress_ratios": [0, 4, 128], "compress_rate_hca": 32, "swiglu_limit": 1.1, "rope_scaling": _YARN}
SHAPES = {
    "deepseek_v32": _DSA | {"n_group": 4, "topk_group": 2, "rope_parameters": _YARN | {"mscale_all_dim": 0.8}},
    "glm_moe_dsa": _DSA | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "index_n_heads": 3},
    "deepseek_v4": _V4 | {"rope_theta": 300.0, "compress_rope_theta": 900.0},
}
_KDA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "indexed_attention", "linear_attention"]}
_KDA |= {"linear_num_heads": 4, "linear_head_dim": 12, "mlp_layer_types": ["dense", "sparse", "sparse"]}
_GLM5_NEXT = _DSA | _KDA | {"qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 1.1, "hc_eps": 1e-3}
_GLM5_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
NESTED = {"glm5_next": (_GLM5_NEXT, _GLM5_TOWER | {"projection_intermediate_size": 24})}
EXPERT_FAMILIES = [*SHAPES, *NESTED]
