"""Reading the small files of a model that are already on this machine."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.overrides import overridden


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

    def unsupported(self, problem: str) -> StartupError:
        return StartupError(f"model {self.name!r} is not supported: {problem}")
