"""Which parts of a chat may spell control tokens. All others pass through the template under aliases."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from octavo_api.errors import InvalidRequestError
from octavo_api.text.control_tokens import ControlTokens
from octavo_api.text.parsers.reasoning import Marks
from octavo_api.text.template_habits import Conversation

_TRUSTED_ROLES = ("system", "developer")


class Inputs(NamedTuple):
    """What a request gives a template."""

    conversation: Conversation
    tools: Sequence[dict[str, Any]]
    variables: Mapping[str, Any]


def hidden(inputs: Inputs, control_tokens: ControlTokens, marks: Marks | None, has_prefill: bool) -> Inputs:
    """`marks` stay around a thought in an assistant's text, since templates look for them to drop or to move it."""
    last = len(inputs.conversation) - 1
    contents = [
        _pieces(message, marks, is_prefill=has_prefill and index == last)
        for index, message in enumerate(inputs.conversation)
    ]
    fields = [message | {"content": ""} for message in inputs.conversation]
    untrusted = [pieces[::2] for pieces in contents]
    try:  # all at once, since one limit counts them all
        fields, untrusted, tools, variables = control_tokens.hide([fields, untrusted, inputs.tools, inputs.variables])
    except RecursionError:
        raise InvalidRequestError("messages", "they or the tools are nested too deeply") from None
    for message, pieces, texts in zip(fields, contents, untrusted, strict=True):
        pieces[::2] = texts
        message["content"] = "".join(pieces)
    return Inputs(conversation=fields, tools=tools, variables=variables)


def _pieces(message: dict[str, Any], marks: Marks | None, is_prefill: bool) -> list[str]:
    """Of its content. The odd ones are trusted."""
    content: str = message["content"]
    is_assistant = message["role"] == "assistant"
    if message["role"] in _TRUSTED_ROLES or (is_assistant and is_prefill):
        return ["", content]
    if not (is_assistant and marks) or message.get("reasoning_content"):
        return [content]
    opening = re.match(rf"\s*{re.escape(marks.open)}", content)  # a prompt may have had it in the answer's place
    start = opening.end() if opening else 0
    return ["", content[:start], *content[start:].partition(marks.close)]
