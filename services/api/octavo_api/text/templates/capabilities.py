"""What a chat template can take, and what it teaches of its model. `probing.py` finds that out, once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from octavo_api.text.parsers.reasoning import Marks
from octavo_api.text.tool_formats import named
from octavo_api.text.tool_formats.base import ToolFormat

Json = dict[str, Any]
# What the INDEX in an id such as `functions.NAME:INDEX` counts: the calls of the whole chat, or of one message.
IdScope = Literal["chat", "message"]

SYSTEM_ROLES = ("system", "developer")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # all vendors' levels


@dataclass(frozen=True)
class TemplateCapabilities:
    takes_parts: bool = False  # a template for images may read only lists of parts, and silently drop a string
    needs_thoughts: bool = False  # it refuses an answer with no field for one
    takes_system: bool = True
    takes_developer: bool = False
    takes_two_systems: bool = True
    takes_late_system: bool = True
    takes_two_users: bool = True
    takes_two_answers: bool = True
    takes_answer_first: bool = True
    takes_call_first: bool = True  # Llama 3.1's puts the tools in the first message, and takes that for a user's
    takes_no_user: bool = True
    takes_empty_answer: bool = True
    takes_user_after_result: bool = True
    leaves_turn_open: bool = False  # after results, which it writes within the assistant's turn, until an answer comes
    knows_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    takes_json_text: bool = False  # a call's arguments as a string, and not as an object
    takes_two_calls: bool = True  # in one message
    call_opening: str = ""  # only if it writes the text beside calls after their results, or in their place
    takes_lone_results: bool = True  # which follow no call
    named_ids: IdScope | None = None  # for a template whose ids must be `functions.NAME:INDEX`, as Kimi's
    takes_short_ids: bool = False  # of nine letters and digits, as Mistral's insist on
    tool_format: ToolFormat | None = named.HERMES  # None if the model has one that we cannot read
    marks: Marks | None = None  # around a thought
    end_tokens: tuple[str, ...] = ()  # with which its format ends an output, whatever the model's files list
    reasoning_efforts: tuple[str, ...] = REASONING_EFFORTS  # those that it knows
    required_fields: frozenset[str] = frozenset()  # optional ones without which it fails, such as `tool.description`
    texts_with_image: Mapping[str, str] = field(default_factory=dict)  # what it writes if a role has one image part

    def writes_image(self, role: str, placeholder: str) -> bool:
        """Whether it has a place for an image in such a message. Few have one in a tool's result."""
        text = self.texts_with_image.get(role, self.texts_with_image.get("user", ""))
        return text.count(placeholder) == 1

    def nearest_effort(self, effort: object) -> object:
        """The higher of two that are as near. What is no level at all is left for the template to judge."""
        known = self.reasoning_efforts
        if effort not in REASONING_EFFORTS or effort in known or not known:
            return effort
        place = REASONING_EFFORTS.index(str(effort))
        thinking = [level for level in known if level != "none"] or known  # a little thought is not none
        return min(reversed(thinking), key=lambda level: abs(REASONING_EFFORTS.index(level) - place))
