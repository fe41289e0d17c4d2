"""`--hf-overrides` and `--rope-scaling`: changes to a model's config.json as it is read."""

from typing import Any

from octavo_runtime.errors import StartupError
from octavo_runtime.settings import ModelSource

Config = dict[str, Any]

_SCALING = ("rope_parameters", "rope_scaling")  # transformers 5's name for one thing, and transformers 4's
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")  # within that in transformers 5, and beside it in 4
ROPE_FIELDS = (*_SCALING, *_ROPE_BASE, "original_max_position_embeddings")
SUB_CONFIGS = ("text_config", "vision_config", "audio_config")


def overrides_of(source: ModelSource) -> Config:
    scalings = [source.hf_overrides[name] for name in _SCALING if name in source.hf_overrides]
    if source.rope_scaling:
        scalings.append(source.rope_scaling)
    if any(scaling != scalings[0] for scaling in scalings):
        raise StartupError("give only one of --rope-scaling, and rope_scaling and rope_parameters in --hf-overrides")
    others = {name: value for name, value in source.hf_overrides.items() if name not in _SCALING}
    return others | ({"rope_scaling": scalings[0]} if scalings else {})


def overridden(config: Config, overrides: Config) -> Config:
    """As in vLLM, a value replaces the file's whole, but a config within the config is merged at every depth."""
    changes_rope = overrides.keys() & {*_SCALING, *_ROPE_BASE, "compress_rope_theta"}
    result = _with_loose_rope(config) if changes_rope else dict(config)
    for name, value in overrides.items():
        if name in SUB_CONFIGS and name not in config:
            raise StartupError(f"--hf-overrides has {name}, which this model lacks: give its fields at the top level")
        result[name] = _merged(config[name], value) if name in SUB_CONFIGS else value
    return result


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}


def _with_loose_rope(config: Config) -> Config:
    """In transformers 4's spelling, in which the scaling and the base can each be replaced without the other."""
    result = {name: value for name, value in config.items() if name not in _SCALING}
    for name in _SCALING:
        rope = config.get(name)
        match rope:
            case {"full_attention": scaled, **others}:  # one for each type of layer: it is that one's
                result["rope_parameters"] = others
                rope = scaled
            case {"main": dict(main), "compress": dict(scaled)}:  # DeepSeek-V4's
                result["compress_rope_theta"] = scaled.get("rope_theta")
                rope = scaled | {"rope_theta": main.get("rope_theta")}
        if rope and isinstance(rope, dict):
            result |= {key: rope[key] for key in _ROPE_BASE if rope.get(key) is not None}
            result["rope_scaling"] = {key: value for key, value in rope.items() if key not in _ROPE_BASE}
    return result
