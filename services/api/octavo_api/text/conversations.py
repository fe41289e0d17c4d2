"""Reshapes a conversation for a template that would drop or refuse a part of it."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from octavo_api.text.formats import named
from octavo_api.text.formats.arguments import to_json
from octavo_api.text.formats.framed import FramedFormat
from octavo_api.text.pairing import as_users_text
from octavo_api.text.template_habits import Conversation, Habits

_SYSTEM_ROLES = ("system", "developer")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_FILLER = "..."  # for a turn that a template insists on, and that nobody took


def _joined(messages: Sequence[dict[str, Any]], role: str) -> dict[str, Any]:
    return messages[0] | {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def with_roles_that_it_takes(conversation: Conversation, habits: Habits) -> Conversation:
    """A late system message becomes a user's, since moving it to the front would spoil the prefix cache."""
    head = list(itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, conversation))
    rest = conversation[len(head) :]
    if len(head) > 1 and not habits.takes_two_systems:
        head = [_joined(head, role="system")]
    if not habits.takes_late_system:
        rest = [each | {"role": "user"} if each["role"] in _SYSTEM_ROLES else each for each in rest]
    if head and not habits.takes_system:
        head = [_joined(head, role="user")]
    if habits.takes_two_users:
        return head + rest
    merged: Conversation = []
    for is_user, run in itertools.groupby(head + rest, key=lambda message: message["role"] == "user"):
        messages = list(run)
        merged += [_joined(messages, role="user")] if is_user else messages
    return merged


def _with_a_user_first(conversation: Conversation, habits: Habits, has_tools: bool) -> Conversation:
    """After the system's messages. A history that was trimmed can begin anywhere, and have no user's turn left."""
    roles = [message["role"] for message in conversation]
    start = next((index for index, role in enumerate(roles) if role not in _SYSTEM_ROLES), len(roles))
    first = roles[start] if start < len(roles) else None
    if habits.takes_answer_first:
        is_needed = first != "user" and has_tools and not habits.takes_call_first
    else:
        is_needed = first in ("assistant", "tool")
    if not is_needed and ("user" in roles or habits.takes_no_user):
        return conversation
    return [*conversation[:start], {"role": "user", "content": _FILLER}, *conversation[start:]]


def with_turns_that_it_takes(conversation: Conversation, habits: Habits, has_tools: bool) -> Conversation:
    """For templates that want the user and the assistant to alternate, and each to say something."""
    if not habits.takes_two_answers:
        conversation = _with_answers_merged(conversation)
    conversation = _with_a_user_first(conversation, habits, has_tools)
    messages: Conversation = []
    is_in_tool_loop = False
    for index, message in enumerate(conversation, start=1):
        role = message["role"]
        if role == "user" and is_in_tool_loop and not habits.takes_user_after_result:
            messages.append({"role": "assistant", "content": _FILLER})
        elif role not in ("assistant", "tool") and is_in_tool_loop and habits.leaves_turn_open:
            messages.append({"role": "assistant", "content": ""})
        is_in_tool_loop = _is_result(message) or "tool_calls" in message
        is_empty_answer = role == "assistant" and not (message["content"] or is_in_tool_loop)
        may_be_continued = index == len(conversation)
        if is_empty_answer and not (habits.takes_empty_answer or may_be_continued):
            message = message | {"content": _FILLER}
        messages.append(message)
    return messages


def _with_answers_merged(conversation: Conversation) -> Conversation:
    """An assistant's text joins its next message."""
    runs: list[Conversation] = []
    for message in conversation:
        previous = runs[-1][-1] if runs else {}
        if message["role"] == previous.get("role") == "assistant" and "tool_calls" not in previous:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


