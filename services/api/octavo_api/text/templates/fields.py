"""Gives each message and tool the fields that a template reads, in the form in which it reads them."""

import json
import re
import secrets
from collections.abc import Sequence

from octavo_api.text.templates.capabilities import IdScope, Json, TemplateCapabilities

_LABEL = f"Z{secrets.token_hex(12)}"  # which no user can guess
_KINDS: dict[type, str] = {str: "broken JSON", list: "a list"}  # of arguments, each of which a template may refuse


class Completed:
    """A chat with every optional field that a template may count on. `missing` names those that it lacked."""

    def __init__(self, conversation: list[Json], tools: Sequence[Json]) -> None:
        self.missing: set[str] = set()
        self._names: dict[str, str] = {}  # of each call's tool, by its id
        self.conversation = list(map(self._message, conversation))
        self.tools = list(map(self._tool, tools))

    def _filled(self, kind: str, defaults: Json, given: Json) -> Json:
        self.missing.update(f"{kind}.{name}" for name in defaults if name not in given)
        return defaults | given

    def _message(self, message: Json) -> Json:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(self._call, message["tool_calls"]))}
        if message["role"] != "tool":
            return message
        name = self._names.get(str(message.get("tool_call_id")), "")
        return self._filled("result", {"name": name, "tool_call_id": "0" * 9}, message)

    def _call(self, call: Json) -> Json:
        function = call["function"]
        self._names[str(call.get("id"))] = function["name"]
        if not isinstance(arguments := function["arguments"], dict):
            self.missing.add(f"an object in place of {_KINDS.get(type(arguments), 'a scalar')}")
            function = function | {"arguments": {"arguments": arguments}}
        return self._filled("call", {"type": "function"}, call) | {"function": function}

    def _tool(self, tool: Json) -> Json:
        function = self._filled("tool", {"description": ""}, tool["function"])
        parameters: Json = {"type": "object", "properties": {}, "required": []}
        if "parameters" in function:
            parameters = self._filled("parameters", parameters, function["parameters"])
        else:
            self.missing.add("tool.parameters")
        if isinstance(properties := parameters["properties"], dict):
            parameters["properties"] = {name: self._property(schema) for name, schema in properties.items()}
        return tool | {"function": function | {"parameters": parameters}}

    def _property(self, schema: object) -> Json:
        defaults: Json = {"type": "string", "description": ""}
        if not isinstance(schema, dict):
            self.missing.add("an object as a property's schema")
            return defaults
        if schema.get("type") == "object":
            defaults["additionalProperties"] = "properties" not in schema
        return self._filled("property", defaults, schema)


def in_its_shapes(conversation: list[Json], capabilities: TemplateCapabilities) -> list[Json]:
    """The last step before the template."""
    if capabilities.needs_thoughts:
        conversation = [_with_a_thought(message) for message in conversation]
    if capabilities.takes_json_text:
        conversation = [_with_json_text(message) for message in conversation]
    if capabilities.named_ids:
        conversation = _with_names_in_ids(conversation, capabilities.named_ids)
    if capabilities.takes_parts:
        conversation = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in conversation]
    return conversation


def _with_a_thought(message: Json) -> Json:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def _with_json_text(message: Json) -> Json:
    def as_text(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def named_id(call: Json, index: int) -> str:
    return f"functions.{call['function']['name']}:{index}"


def _with_names_in_ids(conversation: list[Json], scope: IdScope) -> list[Json]:
    new_ids: dict[str, str] = {}
    renamed = []
    for message in conversation:
        calls: list[Json] = []
        for call in message.get("tool_calls", ()):
            new_id = named_id(call, index=len(new_ids if scope == "chat" else calls))
            new_ids[str(call["id"])] = new_id
            calls.append(call | {"id": new_id})
        changes: Json = {"tool_calls": calls} if calls else {}
        if call_id := new_ids.get(str(message.get("tool_call_id"))):
            changes["tool_call_id"] = call_id
        renamed.append(message | changes)
    return renamed


def without_texts_beside_calls(conversation: list[Json]) -> tuple[list[Json], list[str]]:
    """Also those texts. A label in the first call's name stands for each, until `with_texts_before_calls`.

    Gemma 4's template writes such a text after the results and then ends the turn, so the model would go on outside
    any turn.
    """
    texts: list[str] = []

    def labelled(message: Json) -> Json:
        # In Gemma's own form, a message also holds the results, and its text is what follows them.
        if not (message["content"] and "tool_calls" in message) or "tool_responses" in message:
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{_LABEL}{len(texts)}Z{first['function']['name']}"}
        texts.append(message["content"])
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    return list(map(labelled, conversation)), texts


def with_texts_before_calls(prompt: str, texts: list[str], opening: str) -> str:
    """Where the model wrote them. `opening` is what comes before a call's name."""
    labels = re.compile(rf"({re.escape(opening)})?{_LABEL}(\d+)Z")
    return labels.sub(lambda match: texts[int(match[2])] + opening if match[1] else "", prompt)
