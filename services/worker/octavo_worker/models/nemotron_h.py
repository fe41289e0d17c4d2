"""Nemotron-H, and so Nemotron Nano 2 and Nemotron 3. A layer is one of Mamba2, attention, an MLP and experts."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import UNGATED, StoredExperts, qkvo, ungated_mlp
from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Block, Cache, FeedForward, PreNormBlock, Stream
from octavo_worker.layers.feed_forward import Experts, Latent, Mlp, SharedExpert
from octavo_worker.layers.mamba import Mamba2
from octavo_worker.layers.mtp import MtpNames
from octavo_worker.layers.norm import Norm
from octavo_worker.models.deepseek_v3 import ROUTED_EXPERTS, DeepseekMoe

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_PATTERN_KEYS = ("layers_block_type", "layer_types", "hybrid_override_pattern")


def _as_letters(kinds: object) -> object:
    """Newer configs have a list of words for a pattern."""
    return "".join(_LETTERS.get(str(kind), f"<{kind}>") for kind in kinds) if isinstance(kinds, list) else kinds


_Pattern = Annotated[str, Field(pattern=r"^[M*E-]+$"), BeforeValidator(_as_letters)]


@dataclass
class _Layer:
    norm: Norm
    mixer: FeedForward
    caches: list[Cache] = field(default_factory=list)

    def __call__(self, stream: Stream, batch: Batch) -> Stream:
        stream.add(self.mixer(stream.normed(self.norm), batch))
        return stream


class NemotronH(DeepseekMoe):
    architecture = "NemotronHForCausalLM"
    model_type = "nemotron_h"
    rope_keys = ("rope_theta",)  # which its configs have, though no layer has a rope
    tensor_renames = ((r"^embeddings\.", "embed_tokens."), (r"^norm_f\.", "norm."))

    layers_block_type: _Pattern = Field("ME*-", validation_alias=AliasChoices(*_PATTERN_KEYS))
    mtp_layers_block_type: _Pattern = Field(
        "*E", validation_alias=AliasChoices("mtp_layers_block_type", "mtp_hybrid_override_pattern")
    )
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = Field(128, validation_alias=AliasChoices("head_dim", "attention_head_dim"))
    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: float = Field(1e-5, alias="layer_norm_epsilon")
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = Field(128, multiple_of=4)
    n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: PositiveInt = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    use_conv_bias: bool = Field(True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias"))
    time_step_limit: tuple[float, float] = Field(
        (0.0, math.inf), validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )
    n_routed_experts: PositiveInt = Field(8, validation_alias=ROUTED_EXPERTS)
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    rescale_prenorm_residual: bool = True  # of the weights that training starts from
    n_shared_experts: Literal[1] = 1
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    use_bias: Literal[False] = False
    mamba_proj_bias: Literal[False] = False
    sliding_window: None = None

    def block(self, builder: LayerBuilder, index: int) -> Block:
        if index == self.num_hidden_layers:  # the MTP head's two layers
            attention = Attention(builder, qkvo("mtp.layers.0.mixer"), self.heads)
            first, second = (self.norm(builder, f"mtp.layers.{each}.norm") for each in range(2))
            return PreNormBlock(first, attention, second, self._experts(builder, "mtp.layers.1.mixer"))
        name = f"layers.{index}.mixer"
        norm = self.norm(builder, f"layers.{index}.norm")
        kind = self.layers_block_type[index]
        if kind == "-":
            return _Layer(norm, Mlp(builder, ungated_mlp(name), self.intermediate_size, self.activation, gated=False))
        if kind == "E":
            return _Layer(norm, self._experts(builder, name))
        mixer = self._mamba(builder, name) if kind == "M" else Attention(builder, qkvo(name), self.heads)
        return _Layer(norm, mixer, mixer.caches)

    def _mamba(self, builder: LayerBuilder, name: str) -> Mamba2:
        return Mamba2(
            builder,
            name,
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            num_taps=self.conv_kernel,
            convolution_bias=self.use_conv_bias,
            dt_limits=self.time_step_limit,
            epsilon=self.rms_norm_eps,
        )

    def _experts(self, builder: LayerBuilder, name: str) -> Experts:
        width = self.moe_shared_expert_intermediate_size
        shared = SharedExpert(builder, f"{name}.shared_experts", width, activation=self.activation, gated=False)
        size = self.moe_latent_size
        latent = Latent(builder, f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj", size) if size else None
        return self.experts(builder, StoredExperts(blocks=(name,), experts=UNGATED), shared, latent)

    @property
    def activation(self) -> Activation:
        return self.mlp_hidden_act

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        return {self.heads.query, self.n_groups}, {self.heads.key_value}

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts if "E" in self.layers_block_type else 0

    @property
    def mtp_names(self) -> MtpNames | None:  # type: ignore[override]
        names = MtpNames(*(f"mtp.layers.{part}" for part in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")))
        return names if self.mtp_layers_block_type == "*E" else None

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 writes no count. One that is less than the pattern's length takes its first layers."""
        kinds = next((fields[key] for key in _PATTERN_KEYS if key in fields), "ME*-")
        return {"num_hidden_layers": len(kinds) if isinstance(kinds, str | list) and kinds else 1} | fields

    @model_validator(mode="after")
    def _a_hybrid(self) -> Self:
        if len(self.layers_block_type) < self.num_hidden_layers:
            raise ValueError("num_hidden_layers is more than hybrid_override_pattern or layers_block_type has")
        if "*" not in self.layers_block_type[: self.num_hidden_layers]:
            raise ValueError("no layer is an attention one, and the KV pool's blocks take their size from those")
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("mamba_num_heads is not a multiple of n_groups")
        if not 0 <= self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ValueError("time_step_limit must be a least and a greatest step, neither of them negative")
        return self
