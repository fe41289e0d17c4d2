"""The rope types of config.json. A field that is not declared here is refused, since any could change the angles."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator


class _Rope(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rope_theta: float = Field(10000.0, gt=1)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1.0)

    def turning_size(self, head_size: int) -> int:
        """The dimensions that the table is for, which are a head's first."""
        return int(head_size * self.partial_rotary_factor)

    def context_length(self, declared: int) -> int:
        """From max_position_embeddings, by vLLM's rules."""
        return declared


class PlainRope(_Rope):
    rope_type: Literal["default"] = "default"


class LinearRope(_Rope):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def context_length(self, declared: int) -> int:
        return int(declared * self.factor)


class Llama3Rope(_Rope):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class YarnRope(_Rope):
    rope_type: Literal["yarn"]
    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool = False  # only a note

    def context_length(self, declared: int) -> int:
        return max(declared, int(self.original_max_position_embeddings * self.factor))


class ProportionalRope(_Rope):
    """A whole head's frequencies, of which only the highest turn."""

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1.0

    def turning_size(self, head_size: int) -> int:
        return head_size


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope | ProportionalRope


class QueryGrowth(BaseModel):
    """Queries are multiplied by 1 + beta * ln(1 + the whole original contexts before their position)."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    llama_4_scaling_beta: float
    original_max_position_embeddings: PositiveInt


def gather_rope(
    config: dict[str, Any], max_positions: object, default_theta: float, default_share: float | None = None
) -> object:
    """transformers 4 spreads over several fields what transformers 5 keeps in one.

    Only a family with a `default_share` of turning dimensions may have another than all.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    # A model card may have had its reader add rope_scaling beside rope_parameters, which still holds the base.
    newer = parameters if isinstance(parameters := config.get("rope_parameters"), dict) else {}
    loose = {name: newer.get(name) or config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    fields = {name: value for part in (loose, given) for name, value in part.items() if value is not None}
    fields.setdefault("rope_theta", default_theta)
    kind = fields.setdefault("rope_type", fields.pop("type", "default"))
    share = fields.setdefault("partial_rotary_factor", default_share or 1.0)
    if default_share is None and kind != "proportional" and share != 1:
        raise ValueError(f"partial_rotary_factor is {share!r}, which this family lacks with a {kind} rope")
    original = "original_max_position_embeddings"
    if kind in ("llama3", "yarn"):
        fields[original] = config.get(original) or fields.get(original, max_positions)
    else:
        fields.pop(original, None)
    return fields


def gather_gemma_ropes(config: dict[str, Any], max_positions: object) -> dict[str, object]:
    """transformers 5 keeps a rope for each type of layer. In 4, the usual fields are the global layers'."""
    by_type = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling")
    if isinstance(scaling, dict) and "full_attention" in scaling:  # as --hf-overrides leaves one for each type
        by_type = by_type | scaling
        config = config | {"rope_scaling": None}
    if not isinstance(by_type, dict) or by_type.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters must hold only full_attention and sliding_attention")
    of_global = config | {"rope_parameters": by_type.get("full_attention")}
    of_local = {"rope_parameters": by_type.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    return {
        "rope_parameters": gather_rope(of_global, max_positions=max_positions, default_theta=1e6),
        "local_rope": gather_rope(of_local, max_positions=max_positions, default_theta=1e4),
    }
