"""A checkpoint and its config.json must describe the same model, or it would serve with wrong results."""

import re
from collections.abc import Iterator
from typing import Any

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.models.base import ModelConfig

_HARMLESS = re.compile(
    "|".join(
        (
            # Tables and masks that follow from the config.
            r"[._](inv_freq|cos_cached|sin_cached|position_ids|token_type_ids)$",
            r"\.attn\.(masked_)?bias$",
            # What only a quantized cache needs, and quantizers' own records.
            r"[._](q|k|v|kv|prob)_(global_)?(scale|zero_point)$",
            r"[._](weight_shape|amax|extra_state)$",
            # An MTP head, which only drafts, and the value head of reinforcement learning.
            r"^(mtp|v_head)\.",
        )
    )
)
# Beside a layer's weights, this is for quantized activations. Anywhere else it is a part of the model.
_ACTIVATION_SCALE = re.compile(r"[._](input|output|activation)_(global_)?(scale|zero_point)$")
_TRAINING_HEADS = ("pooler.", "cls.", "lm_head.")  # which a model embeds or scores without
_OFFSETS = (".bias", "_zero_point")  # quantizers write these as zeros for layers that have none
_TOWER = re.compile(r"(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|m(m|ulti_modal)_projector|connector)\.")
_TOWER_HEAD = re.compile(r"\.head\.")  # SigLIP's, which pools for contrastive training
_LAYER = re.compile(r"(?:layers|h|encoder\.layer)\.(?P<index>\d+)\.(?P<part>[^.]+)")
_MTP_PARTS = ("eh_proj", "enorm", "hnorm", "shared_head")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer")
_NAMED_IN_AN_ERROR = 3


def check_has_head(checkpoint: Checkpoint, files: ModelFiles, config: ModelConfig) -> None:
    """Of a nested model, either config may say that the head is the embedding."""
    is_tied = config.tie_word_embeddings or _text_config(files.config() or {}).get("tie_word_embeddings")
    if not (files.pooling or is_tied or checkpoint.has_layer("lm_head")):
        raise StartupError(
            f"model {files.name!r} lacks the tensor lm_head.weight, and tie_word_embeddings is false: "
            "if its embedding is its head, set that to true"
        )


def check_all_read(checkpoint: Checkpoint, files: ModelFiles, config: ModelConfig) -> None:
    """For rank 0 once it has built the model, since that rank reads or checks every tensor."""
    unused = sorted(map(checkpoint.spelling, _unused(checkpoint, files, config)))
    if not unused:
        return
    names = ", ".join(unused[:_NAMED_IN_AN_ERROR])
    if len(unused) > _NAMED_IN_AN_ERROR:
        names += f" and {len(unused) - _NAMED_IN_AN_ERROR} more"
    raise StartupError(
        f"model {files.name!r} is not supported: it has tensors that a {config.architecture} "
        f"with its config.json does not use: {names}"
    )


def _unused(checkpoint: Checkpoint, files: ModelFiles, config: ModelConfig) -> Iterator[str]:
    spare = (*config.spare_tensors, *_spare_layers(checkpoint, files, config))
    if files.pooling:
        spare += _TRAINING_HEADS
    read = [name for name in checkpoint.names if name not in checkpoint.unread]
    running_towers = {tower[0] for tower in map(_TOWER.match, read) if tower}
    weighted = {_module_of(name) for name in checkpoint.names if not _ACTIVATION_SCALE.search(name)}
    for name in checkpoint.unread:
        if name.startswith(spare) or _HARMLESS.search(name):
            continue
        if _ACTIVATION_SCALE.search(name) and _module_of(name) in weighted:
            continue
        if tower := _TOWER.match(name):
            is_left_out = tower[0] not in running_towers or _TOWER_HEAD.search(name) is not None
            is_harmless = is_left_out or "vision_config" in files.overrides
        else:
            is_harmless = name.endswith(_OFFSETS) and checkpoint.is_all_zeros(name)
        if not is_harmless:
            yield name


def _spare_layers(checkpoint: Checkpoint, files: ModelFiles, config: ModelConfig) -> set[str]:
    """The prefixes of those after the last that belong to an MTP head, or that `--hf-overrides` cuts off."""
    overridden = files.overrides | _text_config(files.overrides)
    is_cut = any(name in overridden for name in _LAYER_COUNTS)
    return {
        layer.string[: layer.start("part")]
        for layer in filter(None, map(_LAYER.match, checkpoint.unread))
        if int(layer["index"]) >= config.num_hidden_layers and (is_cut or layer["part"] in _MTP_PARTS)
    }


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else {}
