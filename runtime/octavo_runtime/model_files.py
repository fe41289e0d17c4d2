"""A model's files, from a folder or the Hugging Face Hub."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from octavo_runtime import shapes
from octavo_runtime.errors import StartupError
from octavo_runtime.hub import Hub, IncompleteCacheError
from octavo_runtime.model_folder import ModelFolder
from octavo_runtime.overrides import overrides_of
from octavo_runtime.pooling import POOLING_FILES, Pooling, read_pooling
from octavo_runtime.settings import ModelSource

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tekken.json",
    "tiktoken.model",
)
_INDEX_FILES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quant_config.json", "quantize_config.json")
_SMALL_FILES = (
    *_VOCABULARY_FILES,
    *_INDEX_FILES,
    *_QUANTIZATION_FILES,
    *POOLING_FILES,
    "adapter_config.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # the better first; each may be shards with an index
_INCIDENTAL_FIELDS = ("transformers_version", "_name_or_path")


class WeightFiles(NamedTuple):
    paths: list[Path]
    shard_of: dict[str, Path]  # each tensor's shard; empty for a single file

    def are_here(self) -> bool:
        return all(path.exists() for path in self.paths)


@dataclass(frozen=True)
class ModelFiles(ModelFolder):
    commit: str = ""  # empty for a local folder
    hub: Hub = field(default_factory=Hub)
    pooling: Pooling | None = None  # None if it generates

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, download_dir: str | None = None, token: str | None = None
    ) -> Self:
        """Find the model and fetch everything but its weights."""
        if name.startswith(shapes.PREFIX):
            return cls(name, shapes.shape_folder(name))
        if os.path.isdir(folder := Path(os.path.expanduser(name))):
            return cls(name, folder)
        if os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"model {name!r} is not a folder")
        hub = Hub(cache=download_dir, token=(token or "").strip() or None)
        try:
            folder = hub.download(name, revision, _SMALL_FILES)
        except IncompleteCacheError as error:
            folder = error.folder
            spare = cls(name, folder)._spare_files()
            if needed := [file for file in error.missing if file not in spare]:
                raise IncompleteCacheError(name, folder, needed, error.cause) from None
        return cls(name, folder, commit=folder.name, hub=hub)

    @classmethod
    def of_model(cls, source: ModelSource) -> Self:
        overrides = overrides_of(source)
        files = cls.open(source.model, source.revision, download_dir=source.download_dir, token=source.hf_token)
        if files.config() is None and (adapter := files.read_json("adapter_config.json")):
            base = adapter.get("base_model_name_or_path") or "its base model"
            flags = f"--enable-lora --lora-modules NAME={files.name}"
            raise StartupError(f"{files.name!r} is an adapter, not a model: serve {base} with {flags}")
        if "speculators_model_type" in (files.config() or {}):  # vLLM serves the model that such a drafter names
            flag = f"--speculative-config '{json.dumps({'model': files.name})}'"
            raise StartupError(f"{files.name!r} is a drafter, not a model: serve its target with {flag}")
        files = replace(files, overrides=overrides)
        return replace(files, pooling=read_pooling(files, source))

    @classmethod
    def beside_model(cls, name: str, source: ModelSource) -> Self:
        """Another folder or Hub id that the settings name, such as a tokenizer's."""
        return cls.open(name, download_dir=source.download_dir, token=source.hf_token)

    @property
    def source(self) -> str:
        """By which another process finds it."""
        return self.name if self.commit else str(self.folder.absolute())

    @property
    def is_shape(self) -> bool:
        return self.name.startswith(shapes.PREFIX)

    def fetch_weights(self, safetensors_only: bool = False) -> WeightFiles:
        """The files of the best format that the model has, downloading no other, and none if some are cached."""
        wanted = _WEIGHT_FILES[:1] if safetensors_only else _WEIGHT_FILES
        formats = [self._weight_files(name) for name in wanted]
        formats.insert(1, WeightFiles([self.folder / _WEIGHT_FILES[0]], {}))  # beside an index that is stale
        formats = [files for index, files in enumerate(formats) if files not in formats[:index]]
        if self.commit:
            formats.sort(key=lambda files: not files.are_here())
        for files in formats:
            if self.commit and not files.are_here():
                self._fetch(*(str(path.relative_to(self.folder)) for path in files.paths))
            if any(path.exists() for path in files.paths):
                return files
        if self.commit:
            self._fetch("gptq_model*.safetensors", *_INDEX_FILES)  # an index that the cache lacks is named now
        if len(others := list(self.folder.glob("*.safetensors"))) == 1:  # older quantizers chose their own names
            return WeightFiles(others, {})
        if indexed := [files for files in formats if files.shard_of]:
            return indexed[0]  # whose reader names the shard that is missing
        raise StartupError(f"model {self.name!r} has no {' or '.join(wanted)}, nor an index of their shards")

    def _fetch(self, *patterns: str) -> None:
        # With a small file that is here already, since the client warns if none of the names exists.
        self.hub.download(self.name, self.commit, [*patterns, "config.json"], progress=True)

    def _spare_files(self) -> set[str]:
        """Small files that change nothing here, and that another tool may have left out of the cache."""
        spare = set(_INDEX_FILES)  # they matter only with the weights
        spare.add("adapter_config.json")
        if self.has("tokenizer.json"):
            spare.update(_VOCABULARY_FILES)
        if (self.config() or {}).get("quantization_config"):
            spare.update(_QUANTIZATION_FILES)
        return spare

    def _weight_files(self, name: str) -> WeightFiles:
        index = self.read_json(f"{name}.index.json")
        shards = {} if index is None else index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise StartupError(f"{name}.index.json of model {self.name!r} has no weight_map from tensors to files")
        if outside := [shard for shard in shards.values() if Path(shard).is_absolute() or ".." in Path(shard).parts]:
            raise StartupError(f"{name}.index.json of model {self.name!r} names {outside[0]}, outside its folder")
        shard_of = {tensor: self.folder / shard for tensor, shard in shards.items()}
        return WeightFiles(sorted(set(shard_of.values())) or [self.folder / name], shard_of)

    def config_hash(self) -> str:
        """By which a gateway knows that an engine has its model, under whatever name, overrides and pooling."""
        fields = {name: value for name, value in (self.config() or {}).items() if name not in _INCIDENTAL_FIELDS}
        if self.pooling:
            fields["octavo_pooling"] = asdict(self.pooling)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    def tokenizer_hash(self) -> str:
        path = next((self.folder / name for name in _VOCABULARY_FILES if self.has(name)), None)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path else ""
