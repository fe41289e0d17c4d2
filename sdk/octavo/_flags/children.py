"""Hands settings on to a child process. A secret goes in a variable, and only to a child that has that setting."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from octavo._flags.fields import flag, is_list, is_secret, is_switch, variable
from octavo._flags.variables import VLLM_VARIABLES
from octavo_runtime.settings import Settings

_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN", "HUGGINGFACE_TOKEN", "HF_API_TOKEN")


def _word(value: object) -> str:
    return to_json(value).decode() if isinstance(value, dict | BaseModel) else str(value)


def to_arguments(values: Mapping[str, Any], kind: type[Settings]) -> tuple[list[str], dict[str, str]]:
    """The flags, and for secrets the variables, that give a service of `kind` its part of `values`."""
    arguments = []
    secrets = {}
    for name, field in kind.model_fields.items():
        if (value := values.get(name)) in (None, [], {}):
            continue
        words = [_word(each) for each in value] if is_list(field) else [_word(value)]
        if is_secret(field):
            secrets[variable(name)] = " ".join(words)
        elif is_switch(field):
            arguments.append(flag(name if value else f"no_{name}"))
        else:
            arguments += [f"{flag(name)}={word}" for word in words]
    return arguments, secrets


def child_environment(kind: type[Settings], family: Iterable[type[Settings]]) -> dict[str, str]:
    """Our own, less every variable that a service reads: `to_arguments` passes on what they said, where it is due."""
    withheld = {variable(name) for member in family for name in member.model_fields}
    withheld |= {*VLLM_VARIABLES, "OPENAI_API_KEY"}
    if "hf_token" not in kind.model_fields:
        withheld.update(_HUB_TOKENS)
    return {name: value for name, value in os.environ.items() if name not in withheld}
