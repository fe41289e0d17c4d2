"""config.json, read without torch or transformers so that a model we cannot run is refused at once.

A field that would change the arithmetic is declared with the values that we support. Defaults are transformers'.
"""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.quantization.schemes import Scheme, find_scheme
from octavo_worker.models.rope import Rope, gather_rope


class ModelConfig(BaseModel):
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
    @abstractmethod
    def mlp_width(self) -> int:
        """The widths of a layer's MLP matrices, added up."""

    @property
    def layer_parameters(self) -> int:
        layer = 2 * (self.num_attention_heads + self.kv_heads) * self.head_size + self.mlp_width
        return self.hidden_size * self.num_hidden_layers * layer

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


class LlamaConfig(ModelConfig):
    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope = Field(discriminator="rope_type")
    rope_interleaved: Literal[False] = False

    @property
    def mlp_width(self) -> int:
        return 3 * self.intermediate_size

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length(self.max_position_embeddings)

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def out_bias(self) -> bool:
        return self.attention_bias

    def window(self, layer: int) -> int:
        """The keys that a token sees in this layer; 0 is all."""
        return 0

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        return fields | {"rope_parameters": gather_rope(fields, positions)}

    @model_validator(mode="after")
    def _pairs_to_rotate(self) -> Self:
        if self.head_size % 2:
            raise ValueError(f"a head has {self.head_size} dimensions, and rope needs an even number")
        return self


class _WindowedConfig(LlamaConfig):
    sliding_window: NonNegativeInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    mlp_bias: Literal[False] = False

    def window(self, layer: int) -> int:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self._slides(layer)
        return (self.sliding_window or 0) if slides else 0

    def _slides(self, layer: int) -> bool:
        return True

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return self


class MistralConfig(_WindowedConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    attention_bias: Literal[False] = False


class _QwenConfig(_WindowedConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt | None = 28  # the layers before the first that slides
    use_mrope: Literal[False] = False
    dual_chunk_attention_config: None = None

    def window(self, layer: int) -> int:
        return super().window(layer) if self.use_sliding_window else 0

    def _slides(self, layer: int) -> bool:
        return layer >= (self.max_window_layers or 0)


class Qwen2Config(_QwenConfig):
    @property
    def qkv_bias(self) -> bool:
        return True

    @property
    def out_bias(self) -> bool:
        return False


class Qwen3Config(_QwenConfig):
    head_dim: PositiveInt | None = 128


class GPT2Config(ModelConfig):
    vocab_size: PositiveInt = 50257
    hidden_size: PositiveInt = Field(768, alias="n_embd")
    num_hidden_layers: PositiveInt = Field(12, alias="n_layer")
    num_attention_heads: PositiveInt = Field(12, alias="n_head")
    max_position_embeddings: PositiveInt = Field(1024, alias="n_positions")
    n_inner: PositiveInt | None = None
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    pruned_heads: dict[str, Any] = Field({}, max_length=0)

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    @property
    def mlp_width(self) -> int:
        return 2 * self.intermediate_size


# By model_type: the architecture's name, and its config.
_FAMILIES: dict[str, tuple[str, type[ModelConfig]]] = {
    "llama": ("LlamaForCausalLM", LlamaConfig),
    "gpt2": ("GPT2LMHeadModel", GPT2Config),
    "mistral": ("MistralForCausalLM", MistralConfig),
    "qwen2": ("Qwen2ForCausalLM", Qwen2Config),
    "qwen3": ("Qwen3ForCausalLM", Qwen3Config),
}


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    field, context = ".".join(map(str, problem["loc"])), problem.get("ctx", {})
    if problem["type"] == "union_tag_invalid":
        key = context["discriminator"].strip("'")
        return f"{key} is {context['tag']!r}, and Octavo supports {context['expected_tags']}"
    if problem["type"] in ("extra_forbidden", "none_required"):
        return f"{field} is {problem['input']!r}, and Octavo does not implement that setting"
    found = f"{field} is {problem['input']!r}" if field and problem["type"] != "missing" else field or "its shape"
    return f"{found} ({problem['msg'].removeprefix('Value error, ')})"


def read_config(files: ModelFiles) -> ModelConfig:
    fields = files.read_json("config.json")
    if fields is None:
        raise StartupError(f"model {files.name!r} has no config.json")
    refusal, classes = f"model {files.name!r} is not supported", dict(_FAMILIES.values())
    model_type, named = str(fields.get("model_type")), fields.get("architectures")
    architecture = str(named[0] if named and isinstance(named, list) else _FAMILIES.get(model_type, [model_type])[0])
    # The first Llama folders spell it LLaMA.
    known = next((name for name in classes if name.lower() == architecture.lower()), None)
    if known is None:
        raise StartupError(f"{refusal}: it is a {architecture}, and Octavo runs {', '.join(classes)}")
    if model_type in _FAMILIES and _FAMILIES[model_type][0] != known:
        raise StartupError(f"{refusal}: in config.json, model_type is {model_type!r} but the architecture {known}")
    try:
        return classes[known].model_validate(fields | {"quantization_config": find_scheme(files, fields)})
    except ValidationError as error:
        raise StartupError(f"{refusal}: in config.json, {_describe(error)}") from None
