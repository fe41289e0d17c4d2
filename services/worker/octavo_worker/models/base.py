"""What every family's config has.

A field that would change the arithmetic is declared with the values that we support. Defaults are transformers'.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from octavo_worker.checkpoint.quantization.schemes import Scheme

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Model


class ModelConfig(BaseModel):
    # How config.json names the family.
    architecture: ClassVar[str]
    model_type: ClassVar[str]
    is_encoder: ClassVar[bool] = False  # each token sees the whole prompt
    overflows_float16: ClassVar[bool] = False  # its trained activations may pass 65,504
    rope_keys: ClassVar[tuple[str, ...]] = ()  # of config.json, from which its ropes are gathered

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: Scheme | None = Field(None, discriminator="quant_method")
    is_causal: Literal[True] = True

    @abstractmethod
    def build(self, layers: LayerCatalog) -> Model: ...

    @property
    @abstractmethod
    def feed_forward_parameters(self) -> int:
        """Of all layers' MLPs and experts."""

    def sees_ahead(self, has_window: bool) -> bool:
        """Whether a token may see later ones in such a layer: an encoder's prompt, or the rest of its image."""
        return self.is_encoder

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        """The prefixes of tensors that the family's checkpoints may have, and that its reference ignores too."""
        return ()

    @property
    def expert_count(self) -> int:
        """In each layer that has experts; 0 for a dense model."""
        return 0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_head_counts(self) -> set[int]:
        """Layers may differ."""
        return {self.kv_heads}

    @property
    def head_counts(self) -> set[int]:
        """Counts that the ranks must divide."""
        return {self.num_attention_heads}

    @property
    def attention_parameters(self) -> int:
        of_a_layer = 2 * (self.num_attention_heads + self.kv_heads) * self.head_size * self.hidden_size
        return self.num_hidden_layers * of_a_layer

    @property
    def layer_parameters(self) -> int:
        return self.attention_parameters + self.feed_forward_parameters

    @property
    def table_parameters(self) -> int:
        return self.hidden_size * self.vocab_size * (1 if self.tie_word_embeddings else 2)

    @property
    def parameter_count(self) -> int:
        """Of the matrices, which is nearly all."""
        return self.layer_parameters + self.table_parameters

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self
