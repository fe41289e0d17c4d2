"""Llama, and the families that differ from it only in biases, windows or a norm on each head."""

from octavo_worker.checkpoint.matrices import Stored
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Decoder
from octavo_worker.models.base import LlamaConfig


def llama(config: LlamaConfig, build: LayerBuilder, head_norms: bool = False) -> Decoder:
    inner, epsilon, rotary = config.intermediate_size, config.rms_norm_eps, build.rotary(config.rope_parameters)

    def block(index: int) -> Block:
        name, attention = f"layers.{index}", f"layers.{index}.self_attn"
        q, k, v = (Stored(f"{attention}.{part}_proj", config.qkv_bias) for part in "qkv")
        norms = build.head_norms(f"{attention}.q_norm", f"{attention}.k_norm", epsilon) if head_norms else None
        gate, up, down = (Stored(f"{name}.mlp.{part}_proj", config.mlp_bias) for part in ("gate", "up", "down"))
        return Block(
            attention_norm=build.norm(f"{name}.input_layernorm", epsilon),
            qkv=build.qkv(q, k, v),
            attention=build.attention(rotary, config.window(index), norms),
            out=build.attention_out(Stored(f"{attention}.o_proj", config.out_bias)),
            mlp_norm=build.norm(f"{name}.post_attention_layernorm", epsilon),
            up=build.mlp_in(inner, gate, up),
            activation=build.activation("silu", gated=True),
            down=build.mlp_out(inner, down),
        )

    blocks = [block(index) for index in range(config.num_hidden_layers)]
    return Decoder(blocks, build.norm("norm", epsilon), *build.vocabulary("embed_tokens", "lm_head"))
