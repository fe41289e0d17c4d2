"""An adapter's tensors, checked against the model's layers."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from octavo_proto.steps import AdapterSource
from octavo_runtime.adapters import AdapterFiles
from octavo_runtime.errors import StartupError
from octavo_runtime.settings import ModelSource
from octavo_worker.adapters.bank import AdapterBank, Arranged, Pair
from octavo_worker.checkpoint.loader import Checkpoint, Renames, bare_name, open_checked
from octavo_worker.checkpoint.weight_files import Mappers

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.\w+)?\.weight")
_LORA_PART = re.compile(r"\.lora_(?:embedding_)?[AB](?=\.|$)")
_COMPARED_ROWS = 1024  # at a time

OpenBase = Callable[[], Checkpoint | None]  # the model's own weights, unless they are random


class UnfitAdapterError(StartupError):
    """Its files are as the gateway read them, and this model cannot run them."""

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(f"{subject} {problem}")
        self.problem = problem


def load_adapter(message: AdapterSource, bank: AdapterBank, settings: ModelSource, open_base: OpenBase) -> Arranged:
    files = AdapterFiles.open(message.source, settings, revision=message.revision or None)
    if files.digest() != message.digest:
        raise StartupError(
            f"the worker's files of adapter {message.source!r} are not those that the gateway read: "
            "give both the same, and load it again or restart the gateway after changing them"
        )
    return bank.arrange(read_pairs(files, bank, open_base))


def read_pairs(adapter: AdapterFiles, bank: AdapterBank, open_base: OpenBase) -> dict[str, Pair]:
    """By stored layer. Their values are read from the file only once they are used."""
    subject = f"adapter {adapter.files.name!r}"
    halves: dict[str, dict[str, Any]] = {}
    mappers = open_checked(adapter.weights(), subject)
    if not mappers:
        raise UnfitAdapterError(subject, "has no tensors")
    base = cache(open_base)
    for name, mapper in mappers.items():
        match = _TENSOR_NAME.fullmatch(name)
        if match and bank.layer_name(match["module"]) in bank.shapes:
            halves.setdefault(match["module"], {})[match["half"]] = mapper()
        elif not _changes_nothing(name, mappers, base, bank.renames):
            raise UnfitAdapterError(subject, f"has the tensor {name}, and {_why_not(name)}")

    pairs = {}
    for module, tensors in halves.items():
        outputs, inputs = bank.shapes[bank.layer_name(module)]
        shapes = [list(tensors[half].shape) if half in tensors else [] for half in "AB"]
        rank = shapes[0][0] if shapes[0] else 0
        if not rank or shapes != [[rank, inputs], [outputs, rank]]:
            sizes = f"{module} has matrices of {shapes[0]} and {shapes[1]}, for a layer of {[outputs, inputs]}"
            raise UnfitAdapterError(subject, f"was made for another model, or is incomplete: {sizes}")
        if rank > bank.max_rank:
            raise UnfitAdapterError(subject, f"has rank {rank}, and --max-lora-rank is {bank.max_rank}")
        try:
            scale = _scale(adapter.config, module, rank)
        except (AttributeError, TypeError, ValueError, re.error):
            raise UnfitAdapterError(subject, "has a lora_alpha or an alpha_pattern that is malformed") from None
        pairs[bank.layer_name(module)] = Pair(down=tensors["A"], up=tensors["B"], scale=scale)
    return pairs


def _changes_nothing(name: str, mappers: Mappers, open_base: OpenBase, renames: Renames) -> bool:
    """PEFT saves pairs that were never trained, whose product is zero, and copies of frozen embeddings."""
    if part := _LORA_PART.search(name):
        pair = (name[: part.end() - 1] + half + name[part.end() :] for half in "AB")
        return any(half in mappers and not mappers[half]().any() for half in pair)
    base = open_base()
    return base is not None and _is_copy(mappers[name](), name, base, renames)


def _is_copy(tensor: Tensor, name: str, base: Checkpoint, renames: Renames) -> bool:
    name = bare_name(name.removeprefix("base_model.model.").replace(".base_layer.", "."), renames)
    if name == "lm_head.weight" and not base.has_layer("lm_head"):  # a tied head
        name = next((table for table in ("embed_tokens.weight", "wte.weight") if table in base), name)
    try:
        original = base.read(name, *tensor.shape)
    except StartupError:  # the model lacks it, or has it in another shape or quantized
        return False
    chunks = zip(*(each.reshape(-1, *each.shape[1:]).split(_COMPARED_ROWS) for each in (tensor, original)), strict=True)
    return all(ours.equal(theirs.to(ours.dtype)) for ours, theirs in chunks)


def _why_not(tensor: str) -> str:
    if ".experts" in tensor:
        return "Octavo does not implement adapters on experts"
    return "Octavo cannot adapt that layer, only most projections of attention, recurrent layers and MLPs"


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's name."""
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(matching, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
