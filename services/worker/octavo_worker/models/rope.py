"""A config.json's rope, however it is spelt: transformers 4 spreads over several keys what 5 keeps in one."""

from typing import Any, NamedTuple


class RopeDefaults(NamedTuple):
    """What a family's rope is where its config.json is silent."""

    theta: float
    share: float | None = None  # of a head's dimensions that turn; None if the family always turns all
    scaling: dict[str, Any] | None = None
    has_mrope: bool = False  # its config.json may describe M-RoPE


def gather_rope(config: dict[str, Any], max_positions: object, defaults: RopeDefaults) -> object:
    given = config.get("rope_scaling") or config.get("rope_parameters") or defaults.scaling or {}
    if not isinstance(given, dict):
        return given
    # A model card may have had its reader add rope_scaling beside rope_parameters, which still holds the base.
    newer = parameters if isinstance(parameters := config.get("rope_parameters"), dict) else {}
    loose = {name: newer.get(name) or config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    fields = {name: value for part in (loose, given) for name, value in part.items() if value is not None}
    fields.setdefault("rope_theta", defaults.theta)
    kind = fields.setdefault("rope_type", fields.pop("type", "default"))
    if kind in ("longrope", "su"):  # the first Phi-3 files have the second name
        kind = fields["rope_type"] = "longrope"
        fields["max_position_embeddings"] = max_positions
    share = fields.setdefault("partial_rotary_factor", defaults.share or 1.0)
    if defaults.share is None and kind != "proportional" and share != 1:
        raise ValueError(f"partial_rotary_factor is {share!r}, which this family lacks with a {kind} rope")
    original = "original_max_position_embeddings"
    if kind in ("llama3", "yarn", "longrope"):
        fields[original] = config.get(original) or fields.get(original, max_positions)
    else:
        fields.pop(original, None)
    if defaults.has_mrope:  # it gives a token three positions, which in text are equal, so it is the usual rope
        fields.pop("mrope_section", None)
        fields.pop("mrope_interleaved", None)
        fields["rope_type"] = "default" if kind == "mrope" else kind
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
        "rope_parameters": gather_rope(of_global, max_positions, RopeDefaults(theta=1e6)),
        "local_rope": gather_rope(of_local, max_positions, RopeDefaults(theta=1e4)),
    }
