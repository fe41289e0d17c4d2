"""transformers' image processor for a model, in the form that needs neither torch nor torchvision."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.image_processor_kimi import KimiImageProcessor
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ImageSettings

# By model_type, the models whose images Octavo takes.
_KINDS = {
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4",
    "glm5_next": "Glm5Next",
    "idefics3": "Idefics3",
    "kimi_k25": "Kimi",
    "mistral3": "Pixtral",
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "Qwen2VL"),
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), "Qwen2VL"),
}
_SIZE_OPTIONS = (
    *("size", "min_pixels", "max_pixels", "do_image_splitting"),
    *("max_soft_tokens", "min_image_tokens", "max_image_tokens", "max_patches"),
)
# They are for videos, which Octavo does not take, or choose among transformers' implementations.
_HARMLESS_OPTIONS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "use_fast", "device")


def reason_for_no_images(files: ModelFiles, settings: ImageSettings) -> str | None:
    config = files.config() or {}
    if str(config.get("model_type")) not in _KINDS or not config.get("vision_config") or files.pooling:
        return "only text is supported with this model"
    if not settings.max_images:
        flag = "--language-model-only" if settings.language_model_only else "--limit-mm-per-prompt"
        return f"only text is supported, since the server was started with {flag}"
    if _stored_settings(files) is None:
        return "only text is supported, since the model's files lack preprocessor_config.json"
    return None


def _stored_settings(files: ModelFiles) -> dict[str, Any] | None:
    """transformers 5 keeps them with the whole processor's."""
    within = (files.read_json("processor_config.json") or {}).get("image_processor")
    return within or files.read_json("preprocessor_config.json")


@dataclass(frozen=True)
class ImageProcessor:
    kind: str
    transformers: Any
    settings_hash: str  # equal for two that give the same pixels

    @classmethod
    def open(cls, files: ModelFiles, settings: ImageSettings) -> Self:
        """For a model with no `reason_for_no_images`."""
        import transformers

        config = files.config() or {}
        kind = _KINDS[config["model_type"]]
        processor_class = KimiImageProcessor if kind == "Kimi" else getattr(transformers, f"{kind}ImageProcessorPil")
        stored = _stored_settings(files) or {}
        usable = [name for name in _SIZE_OPTIONS if name in processor_class.valid_kwargs.__annotations__]
        given = {name: value for name, value in settings.mm_processor_kwargs.items() if name in usable}
        stored = _with_size(stored, given.get("size"))
        if stored.get("do_pan_and_scan"):
            raise StartupError(
                f"model {files.name!r} has do_pan_and_scan, which Octavo lacks: use --language-model-only"
            )
        try:
            processor = processor_class.from_dict(_with_whole_tokens(stored, config) | given)
        except Exception as error:  # it checks nothing by name
            raise StartupError(f"the image processor's settings are wrong: {first_line(error)}") from None
        _check_options(settings.mm_processor_kwargs, usable, processor)
        settings_hash = hashlib.sha256(json.dumps(stored | given, sort_keys=True).encode()).hexdigest()
        return cls(kind=kind, transformers=processor, settings_hash=settings_hash)


def _with_whole_tokens(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Two models have their images cut into patches of a whole token's size, which their files do not give."""
    if config["model_type"] == "mistral3":
        patch_size = config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2)
        return stored | {"patch_size": patch_size}
    if config["model_type"] == "gemma4_unified":  # so Gemma 4's processor serves, and its own needs torchvision
        patch_size = stored.get("patch_size", 16) * stored.get("pooling_kernel_size", 3)
        return stored | {"patch_size": patch_size, "pooling_kernel_size": 1}
    return stored


def _with_size(stored: dict[str, Any], size: object) -> dict[str, Any]:
    """Qwen's processor lets `min_pixels` and `max_pixels` win over `size`, so the files' take the user's values."""
    if not isinstance(size, dict):
        return stored
    result = dict(stored)
    for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if stored.get(name) is not None:
            result[name] = size.get(edge, size.get(name, stored[name]))
    return result


def _check_options(options: dict[str, Any], usable: list[str], processor: Any) -> None:
    """Any other option may only repeat what the processor does anyway."""
    for name, value in options.items():
        repeats = hasattr(processor, name) and (value or None) == (getattr(processor, name) or None)
        if not (name in usable or name in _HARMLESS_OPTIONS or repeats):
            raise StartupError(f"--mm-processor-kwargs has {name}, and Octavo supports only {', '.join(usable)}")
