"""Merges, splits and adds messages, for a template that would drop or refuse a part of a conversation."""

import itertools
from collections import deque
from collections.abc import Sequence

from octavo_api.errors import InvalidRequestError
from octavo_api.text.templates.capabilities import SYSTEM_ROLES, Json, TemplateCapabilities
from octavo_api.text.templates.tool_results import as_users_text
from octavo_api.text.tool_formats import named
from octavo_api.text.tool_formats.arguments import to_json
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.harmony import Harmony

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_FILLER = "..."  # for a turn that a template insists on, and that nobody took


def reshaped(conversation: list[Json], tools: Sequence[Json], capabilities: TemplateCapabilities) -> list[Json]:
    if tools or any("tool_calls" in message for message in conversation):
        try:
            conversation = _with_tools_spelt_out(conversation, tools, capabilities)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError("messages", f"a tool or an earlier call is not JSON: {error}") from None
    if not capabilities.takes_two_calls:
        conversation = _one_call_a_message(conversation)
    conversation = _with_roles_that_it_takes(conversation, capabilities)
    has_tools = bool(tools) and capabilities.knows_tools
    conversation = _with_turns_that_it_takes(conversation, capabilities, has_tools)
    if isinstance(capabilities.tool_format, Harmony):
        conversation = list(map(_with_harmonys_thought, conversation))
    return conversation


def _joined(messages: Sequence[Json], role: str) -> Json:
    return messages[0] | {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def _with_roles_that_it_takes(conversation: list[Json], capabilities: TemplateCapabilities) -> list[Json]:
    """A late system message becomes a user's, since moving it to the front would spoil the prefix cache."""
    head = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, conversation))
    rest = conversation[len(head) :]
    if len(head) > 1 and not capabilities.takes_two_systems:
        head = [_joined(head, role="system")]
    if not capabilities.takes_late_system:
        rest = [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in rest]
    if head and not capabilities.takes_system:
        head = [_joined(head, role="user")]
    if capabilities.takes_two_users:
        return head + rest
    merged: list[Json] = []
    for is_user, run in itertools.groupby(head + rest, key=lambda message: message["role"] == "user"):
        messages = list(run)
        merged += [_joined(messages, role="user")] if is_user else messages
    return merged


def _with_a_user_first(conversation: list[Json], capabilities: TemplateCapabilities, has_tools: bool) -> list[Json]:
    """After the system's messages. A history that was trimmed can begin anywhere, and have no user's turn left."""
    roles = [message["role"] for message in conversation]
    start = next((index for index, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    first = roles[start] if start < len(roles) else None
    if capabilities.takes_answer_first:
        is_needed = first != "user" and has_tools and not capabilities.takes_call_first
    else:
        is_needed = first in ("assistant", "tool")
    if not is_needed and ("user" in roles or capabilities.takes_no_user):
        return conversation
    return [*conversation[:start], {"role": "user", "content": _FILLER}, *conversation[start:]]


def _with_turns_that_it_takes(
    conversation: list[Json], capabilities: TemplateCapabilities, has_tools: bool
) -> list[Json]:
    """For templates that want the user and the assistant to alternate, and each to say something."""
    if not capabilities.takes_two_answers:
        conversation = _with_answers_merged(conversation)
    conversation = _with_a_user_first(conversation, capabilities, has_tools)
    messages: list[Json] = []
    is_in_tool_loop = False
    for index, message in enumerate(conversation, start=1):
        role = message["role"]
        if role == "user" and is_in_tool_loop and not capabilities.takes_user_after_result:
            messages.append({"role": "assistant", "content": _FILLER})
        elif role not in ("assistant", "tool") and is_in_tool_loop and capabilities.leaves_turn_open:
            messages.append({"role": "assistant", "content": ""})
        is_in_tool_loop = _is_result(message) or "tool_calls" in message
        is_empty_answer = role == "assistant" and not (message["content"] or is_in_tool_loop)
        may_be_continued = index == len(conversation)
        if is_empty_answer and not (capabilities.takes_empty_answer or may_be_continued):
            message = message | {"content": _FILLER}
        messages.append(message)
    return messages


def _with_answers_merged(conversation: list[Json]) -> list[Json]:
    """An assistant's text joins its next message."""
    runs: list[list[Json]] = []
    for message in conversation:
        previous = runs[-1][-1] if runs else {}
        if message["role"] == previous.get("role") == "assistant" and "tool_calls" not in previous:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


def _with_harmonys_thought(message: Json) -> Json:
    """Beside a call, its template takes a thought or a text, refuses both, and writes either as the analysis."""
    thought = next((message[name] for name in _THOUGHT_FIELDS if message.get(name)), "")
    if not thought:
        return message
    if not ("tool_calls" in message and message["content"]):
        return {"thinking": thought} | message
    fields = {name: value for name, value in message.items() if name not in _THOUGHT_FIELDS}
    return fields | {"content": f"{thought}\n\n{message['content']}"}


def _is_result(message: Json) -> bool:
    return bool(message["role"] == "tool")


def _with_tools_spelt_out(
    conversation: list[Json], tools: Sequence[Json], capabilities: TemplateCapabilities
) -> list[Json]:
    """Whatever the template has no place for goes into the messages' own text: calls, their results, or the tools."""
    tool_format = capabilities.tool_format if isinstance(capabilities.tool_format, FramedFormat) else named.HERMES
    messages: list[Json] = []
    for are_results, run in itertools.groupby(conversation, key=_is_result):
        if are_results and not capabilities.writes_results:
            messages.append(as_users_text(list(run)))
        else:
            messages += (
                run if capabilities.writes_calls else (_with_calls_in_content(each, tool_format) for each in run)
            )
    if tools and not capabilities.knows_tools:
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


def _with_calls_in_content(message: Json, tool_format: FramedFormat) -> Json:
    fields = message.copy()
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in fields.pop("tool_calls", ())]
    lines = [message["content"], tool_format.written(calls) if calls else ""]
    return fields | {"content": "\n".join(filter(None, lines))}


def _message_for(call: Json) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _one_call_a_message(conversation: list[Json]) -> list[Json]:
    """For templates that refuse or drop a second, as Llama 3.1's and gpt-oss's. Each comes just before its result."""
    messages: list[Json] = []
    postponed: deque[Json] = deque()  # calls that were taken out of their message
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
