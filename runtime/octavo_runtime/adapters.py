"""A LoRA adapter's files, as PEFT writes them: in a folder or on the Hub."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ModelSource

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the better first
# Each changes the arithmetic, if it is set.
_LACKED = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "target_parameters": "adapters on experts",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# After these, the adapter belongs to changed base weights.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class AbsentAdapterError(StartupError):
    """Its files cannot be found or fetched."""


@dataclass(frozen=True)
class AdapterFiles:
    files: ModelFiles
    config: dict[str, Any]

    @classmethod
    def open(cls, name: str, settings: ModelSource, revision: str | None = None) -> Self:
        """Fetch its config, and refuse what that shows cannot be served."""
        try:
            files = ModelFiles.open(name, revision, download_dir=settings.download_dir, token=settings.hf_token)
            config = files.read_json(_CONFIG)
        except StartupError as error:
            raise AbsentAdapterError(str(error).replace(f"model {name!r}", f"adapter {name!r}")) from None
        if config is None:
            raise AbsentAdapterError(f"adapter {name!r} has no {_CONFIG}")
        if problem := _problem_with(config):
            raise StartupError(f"adapter {name!r} is not supported: in {_CONFIG}, {problem}")
        return cls(files, config)

    @property
    def source(self) -> str:
        return self.files.source

    def digest(self) -> bytes:
        """A commit stands for its files, so a gateway need not download the weights."""
        digest = hashlib.sha256(f"adapter {self.files.commit}".encode())
        for path in () if self.files.commit else (self.files.folder / _CONFIG, self.weights()):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                problem = f"cannot read {path.name} of adapter {self.files.name!r}"
                raise StartupError(f"{problem}: {error.strerror}") from None
        return digest.digest()

    def weights(self) -> Path:
        files = self.files
        for name in _WEIGHT_FILES:
            if files.commit and not files.has(name):
                try:
                    files.hub.download(files.name, files.commit, [name, _CONFIG])
                except StartupError as error:
                    raise AbsentAdapterError(str(error)) from None
            if files.has(name):
                return files.folder / name
        raise AbsentAdapterError(f"adapter {files.name!r} has no {' or '.join(_WEIGHT_FILES)}")


def _problem_with(config: dict[str, Any]) -> str | None:
    if config.get("peft_type", "LORA") != "LORA":
        return f"peft_type is {config['peft_type']!r}, and Octavo runs only 'LORA'"
    for field, what in _LACKED.items():
        if config.get(field):
            return f"{field} is set, and Octavo does not implement {what}; merge the adapter into the model"
    if config.get("bias", "none") != "none":
        return f"bias is {config['bias']!r}, and Octavo does not implement trained biases"
    if str(start := config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_STARTS):
        return f"init_lora_weights is {start!r}, which changes the base model; have PEFT convert it to plain LoRA"
    return None
