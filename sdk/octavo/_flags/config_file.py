"""A YAML file of flags. It is read as nodes, since YAML would make a number of a key or a revision such as 0123456."""

import json
from collections.abc import Callable
from typing import Any

import yaml
from yaml.constructor import SafeConstructor
from yaml.parser import ParserError
from yaml.scanner import ScannerError

from octavo._flags import dotted
from octavo._flags.fields import Fields, flag, holds_keys, is_object, is_secret, is_text
from octavo._flags.foreign import Table
from octavo._flags.report import Report, suggestion
from octavo_runtime.errors import first_line
from octavo_runtime.settings import distinct_members

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_BOOLEAN = "tag:yaml.org,2002:bool"


def read(
    content: Callable[[], bytes], source: str, fields: Fields, table: Table, report: Report
) -> list[tuple[str, Any]]:
    """Names and values in the file's order. An entry that is blank is left out, but one for keys gives None.

    `source` names the file in a message.
    """
    try:
        root = yaml.compose(_as_yaml(content()), Loader=yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            _check_keys(root, seen=set())
            return _entries(root, source, fields, table, report)
        if root is not None and root.tag != _NULL:
            report.mistakes.append(f"{source} must map flags to values, such as 'max-model-len: 4096'")
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        report.mistakes.append(f"cannot read {source}: {_cause(error)}")
    return []


def _as_yaml(data: bytes) -> bytes:
    """PyYAML refuses JSON that is indented with tabs, and misreads its escapes for characters such as emoji."""
    try:
        return json.dumps(json.loads(data, object_pairs_hook=distinct_members), ensure_ascii=False, indent=1).encode()
    except (json.JSONDecodeError, UnicodeDecodeError):
        return data


def _check_keys(node: yaml.Node, seen: set[yaml.Node]) -> None:
    """PyYAML would let the last of two equal keys win, so a list's forgotten dash would lose a model."""
    if node in seen or isinstance(node, yaml.ScalarNode):  # an anchor can be used many times
        return
    seen.add(node)
    earlier: dict[str, yaml.Node] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag != _MERGE and (first := earlier.setdefault(str(key.value), key)) is not key:
            lines = f"{first.start_mark.line + 1} and {key.start_mark.line + 1}"
            raise ValueError(f"lines {lines} have the same key: remove one, or begin a list's entry with -")
    for child in [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value:
        _check_keys(child, seen)


def _cause(error: Exception) -> str:
    """Without the quotation from the file, which may be of a key."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return first_line(error)
    problem = str(error.problem)
    if problem.startswith("found undefined"):
        problem = problem.partition(" '")[0]
    elif isinstance(error, ParserError | ScannerError):
        problem += ". Check the indentation up to there, and that all spaces are plain ones"
    return f"line {error.problem_mark.line + 1}: {problem}"


def _entries(
    root: yaml.MappingNode, source: str, fields: Fields, table: Table, report: Report
) -> list[tuple[str, Any]]:
    known = fields.keys() | table.keys()
    entries: list[tuple[str, Any]] = []
    spellings: dict[str, str] = {}
    for key, node in _members(root).items():
        name, dot, keys = key.lstrip("-").partition(".")
        name = name.replace("-", "_")
        if (first := spellings.setdefault(name + dot + keys, key)) != key:
            report.mistakes.append(f"{source} has both {first} and {key}: remove one")
        field = fields.get(name)
        if name not in known and name.removeprefix("no_") in known and node.tag == _BOOLEAN:
            entries.append((name.removeprefix("no_"), not _as_json(node)))
        elif name not in known:
            hint = suggestion(flag(name)[2:], [flag(each)[2:] for each in fields])
            report.mistakes.append(f"{source} has the unknown key {key}{hint}")
        elif node.tag == _NULL and not dot:
            if field and holds_keys(field):
                entries.append((name, None))
        elif name == "models":
            entries.append((name, _models(node, source, fields, table, report)))
        elif field and (is_text(field) or is_secret(field)):
            entries.append((name + dot + keys, _value(node, lambda scalar: scalar.value)))
        elif field and not is_object(field):
            entries.append((name + dot + keys, SafeConstructor().construct_object(node, deep=True)))
        else:
            entries.append((name + dot + keys, _value(node, _as_json)))
    return entries


def _models(node: yaml.Node, source: str, fields: Fields, table: Table, report: Report) -> list[object]:
    """Each is a model, or a map of flags."""
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [None]
    if not all(isinstance(item, yaml.MappingNode | yaml.ScalarNode) and item.tag != _NULL for item in items):
        report.mistakes.append(f"in {source}, models must be a list whose entries begin like '- model: NAME'")
        return []
    return [
        dotted.joined(_entries(item, f"model {place} in {source}", fields, table, report), fields, report)
        if isinstance(item, yaml.MappingNode)
        else item.value
        for place, item in enumerate(items, start=1)
    ]


def _members(node: yaml.MappingNode) -> dict[str, yaml.Node]:
    SafeConstructor().flatten_mapping(node)  # merge keys
    return {str(key.value): value for key, value in node.value}


def _value(node: yaml.Node, scalar: Callable[[yaml.Node], Any]) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: _value(member, scalar) for key, member in _members(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, scalar) for item in node.value]
    return None if node.tag == _NULL else scalar(node)


def _as_json(node: yaml.Node) -> Any:
    """Numbers are JSON's: 1e6 is one, while a date or 0123 is text."""
    if node.tag == _BOOLEAN:
        return SafeConstructor().construct_object(node)
    is_quoted = getattr(node, "style", None)
    return node.value if is_quoted else dotted.json_or_text(node.value)
