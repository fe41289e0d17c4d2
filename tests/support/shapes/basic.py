"""Text models with dense attention or delta nets."""

LETTERS = "abcdefghijklmnopqrstuvwxyzMT,:."
TOKENIZER_SIZE = 3 + 256 + 1 + 2 * len(LETTERS)
VOCAB_SIZE = TOKENIZER_SIZE + 11  # with padding rows, and no multiple of any vector

# No size is a multiple of 16, so that every ragged edge runs.
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
}
WINDOWED = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
_GRANITE = {
    "embedding_multiplier": 3.1,
    "attention_multiplier": 0.13,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.6,
}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}  # which do not divide among two ranks
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
_GEMMA3 = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
_GEMMA4 = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 40,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.3,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
# What sets Gemma 4's sizes apart.
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45}
GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
# transformers 5.17 reads only the share, and MiniMax's own files give only the count.
_MINIMAX_ROPE = {"rotary_dim": 12, "partial_rotary_factor": 0.5}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 1024.0, "original_max_position_embeddings": 4}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "max_position_embeddings": 4096}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
DELTA_EXPERTS = DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 90}
SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 45, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 38, "q_lora_rank": 27, "qk_nope_head_dim": 14, "qk_rope_head_dim": 10, "v_head_dim": 19}
LATENT |= {"num_key_value_heads": 6, "head_dim": 10}
_DEEPSEEK_ROPE = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64, "mscale_all_dim": 0.8}
_DEEPSEEK = {"n_group": 4, "topk_group": 2, "attention_bias": True, "rope_parameters": _DEEPSEEK_ROPE | {"mscale": 1.0}}
# Its second layer has no rope, and so has the window.
_SMOLLM3 = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": 0}
SHAPES = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "gpt2": {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 512, "layer_norm_epsilon": 1e-3},
    "mistral": LLAMA | {"sliding_window": 5},
    "ministral3": LLAMA | {"rope_parameters": _MINISTRAL_ROPE},
    "qwen2": LLAMA | WINDOWED,
    "qwen3": LLAMA | WINDOWED | {"attention_bias": True, "tie_word_embeddings": True},
    "phi3": LLAMA | {"sliding_window": 5, "pad_token_id": 0},
    "granite": LLAMA | _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": LLAMA | _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "mixtral": LLAMA | _EXPERTS | {"sliding_window": 5},
    "qwen2_moe": LLAMA | WINDOWED | QWEN_EXPERTS | {"shared_expert_intermediate_size": 90, "mlp_only_layers": [1]},
    "qwen3_moe": LLAMA | WINDOWED | QWEN_EXPERTS | {"norm_topk_prob": True, "attention_bias": True},
    "gemma3_text": LLAMA | _GEMMA3,
    "gemma4_text": LLAMA | _GEMMA4,
    "qwen3_5_text": LLAMA | DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": LLAMA | DELTA_EXPERTS,
    "qwen3_next": LLAMA | DELTA_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "deepseek_v3": LLAMA | SIGMOID | LATENT | _DEEPSEEK,
    "glm4_moe_lite": LLAMA | SIGMOID | LATENT | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
    "glm4_moe": LLAMA | SIGMOID | {"attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False},
    "minimax_m2": LLAMA | _EXPERTS | _MINIMAX_ROPE | {"num_key_value_heads": 1},
    "gpt_oss": LLAMA | _EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.1, "swiglu_alpha": 1.3},
    "smollm3": LLAMA | _SMOLLM3 | {"attention_bias": True, "mlp_bias": True},
}
EXPERT_FAMILIES = ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"]
EXPERT_FAMILIES += ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "minimax_m2"]
