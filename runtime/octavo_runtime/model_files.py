"""A model's files, from a folder or the Hugging Face Hub."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from octavo_runtime import shapes
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.settings import ModelSource

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_SMALL_FILES = (
    *_VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # the better first; each may be shards with an index


class WeightFiles(NamedTuple):
    paths: list[Path]
    shard_of: dict[str, Path]  # each tensor's shard; empty for a single file

    def are_here(self) -> bool:
        return all(path.exists() for path in self.paths)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str = ""  # empty for a local folder
    download_dir: str | None = None

    @classmethod
    def open(cls, name: str, revision: str | None = None, download_dir: str | None = None) -> Self:
        """Find the model and fetch everything but its weights."""
        if name.startswith(shapes.PREFIX):
            return cls(name, shapes.shape_folder(name))
        if os.path.isdir(folder := Path(os.path.expanduser(name))):
            return cls(name, folder)
        if os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"model {name!r} is not a folder")
        folder = _download(name, revision, download_dir, _SMALL_FILES, progress=False)
        return cls(name, folder, folder.name, download_dir)

    @classmethod
    def of_model(cls, source: ModelSource) -> Self:
        return cls.open(source.model, revision=source.revision, download_dir=source.download_dir)

    @classmethod
    def beside_model(cls, name: str, source: ModelSource) -> Self:
        """Another folder or Hub id that the settings name, such as a tokenizer's."""
        return cls.open(name, download_dir=source.download_dir)

    @property
    def is_shape(self) -> bool:
        return self.name.startswith(shapes.PREFIX)

    @property
    def has_only_sentencepiece(self) -> bool:
        return (self.folder / "tokenizer.model").exists() and not (self.folder / "tokenizer.json").exists()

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
                # With a small file that is here already, since the client warns if none of the names exists.
                names = [*(str(path.relative_to(self.folder)) for path in files.paths), "config.json"]
                _download(self.name, self.commit, self.download_dir, names, progress=True)
            if any(path.exists() for path in files.paths):
                return files
        if self.commit:
            _download(
                self.name, self.commit, self.download_dir, ["gptq_model*.safetensors", "config.json"], progress=True
            )
        if len(others := list(self.folder.glob("*.safetensors"))) == 1:  # older quantizers chose their own names
            return WeightFiles(others, {})
        if indexed := [files for files in formats if files.shard_of]:
            return indexed[0]  # whose reader names the shard that is missing
        raise StartupError(f"model {self.name!r} has no {' or '.join(wanted)}, nor an index of their shards")

    def _weight_files(self, name: str) -> WeightFiles:
        index = self.read_json(f"{name}.index.json")
        shards = {} if index is None else index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise StartupError(f"{name}.index.json of model {self.name!r} has no weight_map from tensors to files")
        if outside := [shard for shard in shards.values() if Path(shard).is_absolute() or ".." in Path(shard).parts]:
            raise StartupError(f"{name}.index.json of model {self.name!r} names {outside[0]}, outside its folder")
        shard_of = {tensor: self.folder / shard for tensor, shard in shards.items()}
        return WeightFiles(sorted(set(shard_of.values())) or [self.folder / name], shard_of)

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {name} of model {self.name!r}: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of model {self.name!r} does not hold a JSON object")
        return content

    def tokenizer_hash(self) -> str:
        path = next((self.folder / name for name in _VOCABULARY_FILES if (self.folder / name).exists()), None)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path else ""


def _download(name: str, revision: str | None, cache: str | None, files: Sequence[str], progress: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    bar: Any = None if progress else Silent
    try:
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=list(files), tqdm_class=bar)
        )
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on the Hub (a private one needs HF_TOKEN)"
    except Exception as error:  # the HTTP client's own errors come through, and its class differs between releases
        if files is _SMALL_FILES and (snapshot := getattr(error, "snapshot_path", None)):
            return Path(snapshot)  # offline: another tool may have cached only those of them that matter
        reason = f"it is not a folder, and fetching it from the Hub failed: {first_line(error)}"
    raise StartupError(f"cannot load model {name!r}: {reason}")
