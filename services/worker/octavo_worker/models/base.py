"""What every family's config has.

A field that would change the arithmetic is declared with the values that we support. Defaults are transformers'.
"""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Renames
from octavo_worker.checkpoint.quantization.formats import ParameterCounts
from octavo_worker.checkpoint.quantization.schemes import Scheme
from octavo_worker.kernels.interface import Heads
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model
from octavo_worker.layers.dry_run import count_parameters

LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None
_MOST_LAYERS_COUNTED = 512  # a config with more is a slip, whose refusal should not take long


def is_sliding(layer_types: LayerTypes, index: int, by_default: bool) -> bool:
    """The default is for a config without `layer_types`, which transformers 4 does not write."""
    return layer_types[index] == "sliding_attention" if layer_types else by_default


class VisionWiring(NamedTuple):
    """How a family's images reach its text model. transformers runs the vision tower."""

    modules: tuple[str, ...]  # of transformers' model: those that turn an image into embeddings
    # With M-RoPE, the frequencies that follow time, height and width, unless the config says.
    sections: tuple[int, ...] = ()
    interleaves_sections: bool = False
    reads_as_padding: bool = False  # in any other table, an image's tokens look up the padding token


class ModelConfig(BaseModel):
    # How config.json names the family.
    architecture: ClassVar[str]
    model_type: ClassVar[str]
    text_model_type: ClassVar[str | None] = None  # if the fields below are nested in a `text_config` of this type
    vision: ClassVar[VisionWiring | None] = None  # of those that `octavo_runtime.image_processor` lists
    is_encoder: ClassVar[bool] = False  # each token sees the whole prompt
    overflows_float16: ClassVar[bool] = False  # its trained activations may pass 65,504
    rope_keys: ClassVar[tuple[str, ...]] = ()  # of config.json, from which its ropes are gathered
    per_layer_keys: ClassVar[tuple[str, ...]] = ("layer_types",)  # lists that need an entry for each layer
    guard: ClassVar[type[BaseModel] | None] = None  # it checks keys of config.json that are not among the fields
    tensor_renames: ClassVar[Renames] = ()  # from any file's names, less `model.`, to those that `build` reads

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
    def build(self, builder: LayerBuilder) -> Model: ...

    def window(self, index: int) -> int:
        """The keys that a token sees in this layer; 0 is all."""
        return 0

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, self.num_key_value_heads or count, self.head_dim or self.hidden_size // count)

    @property
    def head_counts(self) -> tuple[set[int], set[int]]:
        """Of all layers: the counts of heads that the ranks must divide, and of KV heads, which they may repeat."""
        return {self.heads.query}, {self.heads.key_value}

    @property
    def expert_count(self) -> int:
        """In each layer that has experts; 0 for a dense model. Override it if the field has another name."""
        return getattr(self, "num_experts", 0)

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def usual_length(self) -> int | None:
        """The default context, if that is shorter than the longest."""
        return None

    @property
    def block_multiple(self) -> int:
        """A block of the KV cache must hold a multiple of so many tokens."""
        return 1

    @property
    def image_tokens_see_ahead(self) -> bool:
        """Whether, in any layer, an image's token sees the rest of its image."""
        return False

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        """The prefixes of tensors that the family's checkpoints may have, and that its reference ignores too."""
        return ()

    @cached_property
    def parameters(self) -> ParameterCounts:
        layers = self.num_hidden_layers
        counted = min(layers, _MOST_LAYERS_COUNTED)
        build = self.model_copy(update={"num_hidden_layers": counted}).build
        counts = count_parameters(build, self.hidden_size)
        return counts._replace(by_layer={name: count * layers // counted for name, count in counts.by_layer.items()})

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        divided, kv_heads = self.head_counts
        sizes = [size for size in range(1, self.heads.query + 1) if all(count % size == 0 for count in divided)]
        return [size for size in sizes if all(0 in (count % size, size % count) for count in kv_heads)]

    def check_divisible(self, size: int, expert_parallel: bool) -> None:
        if size not in self.tensor_parallel_sizes:
            heads, kv_heads = (" or ".join(map(str, sorted(counts))) for counts in self.head_counts)
            raise StartupError(
                f"the model's {heads} attention heads and {kv_heads} KV heads do not divide among {size} ranks: "
                f"set --tensor-parallel-size to one of {', '.join(map(str, self.tensor_parallel_sizes))}"
            )
        if expert_parallel and self.expert_count < size:
            raise StartupError(
                f"--enable-expert-parallel needs an expert for each of the {size} rank(s), "
                f"and the model has {self.expert_count or 'none'}: drop the flag"
            )

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.heads.query % self.heads.key_value:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        for name in self.per_layer_keys:
            entries = getattr(self, name, None)
            if entries and len(entries) != self.num_hidden_layers:
                raise ValueError(f"{name} has {len(entries)} entries for {self.num_hidden_layers} layers")
        return self

    def model_post_init(self, _: object) -> None:
        if self.quantization_config:
            self.quantization_config.renames = self.tensor_renames
