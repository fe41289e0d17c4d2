"""`LLM`'s keyword arguments as a dataclass and as a script's flags. Both derive from the settings and vLLM's flags."""

import argparse
import dataclasses
from functools import partial
from typing import Any, Self, TypeVar

from octavo._flags import Report, dotted, foreign, variables
from octavo._flags.command_line import FOREIGN_OPTIONS, argparse_options, spellings
from octavo._flags.fields import is_secret, is_text
from octavo._flags.topics import by_topic
from octavo._flags.vllm_serve import SERVE, SHORT_FLAGS
from octavo._settings import LINK_FIELDS, LocalSettings

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

_DEFAULT_MODEL = "Qwen/Qwen3-0.6B"  # vLLM's
_TOPICS = by_topic(LocalSettings, LINK_FIELDS)
_SETTINGS = {name: field for fields in _TOPICS.values() for name, field in fields.items()}
_VLLM_ONLY = {name: row for name, row in foreign.beside(SERVE, _SETTINGS).items() if name not in _SETTINGS}


def _default(name: str) -> Any:
    """Scripts compute with plain defaults, such as the number of ranks. None leaves the choice to `LLM`."""
    if name == "model":
        return _DEFAULT_MODEL
    default = _SETTINGS[name].default
    is_plain = isinstance(default, int | float | str)
    return default if is_plain and name not in variables.read(_SETTINGS, Report()) else None


def _dataclass_field(name: str) -> Any:
    if name in _VLLM_ONLY:
        return dataclasses.field(default=None, kw_only=True, repr=False)
    is_shown = not is_secret(_SETTINGS[name])
    return dataclasses.field(default_factory=partial(_default, name), kw_only=name != "model", repr=is_shown)


def _add_flag(group: argparse._ArgumentGroup, name: str, as_typed: bool, options: dict[str, Any]) -> None:
    """A spelling that the script has declared stays the script's."""
    every = dict.fromkeys([*spellings(name), *(short for short, meant in SHORT_FLAGS.items() if meant == name)])
    free = [spelling for spelling in every if spelling not in group._option_string_actions]
    if not as_typed and options.get("action") is not argparse.BooleanOptionalAction:
        options = options | {"type": dotted.json_or_text}
    if any(spelling.startswith("--") for spelling in free):
        group.add_argument(*free, **options)


# vLLM's own flags come last: of two arguments that mean one setting the later wins, and the earlier may be a default.
_Fields = dataclasses.make_dataclass(
    "_Fields", [(name, Any, _dataclass_field(name)) for name in _SETTINGS | _VLLM_ONLY]
)


class EngineArgs(_Fields):  # type: ignore[misc, valid-type]
    """A field for each keyword argument of `LLM`. The values are checked when a model is made from them."""

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Give the parser a flag for each field."""
        for topic, fields in _TOPICS.items():
            group = parser.add_argument_group(topic)
            for name, field in fields.items():
                _add_flag(group, name, is_text(field), argparse_options(name, fields) | {"default": _default(name)})
        unlisted = parser.add_argument_group()
        for name, row in _VLLM_ONLY.items():
            _add_flag(unlisted, name, False, FOREIGN_OPTIONS[row.takes] | {"help": argparse.SUPPRESS})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own flags are left out."""
        return cls(**{name: value for name, value in vars(args).items() if name in _SETTINGS or name in _VLLM_ONLY})


class AsyncEngineArgs(EngineArgs):
    """The same fields, since `AsyncLLM` takes what `LLM` does."""
