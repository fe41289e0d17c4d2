"""Tensors by name: from a model's safetensors files, or random."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles
from octavo_worker.config import ModelConfig

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# A checkpoint names its tensors with the base model's prefix or without it.
_PREFIXES = ("model.", "transformer.")


def _bare(name: str) -> str:
    return next((name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class RandomWeights:
    """Made on the device and seeded by name, so that all ranks and replicas agree."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._tied, self._dtype, self._device = config.tie_word_embeddings, dtype, device

    def __contains__(self, name: str) -> bool:
        return not (self._tied and name == "lm_head.weight")

    def read(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        centre = float(len(shape) == 1 and name.endswith(".weight"))  # a norm's scale
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        return values.uniform_(centre - 0.03, centre + 0.03, generator=generator)


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._model = files.name
        index = files.read_json("model.safetensors.index.json") or {}
        shards = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
        folder = files.with_weights(shards).folder
        self._locations = {
            _bare(name): (folder / shard, name) for shard in shards for name in self._names(folder / shard)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def stored_dtype(self) -> torch.dtype:
        return next(tensor.dtype for tensor in map(self._map, self._locations) if tensor.dim() == 2)

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor, mapped from its file: only the parts that are used get read."""
        if name not in self:
            raise StartupError(f"model {self._model!r} lacks the tensor {name}")
        tensor = self._map(name)
        if tensor.shape != shape:
            raise StartupError(f"tensor {name} is {list(tensor.shape)}, but config.json implies {list(shape)}")
        if tensor.dtype not in DTYPES.values():
            raise StartupError(f"tensor {name} is {tensor.dtype}, and Octavo reads {', '.join(DTYPES)}")
        return tensor

    def _map(self, name: str) -> Tensor:
        path, stored_name = self._locations[name]
        # A mapping for each tensor, so that the file's pages leave this process as we go.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
        return tensor

    def _names(self, path: Path) -> list[str]:
        if not path.exists():
            raise StartupError(f"model {self._model!r} has no {path.name}")
        try:
            with safe_open(path, "pt") as file:
                return list(file.keys())
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path.name} of model {self._model!r}: {first_line(error)}") from None
