"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention. Layers may share an earlier layer's selection."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator
from torch import Tensor

from octavo_worker.kernels.interface import Batch
from octavo_worker.kernels.sparse import Rotation
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Mixer
from octavo_worker.layers.sparse_attention import IndexedLatentAttention, LightningIndexer, SelectedAttention
from octavo_worker.models.deepseek_v3 import DeepseekV3

SparseKind = Literal["indexed_attention", "deepseek_sparse_attention", "full_attention"]  # three names for one thing


class _RotaryIndexer(LightningIndexer):
    def __init__(self, builder: LayerBuilder, name: str, config: "DeepseekV32") -> None:
        super().__init__(
            builder, name, config.index_n_heads, config.index_head_dim, config.q_lora_rank, config.index_topk
        )
        self.rotary = builder.rotary(config.rope_parameters, config.qk_rope_head_dim)
        self.rotation = Rotation(config.index_head_dim, interleaved=config.indexer_rope_interleave)

    def encode(self, x: Tensor, queries: Tensor, keys: Tensor, batch: Batch) -> Tensor:
        angles = self.kernels.sparse.angles(batch, self.rotary)
        self.kernels.sparse.rotate(queries, angles, self.rotation)
        self.kernels.sparse.rotate(keys, angles, self.rotation)
        return keys


class DeepseekV32(DeepseekV3):
    architecture = "DeepseekV32ForCausalLM"
    model_type = "deepseek_v32"
    per_layer_keys = ("mlp_layer_types", "layer_types", "indexer_types", "index_topk_pattern")

    max_position_embeddings: PositiveInt = 163840
    q_lora_rank: PositiveInt = 1536
    layer_types: list[SparseKind] | None = None
    index_topk: PositiveInt = 2048
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    indexer_rope_interleave: bool = False
    # Three ways to say which layers have an indexer. The first that is given holds.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: list[Literal["full", "shared", "F", "S"]] | None = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: NonNegativeInt = 2

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Mixer:
        attention = self.attention(builder, layer, core=SelectedAttention)
        if not self.has_indexer(index):
            return attention
        return IndexedLatentAttention(attention, self.indexer(builder, f"{layer}.self_attn.indexer"))

    def indexer(self, builder: LayerBuilder, name: str) -> LightningIndexer:
        return _RotaryIndexer(builder, name, self)

    def has_indexer(self, index: int) -> bool:
        if index == self.num_hidden_layers:  # the MTP head
            return True
        if kinds := self.indexer_types or self.index_topk_pattern:
            return kinds[index] in ("full", "F")
        return max(index - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def is_recurrent(self, index: int) -> bool:
        return False

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        """A checkpoint that was trained with every indexer keeps them when it comes to share some."""
        sharing = (index for index in range(self.num_hidden_layers) if not self.has_indexer(index))
        return tuple(f"layers.{index}.self_attn.indexer." for index in sharing)

    @field_validator("index_topk_pattern", mode="before")
    @classmethod
    def _letter_by_letter(cls, pattern: object) -> object:
        return list(pattern) if isinstance(pattern, str) else pattern

    @model_validator(mode="after")
    def _indexers_fit(self) -> Self:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")
        first = next((index for index in range(self.num_hidden_layers) if not self.is_recurrent(index)), None)
        if first is None:
            raise ValueError("no layer has attention, and the KV pool's blocks take their size from those")
        if not self.has_indexer(first):
            raise ValueError(f"layer {first} shares an indexer, and no layer before it has one: see indexer_types")
        return self


class GlmMoeDsa(DeepseekV32):
    architecture = "GlmMoeDsaForCausalLM"
    model_type = "glm_moe_dsa"

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: PositiveInt = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True
