"""Models with Mamba2."""

SHAPES = {
    "nemotron_h": {
        "hidden_size": 72,
        "intermediate_size": 100,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "layer_norm_epsilon": 1e-3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 18,
        "n_groups": 2,
        "ssm_state_size": 12,
        "time_step_limit": [0.2, 1.5],
        "n_routed_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 45,
        "moe_shared_expert_intermediate_size": 50,
        "moe_latent_size": 40,
        "routed_scaling_factor": 1.7,
    }
}
NESTED = {}
EXPERT_FAMILIES = ["nemotron_h"]
