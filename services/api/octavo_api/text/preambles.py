"""Puts an assistant's text before its calls, as the model wrote it, for a template that would put it elsewhere.

Gemma 4's writes it after the results and then ends the turn, so the model would go on outside any turn.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from octavo_api.text.template_habits import Conversation

_LABEL = f"Z{secrets.token_hex(12)}"


def rendered(conversation: Conversation, render: Callable[[Conversation], str], opening: str) -> str:
    """The template gets no such text, but a label in the first call's name. `opening` comes before that name."""
    texts: list[str] = []

    def labelled(message: dict[str, Any]) -> dict[str, Any]:
        # In Gemma's own form, a message also holds the results, and its text is what follows them.
        if not (message["content"] and "tool_calls" in message) or "tool_responses" in message:
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{_LABEL}{len(texts)}Z{first['function']['name']}"}
        texts.append(message["content"])
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    prompt = render(list(map(labelled, conversation)))
    labels = re.compile(rf"({re.escape(opening)})?{_LABEL}(\d+)Z")
    return labels.sub(lambda match: texts[int(match[2])] + opening if match[1] else "", prompt)
