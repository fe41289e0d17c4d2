from octavo_worker.checkpoint.matrices import Stored
from octavo_worker.layers.builder import LayerBuilder, Norm
from octavo_worker.layers.decoder import Block, Decoder
from octavo_worker.models.base import GPT2Config


def gpt2(config: GPT2Config, build: LayerBuilder) -> Decoder:
    def norm(name: str) -> Norm:
        return build.norm(name, config.layer_norm_epsilon, centred=True)

    def block(name: str) -> Block:
        parts = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        qkv, out, up, down = (Stored(f"{name}.{part}", bias=True, transposed=True) for part in parts)
        return Block(
            attention_norm=norm(f"{name}.ln_1"),
            qkv=build.qkv(qkv),
            attention=build.attention(),
            out=build.attention_out(out),
            mlp_norm=norm(f"{name}.ln_2"),
            up=build.mlp_in(config.intermediate_size, up),
            activation=build.activation("gelu_tanh", gated=False),
            down=build.mlp_out(config.intermediate_size, down),
        )

    blocks = [block(f"h.{index}") for index in range(config.num_hidden_layers)]
    return Decoder(blocks, norm("ln_f"), *build.vocabulary("wte", "lm_head", positions="wpe"))
