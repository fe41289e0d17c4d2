"""The two source trees that are compared: the released commit, taken from git, and the working tree."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

RELEASED_COMMIT = "714506fc247b5421d88b43ab3affe35cfc1bf6b7"

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "compat" / RELEASED_COMMIT[:12]
PATIENCE = 900  # seconds; a first start compiles kernels, perhaps on a busy machine


@dataclass(frozen=True)
class Tree:
    name: str
    root: Path

    @property
    def sources(self) -> list[str]:
        """The folders that hold this tree's packages."""
        project = tomllib.loads((self.root / "pyproject.toml").read_text())
        packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        return [str((self.root / package).parent) for package in packages]

    def environment(self, **variables: str) -> dict[str, str]:
        """For a process that must run this tree, as must its children. hook/sitecustomize.py holds them to that."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OCTAVO_")}
        own = {
            "PYTHONPATH": os.pathsep.join([str(HERE / "hook"), *self.sources, str(self.root)]),
            "COMPAT_SOURCES": os.pathsep.join(self.sources),
            "HF_HUB_OFFLINE": "1",
        }
        return inherited | own | variables

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Runs Python on this tree, and expects it to succeed."""
        result = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=self.environment(),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 0, f"the {self.name} tree failed:\n{result.stderr}"
        return result

    def ask(self, script: str, *arguments: object):
        """What one of scripts/ prints, as JSON, when it runs on this tree."""
        return json.loads(self.run(HERE / "scripts" / script, *arguments).stdout)


def release_is_in_clone() -> bool:
    if not shutil.which("git"):
        return False
    command = ["git", "cat-file", "-e", f"{RELEASED_COMMIT}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def _built(name: str, build: Callable[[Path], object]) -> Path:
    """A folder that is built once. It appears whole or not at all, so an interrupted run leaves nothing stale."""
    folder = BUILD / name
    if not folder.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    return folder


def _extract_release(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it
        files.extractall(folder)


@cache
def tree(name: str) -> Tree:
    """`old` is the release, and `new` the working tree."""
    root = _built("tree", _extract_release) if name == "old" else ROOT
    return Tree(name=name, root=root)


@cache
def models() -> Path:
    """A folder of tiny models. The release writes them, so a family that came later is not among them."""
    script = HERE / "scripts" / "write_models.py"
    version = hashlib.sha256(script.read_bytes()).hexdigest()[:12]
    return _built(f"models-{version}", lambda folder: tree("old").run(script, folder))


def on_both(work: Callable[[Tree], object]) -> list:
    """What `work` gives for the old tree and for the new. They run at the same time."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, [tree("old"), tree("new")]))
