"""Reading the small files of a model that are already on this machine."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.overrides import overridden


def _untagged(fields: dict[str, Any]) -> object:
    """transformers 5 writes as `{"__float__": "Infinity"}` what transformers 4 wrote as a bare `Infinity`."""
    is_tagged = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if is_tagged else fields


@dataclass(frozen=True)
class ModelFolder:
    name: str
    folder: Path
    overrides: dict[str, Any] = field(default_factory=dict, kw_only=True)  # of config.json

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def config(self) -> dict[str, Any] | None:
        """config.json, with the overrides."""
        stored = self.read_json("config.json")
        return None if stored is None else overridden(stored, self.overrides)

    @property
    def model_type(self) -> str:
        return str((self.config() or {}).get("model_type", ""))

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            content = json.loads((self.folder / name).read_bytes(), object_hook=_untagged)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {name} of model {self.name!r}: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of model {self.name!r} does not hold a JSON object")
        return content

    def unsupported(self, problem: str) -> StartupError:
        return StartupError(f"model {self.name!r} is not supported: {problem}")
