"""The two kinds of weights file. Each tensor is mapped on its own, so its pages leave this process when it does."""

import mmap
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import safe_open
from torch import Tensor

Mappers = dict[str, Callable[[], Tensor]]


def open_weights(path: Path) -> Mappers:
    """For each tensor's name, a function that maps it."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: partial(_map_safetensor, path, name) for name in file.keys()}  # noqa: SIM118
    if zipfile.is_zipfile(path):
        return _open_archive(path.open("rb"))
    # The format before torch 1.6 cannot be mapped, so rewrite it before any weight takes up memory.
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    torch.save(torch.load(path, map_location="cpu", weights_only=True), copy)
    copy.seek(0)
    return _open_archive(copy)


def _map_safetensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _open_archive(file: IO[bytes]) -> Mappers:
    outlines = torch.load(file, map_location="meta", weights_only=True)
    if not isinstance(outlines, dict):
        raise ValueError("it does not hold tensors by name")
    return {name: partial(_map_archived, file, value) for name, value in outlines.items() if isinstance(value, Tensor)}


def _map_archived(file: IO[bytes], outline: Tensor) -> Tensor:
    storage: Any = outline.untyped_storage()
    # Only its own part, since the system refuses a private mapping that is larger than its memory.
    count, offset = storage.nbytes() // outline.itemsize, storage._checkpoint_offset % mmap.ALLOCATIONGRANULARITY
    start = storage._checkpoint_offset - offset
    region = mmap.mmap(file.fileno(), offset + storage.nbytes(), access=mmap.ACCESS_COPY, offset=start)
    flat = torch.frombuffer(region, dtype=outline.dtype, count=count, offset=offset)
    return flat.as_strided(outline.shape, outline.stride(), outline.storage_offset())
