"""From a message as OpenAI's clients send it to the form that templates expect."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from octavo_api.errors import InvalidRequestError
from octavo_api.text.templates import image_parts
from octavo_api.text.templates.capabilities import Json, TemplateCapabilities

Message = Mapping[str, Any]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys


def normalized(message: Message, capabilities: TemplateCapabilities) -> Json:
    """A copy, whose content is a string and whose calls' arguments are objects."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str):
        raise InvalidRequestError("messages", "each must be an object with a role")
    if message.get("content") is None and role not in ("assistant", "function"):
        raise InvalidRequestError("messages", f"a {role} message has no content")
    fields = {name: value for name, value in message.items() if value is not None}
    if role == "developer" and not capabilities.takes_developer:
        fields["role"] = "system"
    if role == "function":  # this and `function_call` are OpenAI's older form, in which only names make pairs
        fields["role"] = "tool"
    if (function := fields.pop("function_call", None)) and not fields.get("tool_calls"):
        fields["tool_calls"] = [{"type": "function", "function": function}]
    thought, fields["content"] = _thought_and_text(message.get("content"))
    if thought:
        fields.setdefault("reasoning", thought)
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = _with_parsed_arguments(calls)
    if capabilities.takes_short_ids:
        _shorten_call_id(fields, "tool_call_id")
        for call in fields.get("tool_calls", ()):
            _shorten_call_id(call, "id")
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])  # most templates' name for it
    return fields


def _text_of_part(part: object) -> str:
    text = part
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise InvalidRequestError("messages", f"a content part has the type {kind!r}, which is not supported")
        text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise InvalidRequestError("messages", "a text part's text must be a string")
    return text


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError("messages", "content must be a string or a list of text parts")
    runs = itertools.groupby(content, key=lambda part: part is image_parts.IMAGE_PART)
    return "".join(
        image_parts.MARK * len(list(run)) if are_images else "\n".join(map(_text_of_part, run))
        for are_images, run in runs
    )


def _thought_and_text(content: object) -> tuple[str, str]:
    """Some clients send an earlier thought as a part."""
    if not isinstance(content, list):
        return "", _text_of(content)
    thoughts = []
    others = []
    for part in content:
        if isinstance(part, dict) and part.get("type") == "thinking":
            thoughts.append(_text_of(part.get("thinking")))
        else:
            others.append(part)
    return "\n".join(thoughts), _text_of(others)


def _with_parsed_arguments(calls: object) -> list[Json]:
    """OpenAI has a call's arguments as a string, and templates expect the object."""
    if not isinstance(calls, list) or not all(map(_has_named_function, calls)):
        raise InvalidRequestError("messages", "each of tool_calls must have a function with a name")
    parsed = []
    for call in calls:
        function = call["function"]
        arguments: Any = function.get("arguments") or {}
        with contextlib.suppress(RecursionError, TypeError, ValueError):  # a model's own broken JSON comes back to it
            arguments = pydantic_core.from_json(arguments, allow_inf_nan=False)
        parsed.append(call | {"function": function | {"arguments": {} if arguments is None else arguments}})
    return parsed


def _has_named_function(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def _shorten_call_id(holder: Json, key: str) -> None:
    """To the nine letters and digits that Mistral's templates insist on. A hash keeps a call and its result paired."""
    if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", str(holder[key])):
        holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]
