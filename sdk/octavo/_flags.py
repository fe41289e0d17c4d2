"""Settings from a command line, a YAML file and `OCTAVO_*` variables, in that order of precedence."""

import argparse
import difflib
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from octavo import _vllm_flags
from octavo_runtime.errors import StartupError, first_line, first_problem
from octavo_runtime.settings import Settings

S = TypeVar("S", bound=Settings)

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
    "input_file": ["-i"],
    "output_file": ["-o"],
    "quick": ["-q"],
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"OCTAVO_{name.upper()}"


def choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def shown_default(field: FieldInfo) -> str:
    if field.is_required() or field.default_factory or field.default in (None, [], {}):
        return ""
    if _is_list(field):
        return " ".join(field.default)
    return ("on" if field.default else "off") if field.annotation is bool else str(field.default)


def suggestion(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def _parser(command: str, description: str, fields: Mapping[str, FieldInfo]) -> Parser:
    usage = f"octavo {command}{' MODEL' if 'model' in fields else ''} [flags]"
    parser = Parser(usage=usage, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    if "model" in fields:
        parser.add_argument("MODEL", nargs="?", help="The same as --model.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these flags.")
    for name, field in fields.items():
        default = shown_default(field)
        options: dict[str, Any] = {"help": f"{field.description} {f'Default: {default}.' if default else ''}"}
        options["help"] = options["help"].replace("%", "%%").replace("`", "")
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = "|".join(choices(field)) or "VALUE"
            options |= {"nargs": "+", "action": "extend"} if _is_list(field) else {}
        parser.add_argument(flag(name), *_SHORT_FLAGS.get(name, ()), **options)
    for name in _vllm_flags.SWITCHES:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name in _vllm_flags.OPTIONS:
        parser.add_argument(flag(name), help=argparse.SUPPRESS)
    return parser


def _from_file(path: str, fields: Collection[str]) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(
            f"cannot read --config {path}: {' '.join(str(error).split()) or first_line(error)}"
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"--config {path} must map flags to values, such as 'max-model-len: 4096'")
    values = {}
    for key, value in content.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name.startswith("no_") and name[3:] in fields and isinstance(value, bool):
            name, value = name[3:], not value
        if name not in fields and name not in _vllm_flags.SWITCHES | _vllm_flags.OPTIONS:
            hint = suggestion(flag(name)[2:], [flag(known)[2:] for known in fields])
            raise StartupError(f"--config {path} has the unknown key {key}{hint}")
        if value is not None:
            values[name] = value
    return values


def _from_environment(fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in fields.items():
        value = os.environ.get(variable(name), "")
        # Kubernetes gives every pod OCTAVO_PORT=tcp://... if there is a Service named octavo.
        if value and not (name.endswith("port") and value.startswith("tcp://")):
            values[name] = value.split() if _is_list(field) else value
    return values


def _visible(kind: type[Settings], hidden: Collection[str]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if name not in hidden}


def from_values(kind: type[S], values: Mapping[str, Any], hidden: Collection[str] = ()) -> S:
    """Validate `values`, taking what they lack from the environment."""
    inherited = _from_environment(_visible(kind, hidden))
    try:
        return kind(**inherited | dict(values))
    except ValidationError as error:
        name, problem = first_problem(error)
        if name not in values and name not in inherited:
            hint = ": name it before any flag that takes several values" if name == "model" and values else ""
            raise StartupError(f"{flag(name)} is required{hint}" if name else problem) from None
        source, value = (flag(name), values[name]) if name in values else (variable(name), inherited[name])
        raise StartupError(f"{source}{f' {value}' if kind.model_fields[name].repr else ''}: {problem}") from None


def from_arguments(
    kind: type[S], command: str, description: str, arguments: Sequence[str], hidden: Collection[str] = ()
) -> S:
    fields = _visible(kind, hidden)
    dashed = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), argument) for argument in arguments]
    parsed, unknown = _parser(command, description, fields).parse_known_args(dashed)
    if unknown:
        name = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
        raise StartupError(f"unknown argument {name}{suggestion(name, [*map(flag, fields), '--config'])}")
    values = vars(parsed)
    if (model := values.pop("MODEL", None)) and values.setdefault("model", model) != model:
        raise StartupError(f"two models were given: {model} and {values['model']}")
    from_file = _from_file(values.pop("config"), fields) if "config" in values else {}
    return from_values(kind, _vllm_flags.without_vllm_flags(from_file | values), hidden)


def to_arguments(values: Mapping[str, Any], kind: type[Settings]) -> tuple[list[str], dict[str, str]]:
    """The flags, and for secrets the variables, that give a service of `kind` its part of `values`."""
    arguments, environment = [], {}
    for name, field in kind.model_fields.items():
        if (value := values.get(name)) in (None, []):
            continue
        words = [str(word) for word in value] if _is_list(field) else [str(value)]
        if isinstance(value, dict):
            words = [json.dumps(value)]
        if not field.repr:
            environment[variable(name)] = " ".join(words)
        elif field.annotation is bool:
            arguments.append(flag(name if value else f"no_{name}"))
        else:
            arguments += [f"{flag(name)}={word}" for word in words]
    return arguments, environment
