"""config.json, read without torch or transformers so that a model we cannot run is refused at once.

A field that would change the arithmetic is declared with the values that we support. Defaults are transformers'.
"""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles


class Rope(BaseModel):
    rope_type: Literal["default"] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(1.0, ge=1.0, le=1.0)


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
    def parameter_count(self) -> int:
        """Of the matrices, which is nearly all."""
        layer = 2 * (self.num_attention_heads + self.kv_heads) * self.head_size + self.mlp_width
        tables = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * layer + tables)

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
    rope_parameters: Rope

    @property
    def mlp_width(self) -> int:
        return 3 * self.intermediate_size

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 spreads over several fields what transformers 5 keeps in one."""
        loose = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields}
        given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        return fields | {"rope_parameters": loose | given if isinstance(given, dict) else given}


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

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    @property
    def mlp_width(self) -> int:
        return 2 * self.intermediate_size


_ARCHITECTURES: dict[str, type[ModelConfig]] = {"LlamaForCausalLM": LlamaConfig, "GPT2LMHeadModel": GPT2Config}
_ARCHITECTURE_BY_TYPE = {"llama": "LlamaForCausalLM", "gpt2": "GPT2LMHeadModel"}


def read_config(files: ModelFiles) -> ModelConfig:
    fields = files.read_json("config.json")
    if fields is None:
        raise StartupError(f"model {files.name!r} has no config.json")
    refusal = f"model {files.name!r} is not supported"
    model_type = str(fields.get("model_type"))
    architecture = str((fields.get("architectures") or [_ARCHITECTURE_BY_TYPE.get(model_type, model_type)])[0])
    if architecture not in _ARCHITECTURES:
        raise StartupError(f"{refusal}: it is a {architecture}, and Octavo runs {', '.join(_ARCHITECTURES)}")
    if fields.get("quantization_config"):
        raise StartupError(f"{refusal}: it is quantized, and Octavo reads bfloat16, float16 and float32 weights")
    try:
        return _ARCHITECTURES[architecture].model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        found = f"{field} is {problem['input']!r}" if field and problem["type"] != "missing" else field or "its shape"
        raise StartupError(f"{refusal}: in config.json, {found} ({problem['msg']})") from None
