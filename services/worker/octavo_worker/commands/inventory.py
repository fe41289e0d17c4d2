"""All that building some layers has made, found by following their attributes, so that no family need list its own.

Recorded steps hold the addresses of these tensors, and the values of these numbers. So other weights can take their
place if the numbers are equal, and the tensors are laid out alike.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from octavo_worker.adapters.bank import LoraLayer
from octavo_worker.kernels.backend import Kernels
from octavo_worker.layers.builder import LayerBuilder

_CONSTANTS = (type(None), int, float, str, Enum, range, slice, type, torch.dtype, BuiltinFunctionType, BaseModel)


@dataclass
class Inventory:
    """Each is by its path, such as `model.blocks.3.mlp_norm.weights.scale`."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    outline: dict[str, object] = field(default_factory=dict)  # the constants, and each tensor's layout

    @classmethod
    def of(cls, kernels: Kernels, **roots: object) -> "Inventory":
        """Take it before the layers have their KV cache."""
        found = cls()
        first_paths: dict[int, str] = {}
        for path, value in _leaves("", roots, skipped=(LayerBuilder, type(kernels)), above=()):
            if not isinstance(value, Tensor):
                found.outline[path] = value
            elif (first := first_paths.setdefault(id(value), path)) != path:
                found.outline[path] = f"tied to {first}"
            else:
                found.tensors[path] = value
                found.outline[path] = f"{value.dtype} of shape {list(value.shape)} and strides {list(value.stride())}"
        return found

    def has(self, root: str) -> bool:
        return any(path.startswith(f"{root}.") for path in self.tensors)

    def without(self, root: str) -> "Inventory":
        def others(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {path: value for path, value in entries.items() if path.partition(".")[0] != root}

        return Inventory(others(self.tensors), others(self.outline))

    def first_difference(self, other: "Inventory") -> str | None:
        for path in self.outline | other.outline:
            ours, theirs = (each.outline.get(path, "absent") for each in (self, other))
            if ours != theirs:
                return f"its {path} would be {theirs}, and the running model's is {ours}"
        return None


def _leaves(
    path: str, value: object, skipped: tuple[type, ...], above: tuple[int, ...]
) -> Iterator[tuple[str, object]]:
    if isinstance(value, (Tensor, *_CONSTANTS)):
        yield path, value
    elif isinstance(value, LoraLayer):  # its slots are no part of the model's weights
        yield path, None
    elif not isinstance(value, skipped) and id(value) not in above:
        for name, member in _members(value).items():
            yield from _leaves(f"{path}.{name}" if path else str(name), member, skipped, (*above, id(value)))


def _members(value: Any) -> Mapping[Any, object]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value)))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "func": value.__func__}
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {"name": value.__qualname__, "defaults": value.__defaults__} | {k: v.cell_contents for k, v in cells}
    members: dict[str, object] = vars(value)  # it fails for a kind of value in which a weight could hide
    return {"class": type(value), **members}
