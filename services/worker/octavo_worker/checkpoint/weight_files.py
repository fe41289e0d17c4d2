"""The two kinds of weights file.

A file's index is read once. Each tensor is then mapped on its own, so its pages leave this process when it does.
"""

import json
import math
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

from octavo_runtime.errors import StartupError

Mappers = dict[str, Callable[[], Tensor]]

_SAFETENSORS_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def open_weights(path: Path) -> Mappers:
    """For each tensor's name, a function that maps it."""
    if path.suffix == ".safetensors":
        return _open_safetensors(path)
    if zipfile.is_zipfile(path):
        return _open_archive(path.open("rb"))
    # The format before torch 1.6 cannot be mapped, so rewrite it before any weight takes up memory.
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    torch.save(torch.load(path, map_location="cpu", weights_only=True), copy)
    copy.seek(0)
    return _open_archive(copy)


def _open_safetensors(path: Path) -> Mappers:
    """The library only checks the file.

    Its own tensors share one mapping, which keeps every page that was read and cannot be larger than the memory.
    Opening it anew for each read would parse the header each time.
    """
    with safe_open(path, "numpy") as checked:
        names = checked.keys()
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()
    return {name: partial(_map_safetensor, path, name, header[name], data_start) for name in names}


def _map_safetensor(path: Path, name: str, entry: dict[str, Any], data_start: int) -> Tensor:
    if entry["dtype"] not in _SAFETENSORS_DTYPES:
        raise StartupError(f"tensor {name} is of type {entry['dtype']}, which Octavo does not read")
    with path.open("rb", buffering=0) as file:
        flat = _map(
            file,
            start=data_start + entry["data_offsets"][0],
            count=math.prod(entry["shape"]),
            dtype=_SAFETENSORS_DTYPES[entry["dtype"]],
        )
    return flat.view(entry["shape"])


def _open_archive(file: IO[bytes]) -> Mappers:
    outlines = torch.load(file, map_location="meta", weights_only=True)
    if not isinstance(outlines, dict):
        raise ValueError("it does not hold tensors by name")
    return {name: partial(_map_archived, file, value) for name, value in outlines.items() if isinstance(value, Tensor)}


def _map_archived(file: IO[bytes], outline: Tensor) -> Tensor:
    storage: Any = outline.untyped_storage()
    flat = _map(file, start=storage._checkpoint_offset, count=storage.nbytes() // outline.itemsize, dtype=outline.dtype)
    return flat.as_strided(outline.shape, outline.stride(), outline.storage_offset())


def _map(file: IO[bytes], start: int, count: int, dtype: torch.dtype) -> Tensor:
    """Only these values, since the system refuses a private mapping that is larger than its memory."""
    if not count:
        return torch.empty(0, dtype=dtype)
    lead = start % mmap.ALLOCATIONGRANULARITY
    region = mmap.mmap(file.fileno(), lead + count * dtype.itemsize, access=mmap.ACCESS_COPY, offset=start - lead)
    return torch.frombuffer(region, dtype=dtype, count=count, offset=lead)
