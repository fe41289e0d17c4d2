from octavo_worker.config import LlamaConfig
from octavo_worker.layers.builder import LayerBuilder, Stored
from octavo_worker.models.decoder import Block, Decoder


def llama(config: LlamaConfig, build: LayerBuilder) -> Decoder:
    inner, epsilon, rotary = config.intermediate_size, config.rms_norm_eps, build.rotary(config.rope_parameters)

    def block(name: str) -> Block:
        q, k, v, out = (Stored(f"{name}.self_attn.{part}_proj", config.attention_bias) for part in "qkvo")
        gate, up, down = (Stored(f"{name}.mlp.{part}_proj", config.mlp_bias) for part in ("gate", "up", "down"))
        return Block(
            attention_norm=build.norm(f"{name}.input_layernorm", epsilon),
            qkv=build.qkv(q, k, v),
            attention=build.attention(rotary),
            out=build.attention_out(out),
            mlp_norm=build.norm(f"{name}.post_attention_layernorm", epsilon),
            up=build.mlp_in(inner, gate, up),
            activation=build.activation("silu", gated=True),
            down=build.mlp_out(inner, down),
        )

    blocks = [block(f"layers.{index}") for index in range(config.num_hidden_layers)]
    return Decoder(blocks, build.norm("norm", epsilon), *build.vocabulary("embed_tokens", "lm_head"))
