import hashlib
import json
from dataclasses import asdict

from octavo_runtime.model_files import ModelFiles

_INCIDENTAL = ("transformers_version", "_name_or_path")


def config_hash(files: ModelFiles) -> str:
    """By which a gateway knows that an engine has its model, under whatever name, overrides and pooling."""
    fields = {name: value for name, value in (files.config() or {}).items() if name not in _INCIDENTAL}
    if files.pooling:
        fields["octavo_pooling"] = asdict(files.pooling)
        del fields["octavo_pooling"]["usage"]  # no worker acts on it
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
