"""What every rank must know of a model's images. Only rank 0 has the tower."""

from dataclasses import dataclass
from typing import Any, Self

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.image_processor import ImageProcessor
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ImageSettings
from octavo_worker.models.base import ModelConfig, VisionWiring

TEXT_ALONE = "use --language-model-only to serve its text alone"
# Keys that would have transformers quantize the tower, choose its kernels, or run code from the model's folder.
_WITHHELD = ("quantization_config", "auto_map", "_attn_implementation", "attn_implementation")
# Kimi's own vision_config has these keys. transformers ignores them, and computes as for these values.
_KIMI_TOWER = {
    "vt_num_attention_heads": 16,
    "pos_emb_type": "divided_fixed",
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "projector_hidden_act": "gelu",
    "projector_ln_eps": 1e-5,
}


def _for_transformers(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: _for_transformers(value) for name, value in fields.items() if name not in _WITHHELD}


def _check_ignored_keys(config: Any) -> None:
    for name, assumed in _KIMI_TOWER.items() if config.model_type == "kimi_k25" else ():
        if (value := getattr(config.vision_config, name, assumed)) != assumed:
            raise StartupError(f"vision_config.{name} is {value!r}, and Octavo supports {assumed!r}: {TEXT_ALONE}")


def _check_overrides(files: ModelFiles, defaults: Any) -> None:
    """transformers keeps any key that it is given, but a tower reads only those that have a default."""
    stored = (files.read_json("config.json") or {})["vision_config"] or {}
    changes = [name for name, value in files.overrides.get("vision_config", {}).items() if value != stored.get(name)]
    if unread := [f"vision_config.{name}" for name in changes if not hasattr(defaults, name)]:
        raise StartupError(f"--hf-overrides has {', '.join(unread)}, which this model's vision tower does not read")


@dataclass(frozen=True)
class Vision:
    wiring: VisionWiring
    processor: ImageProcessor
    config: Any  # transformers', of the whole checkpoint
    sees_ahead: bool  # an image's tokens see each other

    @classmethod
    def of(cls, files: ModelFiles, text: ModelConfig, settings: ImageSettings) -> Self:
        from transformers import AutoConfig  # which takes seconds, so only now

        assert text.vision
        try:
            config = AutoConfig.for_model(**_for_transformers(files.config()))
        except Exception as error:  # its checks raise anything
            raise StartupError(f"transformers cannot read config.json ({first_line(error)}): {TEXT_ALONE}") from None
        _check_overrides(files, type(config.vision_config)())
        _check_ignored_keys(config)
        return cls(
            wiring=text.vision,
            processor=ImageProcessor.open(files, settings),
            config=config,
            sees_ahead=text.image_tokens_see_ahead,
        )

    @property
    def num_features(self) -> int:
        """The vectors for each of an image's tokens: its embedding, and then its DeepStack features."""
        return 1 + len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())

    @property
    def longest_run(self) -> int:
        """The most tokens that must be in one step, since they see each other."""
        if not self.sees_ahead:
            return 0
        return int(getattr(self.processor.transformers, "max_soft_tokens", 0) or self.config.mm_tokens_per_image)

    @property
    def token_in_history(self) -> int | None:
        """What stands for an image's tokens in a request's row, if not their own id."""
        return (self.config.text_config.pad_token_id or 0) if self.wiring.reads_as_padding else None

    def axes(self, num_frequencies: int) -> list[int]:
        """With M-RoPE, which position each rotary frequency follows: 0 for time, 1 for height and 2 for width."""
        sections = self.config.text_config.rope_parameters.get("mrope_section", self.wiring.sections)
        if self.wiring.interleaves_sections:
            return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(num_frequencies)]
        if sum(sections) != num_frequencies:
            raise StartupError(f"mrope_section is {list(sections)}, and a head has {num_frequencies} frequencies")
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
