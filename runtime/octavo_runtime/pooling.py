"""Whether a model embeds or scores texts, and how. Its sentence-transformers files say so, if it has them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.settings import ModelSource

if TYPE_CHECKING:
    from octavo_runtime.model_files import ModelFiles

Mode = Literal["first", "last", "mean"]

POOLING_FILES = ("modules.json", "*Pooling/config.json", "sentence_bert_config.json")
_ENCODERS = ("bert", "roberta", "xlm-roberta")
_MODES: dict[str, Mode] = {
    "cls": "first",
    "cls_token": "first",
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
}


@dataclass(frozen=True)
class Pooling:
    """How a text's hidden states become one vector."""

    mode: Mode
    normalizes: bool = False
    scores: bool = False  # the vector goes through the model's head, and is then one logit
    has_sigmoid: bool = False  # on that logit
    max_length: int | None = None  # that the model was trained with
    lowers_case: bool = False


def read_pooling(files: ModelFiles, source: ModelSource) -> Pooling | None:
    """None for a model that generates."""
    config = files.config() or {}
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    is_encoder = config.get("model_type") in _ENCODERS
    told_to_generate = "generate" in (source.runner, source.task)
    told_to_pool = source.runner == "pooling" or source.convert == "embed" or source.task not in ("auto", "generate")
    if told_to_generate and told_to_pool:
        raise StartupError("--runner, --task and --convert ask both to generate and to pool: give only one of them")
    if told_to_generate and is_encoder:
        raise StartupError(f"model {files.name!r} is an encoder, which cannot generate: leave out --runner and --task")
    if told_to_generate:
        return None
    if architecture.endswith("ForSequenceClassification"):
        return Pooling(mode="first", scores=True, has_sigmoid=_has_sigmoid(config))
    if (files.folder / "modules.json").exists():
        return _of_modules(files)
    has_no_head = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    if told_to_pool or is_encoder or has_no_head:
        return Pooling(mode="first" if is_encoder else "last", normalizes=True)
    return None


def _has_sigmoid(config: dict[str, Any]) -> bool:
    match config:
        case {"sentence_transformers": {"activation_fn": str(name)}} | {"sbert_ce_default_activation_function": name}:
            return not str(name).endswith("Identity")
    return True


def _of_modules(files: ModelFiles) -> Pooling:
    refusal = f"model {files.name!r} is not supported"
    try:
        modules = json.loads((files.folder / "modules.json").read_bytes())
        paths = {module["type"].rpartition(".")[2]: str(module["path"]) for module in modules}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read modules.json of model {files.name!r}: {first_line(error)}") from None
    if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise StartupError(f"{refusal}: modules.json has a {others[0]} module, which Octavo does not implement")
    name = f"{paths.get('Pooling', '1_Pooling')}/config.json"
    pooling = files.read_json(name)
    if pooling is None:
        raise StartupError(f"model {files.name!r} has modules.json, but no {name}")
    # One name or a list of them, or in older files a switch for each.
    named = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on
    ]
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise StartupError(f"{refusal}: {name} pools by {mode or 'nothing'}, and Octavo by cls, mean or lasttoken")
    transformer = files.read_json("sentence_bert_config.json") or {}
    max_length = transformer.get("max_seq_length")
    if max_length is not None and not (isinstance(max_length, int) and max_length > 0):
        raise StartupError(f"{refusal}: in sentence_bert_config.json, max_seq_length is {max_length!r}")
    return Pooling(
        mode=_MODES[mode],
        normalizes="Normalize" in paths,
        max_length=max_length,
        lowers_case=bool(transformer.get("do_lower_case")),
    )
