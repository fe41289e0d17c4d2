"""GLM-5.3-Flash: mostly Kimi delta attention (KDA), sparse latent attention with no rope between, and four streams."""

from typing import Any, Literal, Self

from pydantic import Field, NegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.activations import Activation, ClampedSwiglu
from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.sparse import PoolSpec
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.compression import Pooling, Ratio
from octavo_worker.layers.decoder import Mixer
from octavo_worker.layers.delta_net import KimiDeltaNet
from octavo_worker.layers.linear import scoring_linear
from octavo_worker.layers.sparse_attention import LightningIndexer
from octavo_worker.models.base import VisionWiring
from octavo_worker.models.deepseek_v3 import ROUTED_EXPERTS
from octavo_worker.models.deepseek_v4 import HyperConnected
from octavo_worker.models.deepseek_v32 import GlmMoeDsa, SparseKind

# What `linear_attn_config` calls the fields that transformers keeps at the top.
_LINEAR_FIELDS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


class _PoolingIndexer(LightningIndexer):
    """A key stands for a pool of tokens. It is a gated mean of theirs, and the gates' biases tell their order."""

    def __init__(self, builder: LayerBuilder, name: str, config: "Glm5Next") -> None:
        size, ratio = config.index_head_dim, config.index_kpool
        super().__init__(
            builder, name, config.index_n_heads, size, config.q_lora_rank, config.index_topk // ratio, ratio
        )
        self.gates = scoring_linear(builder, Stored(f"{name}.index_kpool_compress_gate", weight_suffix=""), size)
        biases = builder.weights.read(f"{name}.index_kpool_compress_ape", ratio, size)
        self.pooling = Pooling(builder, PoolSpec(biases, ratio, is_gated=True))
        self.caches += self.pooling.caches

    def encode(self, x: Tensor, queries: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        return self.pooling(self.kernels.concatenate([keys, self.gates(x)]), batch)


class Glm5Next(GlmMoeDsa, HyperConnected):
    architecture = "Glm5NextForConditionalGeneration"
    model_type = "glm5_next"
    text_model_type = "glm5_next_text"
    vision = VisionWiring(modules=("visual",))
    tensor_renames = ((r"\.forget_gate\.", "."), (r"\.(attn|ffn)_hc\.", r".hc_\1_"))

    max_position_embeddings: PositiveInt = 1048576
    layer_types: list[SparseKind | Literal["linear_attention"]] | None = None  # type: ignore[assignment]
    q_lora_rank: PositiveInt = 1536
    qk_nope_head_dim: PositiveInt = 256
    qk_rope_head_dim: Literal[0] = 0
    mla_use_nope: Literal[True] = True
    index_kpool: Ratio = 16
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    linear_num_heads: PositiveInt = 64
    linear_head_dim: PositiveInt = Field(128, multiple_of=4)
    linear_conv_kernel_dim: PositiveInt = 4
    linear_lower_bound: NegativeFloat | None = -5.0
    linear_attn_config: dict[str, Any] | None = None
    mhc: Literal[True] = True
    n_routed_experts: PositiveInt = Field(288, validation_alias=ROUTED_EXPERTS)
    swiglu_limit: PositiveFloat = 10.0

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        if not self.is_recurrent(index):
            return super().mixer(builder, layer, index)
        return KimiDeltaNet(
            builder,
            f"{layer}.self_attn",
            heads=self.linear_num_heads,
            head_size=self.linear_head_dim,
            num_taps=self.linear_conv_kernel_dim,
            epsilon=self.rms_norm_eps,
            lower_bound=self.linear_lower_bound,
        )

    def indexer(self, builder: LayerBuilder, name: str) -> LightningIndexer:
        return _PoolingIndexer(builder, name, self)

    def is_recurrent(self, index: int) -> bool:
        if index == self.num_hidden_layers:  # the MTP head
            return False
        return self.layer_types[index] == "linear_attention" if self.layer_types else index % 4 != 3

    @property
    def activation(self) -> Activation:
        return ClampedSwiglu(alpha=1.0, limit=self.swiglu_limit, offset=0.0)

    @property
    def latent_epsilon(self) -> float:
        return self.rms_norm_eps

    @property
    def block_multiple(self) -> int:
        return self.index_kpool

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        return {self.heads.query, self.linear_num_heads}, {1}

    @model_validator(mode="before")
    @classmethod
    def _lift_linear_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        linear = fields.get("linear_attn_config")
        linear = linear if isinstance(linear, dict) else {}
        lifted = {ours: linear[theirs] for theirs, ours in _LINEAR_FIELDS.items() if theirs in linear}
        if linear and linear.get("safe_gate", True) and (fields | lifted).get("linear_lower_bound") is None:
            lifted["linear_lower_bound"] = -5.0
        return fields | lifted | {"head_dim": None}  # which is 0 in the files, as nothing turns

    @model_validator(mode="after")
    def _whole_pools(self) -> Self:
        if self.index_topk % self.index_kpool:
            raise ValueError("index_topk is not a multiple of index_kpool")
        return self
