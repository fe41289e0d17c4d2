"""Building a second copy of the model from other weights, in host memory and in the device's own layout.

It goes through the same code as a start, so it has the same bits. It calls no kernel and no other rank.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.checksum import Checksum
from octavo_worker.checkpoint.loader import DTYPES, Checkpoint, RandomWeights, Weights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.commands.inventory import Inventory
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.completeness import check_all_read, check_has_head
from octavo_worker.models.registry import read_config
from octavo_worker.parallel.collectives import Agreement
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.interface import Target
from octavo_worker.speculation.mtp import MTP, has_mtp_head
from octavo_worker.step.images import load_tower
from octavo_worker.vision.description import Vision

_INCIDENTAL_KEYS = ("dtype", "torch_dtype", "model_type", "transformers_version", "_name_or_path", "architectures")


class Origin(NamedTuple):
    """Where weights come from."""

    files: ModelFiles
    is_dummy: bool

    def open(self, settings: WorkerSettings, config: ModelConfig) -> Checkpoint | None:
        safetensors_only = settings.load_format == "safetensors"
        return None if self.is_dummy else Checkpoint(self.files, safetensors_only, config.tensor_renames)

    def agreed_hash(self, checksum: bytes | None, agreement: Agreement, node: int) -> str:
        """Node 0's, on every rank. Only the first rank of each node has a checksum, which is of that node's files."""
        if self.is_dummy:
            return "dummy"
        own = checksum.hex() if checksum else ""
        first = agreement.first_text(own)
        if own not in ("", first):
            raise StartupError(f"node {node} has weights {own[:12]}, and node 0 has {first[:12]}")
        return first


class Staged(NamedTuple):
    tensors: dict[str, Tensor]  # by their paths in the inventory
    checksum: bytes | None


@dataclass
class Stager:
    """It knows how the running model was built."""

    settings: WorkerSettings
    files: ModelFiles
    config: ModelConfig
    builder: LayerBuilder
    quantization: Quantization
    vision: Vision | None
    inventory: Inventory
    dtype_for: Callable[[torch.dtype], torch.dtype]  # the model's type, from the stored one
    checksum_threads: int  # 0 if this rank takes no checksum

    def __post_init__(self) -> None:
        self._vision_fields = _vision_fields(self.files)  # now, since its files may be deleted

    def origin(self, source: str, revision: str) -> Origin:
        """The flags, such as `--hf-overrides`, apply to it as they did to the first model."""
        files = ModelFiles.of_model(self.settings.model_copy(update={"model": source, "revision": revision or None}))
        return Origin(files, is_dummy=files.is_shape)

    def read(self, origin: Origin) -> Staged:
        files = origin.files
        config = read_config(files)
        self._refuse(files, next(self._config_differences(files, config), None))
        checkpoint = origin.open(self.settings, config)
        paths = checkpoint.paths if checkpoint else []
        marks = list(map(_mark_of, paths))
        checksum = Checksum(paths, self.checksum_threads) if paths and self.checksum_threads else None
        try:
            return Staged(self._build(files, config, checkpoint), checksum.wait() if checksum else None)
        finally:  # a file that changes is the cause of whatever else went wrong
            if changed := [path.name for path, mark in zip(paths, marks, strict=True) if _mark_of(path) != mark]:
                raise StartupError(f"{changed[0]} of model {files.name!r} changed while it was read")

    def _build(self, files: ModelFiles, config: ModelConfig, checkpoint: Checkpoint | None) -> dict[str, Tensor]:
        stored_dtype = DTYPES.get(config.dtype or "") or (checkpoint.stored_dtype() if checkpoint else torch.float32)
        if (dtype := self.dtype_for(stored_dtype)) != self.builder.matrices.dtype:
            types = f"it would run in {dtype}, and the running model is in {self.builder.matrices.dtype}"
            self._refuse(files, f"{types}, which only --dtype would fix for all checkpoints".replace("torch.", ""))
        if checkpoint:
            check_has_head(checkpoint, files, config)
        weights = checkpoint or RandomWeights(config, dtype=stored_dtype, device=self.builder.kernels.device)
        builder = self._host_builder(weights, stored_dtype)
        model = config.build(builder)
        if builder.rotary_tables.keys() != self.builder.rotary_tables.keys():
            self._refuse(files, "its config.json has other rope settings")
        tower = load_tower(self.vision, builder, threads=1) if self.vision else None
        target = Target(files.name, config, model, builder)
        # A trainer may save no head. The running one then stays, since it only drafts.
        has_head = self.inventory.has("mtp") and has_mtp_head(target)
        head = MTP.load(self.settings, target) if has_head else None
        if checkpoint and builder.shard.rank == 0:
            check_all_read(checkpoint, files, config)
        weights.close()

        built = Inventory.of(builder.kernels, model=model, tower=tower and tower.tensors, mtp=head and head.start)
        if has_head:
            self._refuse(files, self.inventory.first_difference(built))
        else:
            self._refuse(files, self.inventory.without("mtp").first_difference(built.without("mtp")))
        return built.tensors

    def _host_builder(self, weights: Weights, stored_dtype: torch.dtype) -> LayerBuilder:
        running = self.builder
        kernels = running.kernels.on_host()
        matrices = MatrixLoader.for_model(weights, kernels, running.matrices.dtype, self.quantization, stored_dtype)
        builder = replace(running, weights=weights, matrices=matrices, kernels=kernels, adapters=None)
        builder.rotary_tables |= running.rotary_tables
        return builder

    def _config_differences(self, files: ModelFiles, config: ModelConfig) -> Iterator[str]:
        if type(config) is not type(self.config):
            yield f"it is a {config.architecture}, and the running model is a {self.config.architecture}"
        if files.pooling != self.files.pooling:
            yield f"its pooling is {files.pooling}, and the running model's is {self.files.pooling}"
        if (config.quantization_config is None) != (self.config.quantization_config is None):
            yield "only one of the two is a quantized checkpoint"
        yield from _differing_fields(self.config.model_dump(), config.model_dump())
        if self.vision:
            yield from _differing_fields(self._vision_fields, _vision_fields(files), within="vision_config.")

    def _refuse(self, files: ModelFiles, difference: str | None) -> None:
        if difference:
            raise StartupError(f"model {files.name!r} cannot replace the running model without a restart: {difference}")


def _differing_fields(ours: Mapping[str, Any], theirs: Mapping[str, Any], within: str = "") -> Iterator[str]:
    """transformers writes out what an older config left implied. So a field that one lacks shows only once built."""
    for name, own in ours.items():
        other = theirs.get(name)
        if isinstance(own, dict) and isinstance(other, dict):
            yield from _differing_fields(own, other, within=f"{within}{name}.")
        elif own != other and None not in (own, other) and name not in _INCIDENTAL_KEYS:
            yield f"its {within}{name} is {reprlib.repr(other)}, and the running model's is {reprlib.repr(own)}"


def _vision_fields(files: ModelFiles) -> dict[str, Any]:
    fields = (files.config() or {}).get("vision_config")
    return fields if isinstance(fields, dict) else {}


def _mark_of(path: Path) -> tuple[int, int, int] | None:
    """It changes if the file is written to or replaced."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
