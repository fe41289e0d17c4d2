"""Which files a client may have the server read."""

import os
from pathlib import Path

from octavo_api.errors import InvalidRequestError
from octavo_api.settings import ApiSettings


def permitted(path: str, field: str, settings: ApiSettings) -> str:
    """What to read in its place. A refusal is the same whether or not the path exists."""
    if settings.allow_runtime_lora_updating or path == settings.model:
        return path
    roots = [_resolved(root) for root in settings.trainer_dirs]

    def is_inside(resolved: Path) -> bool:
        return any(map(resolved.is_relative_to, roots))

    folder = _resolved(path)
    if not is_inside(folder):
        remedy = "name its folder there, or set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 to allow any path or Hub id"
        raise InvalidRequestError(field, f"it is not under a folder of --trainer-dirs: {remedy}")
    walked: set[Path] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if _resolved(parent) in walked:  # links may form a circle
            folders.clear()
            continue
        walked.add(_resolved(parent))
        for name in (*folders, *files):
            if not is_inside(_resolved(os.path.join(parent, name))):
                raise InvalidRequestError(field, f"its entry {name!r} is a link that leads out of --trainer-dirs")
    return str(folder)


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
