from octavo_worker.config import LlamaConfig
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.models.decoder import Block, Decoder


def llama(config: LlamaConfig, build: LayerBuilder) -> Decoder:
    hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    rotary = build.rotary(config.rope_parameters)

    def block(name: str) -> Block:
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return Block(
            attention_norm=build.norm(f"{name}.input_layernorm", epsilon),
            qkv=build.linear(qkv, hidden, config.attention_bias),
            attention=build.attention(rotary),
            out=build.linear({f"{attn}.o_proj": hidden}, queries, config.attention_bias),
            mlp_norm=build.norm(f"{name}.post_attention_layernorm", epsilon),
            up=build.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, config.mlp_bias),
            activation=build.activation("silu", gated=True),
            down=build.linear({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias),
        )

    blocks = [block(f"layers.{index}") for index in range(config.num_hidden_layers)]
    return Decoder(blocks, build.norm("norm", epsilon), *build.vocabulary("embed_tokens", "lm_head"))
