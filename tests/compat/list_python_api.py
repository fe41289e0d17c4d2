"""Every fact about `octavo` and its public submodules that a caller may rely on."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
from collections.abc import Iterator

import pydantic

import octavo

_PROTOCOL_METHODS = {"__init__", "__enter__", "__exit__"}


def public_modules(package) -> Iterator:
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def function_facts(name: str, function) -> Iterator[str]:
    yield f"{name} is {'an async generator' if inspect.isasyncgenfunction(function) else 'no async generator'}"
    yield f"{name} is {'a coroutine' if inspect.iscoroutinefunction(function) else 'no coroutine'}"
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description} arguments"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name} by keyword"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name} has {parameter.name}={parameter.default!r}"
    yield f"{name} requires {required}"


def class_facts(name: str, kind: type) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("octavo")]
    for base in kind.__mro__:
        if base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} is {member.value}" for member in kind)
    if issubclass(kind, pydantic.BaseModel):
        for key, field in kind.model_fields.items():
            yield f"{name}.{key} is given as {field.alias or key}, by default {field.default!r}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name} is a field" for field in dataclasses.fields(kind))
    for key in {key for base in own for key in vars(base)}:
        if key in _PROTOCOL_METHODS or not key.startswith("_"):
            yield f"{name}.{key} exists"
            if inspect.isfunction(member := getattr(kind, key)):
                yield from function_facts(f"{name}.{key}", member)


def facts() -> Iterator[str]:
    for module in public_modules(octavo):
        yield f"{module.__name__} exists"
        for key in getattr(module, "__all__", []):
            name = f"{module.__name__}.{key}"
            value = getattr(module, key)
            yield f"{name} exists"
            if inspect.isclass(value):
                yield from class_facts(name, value)
            elif inspect.isfunction(value):
                yield from function_facts(name, value)
