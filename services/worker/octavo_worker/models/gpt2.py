from octavo_worker.config import GPT2Config
from octavo_worker.layers.builder import Layer, LayerBuilder, Norm
from octavo_worker.models.decoder import Block, Decoder


def gpt2(config: GPT2Config, build: LayerBuilder) -> Decoder:
    hidden, inner = config.hidden_size, config.n_inner or 4 * config.hidden_size

    def norm(name: str) -> Norm:
        return build.norm(name, config.layer_norm_epsilon, centred=True)

    def linear(name: str, inputs: int, outputs: int) -> Layer:
        return build.linear({name: outputs}, inputs, bias=True, transposed=True)

    def block(name: str) -> Block:
        return Block(
            attention_norm=norm(f"{name}.ln_1"),
            qkv=linear(f"{name}.attn.c_attn", hidden, 3 * hidden),
            attention=build.attention(),
            out=linear(f"{name}.attn.c_proj", hidden, hidden),
            mlp_norm=norm(f"{name}.ln_2"),
            up=linear(f"{name}.mlp.c_fc", hidden, inner),
            activation=build.activation("gelu_tanh", gated=False),
            down=linear(f"{name}.mlp.c_proj", inner, hidden),
        )

    blocks = [block(f"h.{index}") for index in range(config.num_hidden_layers)]
    return Decoder(blocks, norm("ln_f"), *build.vocabulary("wte", "lm_head", positions="wpe"))