def with_harmonys_thought(message: dict[str, Any]) -> dict[str, Any]:
    """Beside a call, its template takes a thought or a text, refuses both, and writes either as the analysis."""
    thought = next((message[name] for name in _THOUGHT_FIELDS if message.get(name)), "")
    if not thought:
        return message
    if not ("tool_calls" in message and message["content"]):
        return {"thinking": thought} | message
    fields = {name: value for name, value in message.items() if name not in _THOUGHT_FIELDS}
    return fields | {"content": f"{thought}\n\n{message['content']}"}


def _is_result(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool")


def with_tools_spelt_out(conversation: Conversation, tools: Sequence[dict[str, Any]], habits: Habits) -> Conversation:
    """Whatever the template has no place for goes into the messages' own text: calls, their results, or the tools."""
    tool_format = habits.tool_format if isinstance(habits.tool_format, FramedFormat) else named.HERMES
    messages: Conversation = []
    for are_results, run in itertools.groupby(conversation, key=_is_result):
        if are_results and not habits.writes_results:
            messages.append(as_users_text(list(run)))
        else:
            messages += run if habits.writes_calls else (_with_calls_in_content(each, tool_format) for each in run)
    if tools and not habits.knows_tools:
        example = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
        if tool_format is not named.HERMES:
            example = tool_format.written([("NAME", {"KEY": "VALUE"})])
        lines = [
            "You can use these tools:",
            *(to_json(tool["function"]) for tool in tools),
            f"To use one, write {example} and wait for its result.",
        ]
        offer = "\n".join(lines)
        first = messages[0]  # not a message of its own, since some templates refuse a system role
        parts = (first["content"], offer) if first["role"] == "system" else (offer, first["content"])
        messages[0] = first | {"content": "\n\n".join(parts)}
    return messages


def _with_calls_in_content(message: dict[str, Any], tool_format: FramedFormat) -> dict[str, Any]:
    fields = message.copy()
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in fields.pop("tool_calls", ())]
    lines = [message["content"], tool_format.written(calls) if calls else ""]
    return fields | {"content": "\n".join(filter(None, lines))}


def completed(conversation: Conversation, tools: Sequence[dict[str, Any]]) -> tuple[Conversation, list[dict[str, Any]]]:
    """With every field that a template may count on, and with an object for arguments that were cut off."""
    names: dict[str, str] = {}

    def whole_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = (
            function["arguments"] if isinstance(function["arguments"], dict) else {"arguments": function["arguments"]}
        )
        names[str(call.get("id"))] = function["name"]
        return {"type": "function"} | call | {"function": function | {"arguments": arguments}}

    def whole_property(schema: dict[str, Any]) -> dict[str, Any]:
        of_objects = {"additionalProperties": "properties" not in schema} if schema.get("type") == "object" else {}
        return {"type": "string", "description": ""} | of_objects | schema

    def whole_tool(tool: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, "required": []} | tool["function"].get("parameters", {})
        if isinstance(properties := parameters["properties"], dict):
            parameters["properties"] = {
                key: whole_property(each if isinstance(each, dict) else {}) for key, each in properties.items()
            }
        return tool | {"function": {"description": ""} | tool["function"] | {"parameters": parameters}}

    messages = []
    for message in conversation:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(whole_call, message["tool_calls"]))}
        elif _is_result(message):
            message = {"name": names.get(str(message.get("tool_call_id")), ""), "tool_call_id": "0" * 9} | message
        messages.append(message)
    return messages, list(map(whole_tool, tools))


def _message_for(call: dict[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def one_call_a_message(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For templates that refuse or drop a second, as Llama 3.1's and gpt-oss's. Each comes just before its result."""
    messages: list[dict[str, Any]] = []
    postponed: deque[dict[str, Any]] = deque()  # calls that were taken out of their message
    for message in conversation:
        if not _is_result(message):  # any that are left have no result
            messages += map(_message_for, postponed)
            postponed.clear()
        elif postponed and _is_result(messages[-1]):
            messages.append(_message_for(postponed.popleft()))
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls[:1]}
            postponed = deque(calls[1:])
        messages.append(message)
    return [*messages, *map(_message_for, postponed)]
