"""What a setting's declaration says of its flag."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Fields = Mapping[str, FieldInfo]


def flag(name: str) -> str:
    """A dotted key keeps its underscores."""
    head, dot, keys = name.partition(".")
    return "--" + head.replace("_", "-") + dot + keys


def variable(name: str) -> str:
    return f"OCTAVO_{name.upper()}"


def choices(field: FieldInfo) -> tuple[str, ...]:
    kinds = (field.annotation, *get_args(field.annotation))  # it may be optional
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def shown_default(field: FieldInfo) -> str:
    if field.is_required() or field.default_factory or field.default in (None, [], {}):
        return ""
    if is_list(field):
        return " ".join(field.default)
    if is_switch(field):
        return "on" if field.default else "off"
    return str(field.default)


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


def is_object(field: FieldInfo) -> bool:
    return any(issubclass(kind, dict | BaseModel) for kind in _classes_in(field.annotation))


def is_text(field: FieldInfo) -> bool:
    return str in _classes_in(field.annotation) and not is_object(field)


def is_secret(field: FieldInfo) -> bool:
    return not field.repr


def holds_keys(field: FieldInfo) -> bool:
    """The secrets that a server accepts, as against one that a client presents. With none, a server is open."""
    return is_secret(field) and (is_list(field) or is_object(field))


def _classes_in(annotation: Any) -> Iterator[type]:
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type):
        yield kind
    for argument in get_args(annotation):
        yield from _classes_in(argument)
