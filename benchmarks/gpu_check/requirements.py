"""What the check needs and this Python lacks. It imports none of it, which would take many seconds."""

import os
import re
import shutil
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FOR_THE_CHECK = ["peft", "pytest", "pytest-timeout", "triton"]
_UNUSED = {"kubernetes", "matplotlib"}  # the scaler's, and the plots'
_REQUIREMENT = re.compile(r"([\w-]+)(?:>=([\d.]+))?")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def missing_requirements() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    missing = []
    for requirement in [*dependencies, *_FOR_THE_CHECK]:
        name, least = _REQUIREMENT.findall(requirement)[0]
        if name in _UNUSED:
            continue
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(requirement)
            continue
        if _release(found) < _release(least):
            missing.append(f"{requirement} (found {found})")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        missing.append("a C compiler")
    return missing
