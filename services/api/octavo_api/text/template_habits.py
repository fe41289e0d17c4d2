"""What a chat template can take and what it teaches, found by trying it."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from octavo_api.text.efforts import LEVELS
from octavo_api.text.formats import harmony, learning, named
from octavo_api.text.formats.base import ToolFormat
from octavo_api.text.formats.framed import FramedFormat
from octavo_api.text.parsers.reader import TAG
from octavo_api.text.parsers.reasoning import THINK, Marks

log = logging.getLogger(__name__)

Conversation = list[dict[str, Any]]
# From messages, tools and variables to the template's text; nothing if it refuses them.
Try = Callable[..., str]
# What the INDEX in an id such as `functions.NAME:INDEX` counts: the calls of the whole chat, or of one message.
IdScope = Literal["chat", "message"]
# FireFunction's template writes the tools from a text of JSON, in `functions`, and the date from `datetime`.
OWN_VARIABLE_FOR_TOOLS = r"(?:{{-?|[+~])\s*functions\s*(?:-?[}%]}|[+~])"
_ANSWER = {"role": "assistant", "content": "probe answer"}


@dataclass(frozen=True)
class Habits:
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
    opening_after_preamble: str = (
        ""  # of calls, if it writes the text beside them after their results or in their place
    )
    takes_lone_results: bool = True  # which follow no call
    named_ids: IdScope | None = None  # for a template whose ids must be `functions.NAME:INDEX`, as Kimi's
    takes_short_ids: bool = False  # of nine letters and digits, as Mistral's insist on
    tool_format: ToolFormat | None = named.HERMES  # None if the model has one that we cannot read
    marks: Marks | None = None  # around a thought
    end_tokens: tuple[str, ...] = ()  # with which its format ends an output, whatever the model's files list
    efforts: tuple[str, ...] = LEVELS  # the values of `reasoning_effort` that it knows, from the lowest

    def in_its_shapes(self, conversation: Conversation) -> Conversation:
        """The last step before the template."""
        if self.needs_thoughts:
            conversation = [_with_a_thought(message) for message in conversation]
        if self.takes_json_text:
            conversation = [_with_json_text(message) for message in conversation]
        if self.named_ids:
            conversation = _with_names_in_ids(conversation, self.named_ids)
        if self.takes_parts:
            conversation = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in conversation]
        return conversation


def find_habits(attempt: Try, source: str, tool_parser: str | None, reasoning_parser: str | None) -> Habits:
    def shows(*roles: str, habits: Habits) -> bool:
        conversation = [{"role": role, "content": f"turn {turn}"} for turn, role in enumerate(roles)]
        rendered = attempt(habits.in_its_shapes(conversation))
        return all(message["content"] in rendered for message in conversation)

    turns = ("user", "assistant", "user")
    candidates = (Habits(), Habits(takes_parts=True), Habits(needs_thoughts=True))
    shapes = next((habits for habits in candidates if shows(*turns, habits=habits)), Habits())
    knows_tools = bool(re.search(rf"{{[{{%][^}}]*\btools\b|{OWN_VARIABLE_FOR_TOOLS}", source))

    def render(conversation: Conversation, habits: Habits, **variables: object) -> str:
        return attempt(habits.in_its_shapes(conversation), tools=learning.TOOLS, **variables)

    marks = harmony.MARKS if harmony.SIGN in source else learning.learn_marks(partial(render, habits=shapes), source)
    learnt = None
    for habits in (shapes, replace(shapes, takes_json_text=True), replace(shapes, named_ids="chat")):
        if learnt := learning.learn_format(partial(render, habits=habits), marks, source):
            shapes = habits
            break
    result = _result(0)
    after_question = learning.after_question(render([learning.QUESTION, learning.calling(1), result], shapes))
    with_two_calls = render([learning.QUESTION, learning.calling(2), _result(0), _result(1)], shapes)
    fits = partial(learning.fits, render=partial(render, habits=shapes), marks=marks)
    tool_format = _choose_format(learnt, source, fits, knows_tools=knows_tools, name=tool_parser)
    if reasoning_parser:
        marks = None if reasoning_parser == "none" else marks or THINK
    is_a_guide = shows(*turns, habits=shapes)

    def takes(*roles: str) -> bool:
        return not is_a_guide or shows(*roles, habits=shapes)

    end_tokens = learning.learn_call_ends(partial(render, habits=shapes), learnt, result) if learnt else ()
    if isinstance(tool_format, harmony.Harmony):
        end_tokens = harmony.END_TOKENS
    opening = learnt.opening if isinstance(learnt, FramedFormat) else ""
    question = learning.QUESTION
    with_empty_answer = attempt(shapes.in_its_shapes([question, {"role": "assistant", "content": ""}, question]))
    with_user_after_result = render([question, learning.calling(1), result, question], shapes)
    with_call_first = render([learning.calling(1), result, _ANSWER, question], shapes)
    return replace(
        shapes,
        takes_system=takes("system", "user"),
        takes_developer=bool(re.search("""["']developer["']""", source)) and takes("developer", "user"),
        takes_two_systems=takes("system", "system", "user"),
        takes_late_system=takes("user", "assistant", "system", "user"),
        takes_two_users=takes("user", "user"),
        takes_two_answers=takes("user", "assistant", "assistant", "user") and _opens_each_answer(attempt, shapes),
        takes_answer_first=takes("assistant", "user"),
        takes_call_first=learning.TEXT_VALUE not in after_question or learning.TEXT_VALUE in with_call_first,
        takes_no_user=takes("system") or not takes("system", "user"),
        takes_empty_answer=not is_a_guide or bool(with_empty_answer),
        takes_user_after_result=not after_question or bool(with_user_after_result),
        leaves_turn_open=_leaves_turn_open(partial(render, habits=shapes)),
        knows_tools=knows_tools,
        writes_calls=knows_tools and ("tool_calls" in source or not is_a_guide),
        writes_results=knows_tools and (not (is_a_guide and after_question) or result["content"] in after_question),
        takes_two_calls=_has_both_calls(with_two_calls, after_one=after_question),
        opening_after_preamble=opening if _misplaces_preambles(partial(render, habits=shapes)) else "",
        takes_lone_results=takes("user", "tool"),
        named_ids=shapes.named_ids or _own_ids(partial(render, habits=shapes)),
        takes_short_ids="[TOOL_CALLS]" in (source + (tool_format.literals if tool_format else "")),
        tool_format=tool_format,
        marks=marks,
        end_tokens=end_tokens,
        efforts=_known_efforts(partial(attempt, shapes.in_its_shapes([question])), source),
    )


def _known_efforts(attempt: Try, source: str) -> tuple[str, ...]:
    if "reasoning_effort" not in source:
        return LEVELS
    if harmony.SIGN in source:  # its template writes any word into the prompt
        return harmony.EFFORTS
    return tuple(
        level
        for level in LEVELS
        if attempt(reasoning_effort=level, enable_thinking=level != "none", add_generation_prompt=True)
    )


def _result(index: int) -> dict[str, Any]:
    """Of one of the known calls."""
    call = learning.calling(2)["tool_calls"][index]
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "probe result"}


def _has_both_calls(rendered: str, after_one: str) -> bool:
    """`after_one` is the text for a single call. It lacks the arguments if the template writes no calls at all."""
    value = learning.TEXT_VALUE
    return bool(rendered) and learning.after_question(rendered).count(value) >= 2 * after_one.count(value)


def _opens_each_answer(attempt: Try, shapes: Habits) -> bool:
    """Gemma 4's template ends the turn after one answer, and writes a second outside any turn."""
    question, answer = learning.QUESTION, _ANSWER

    def after_answer(*following: dict[str, Any]) -> str:
        text = attempt(shapes.in_its_shapes([question, answer, *following, question]))
        return text.partition(answer["content"])[2].partition("probe")[0]

    asked = shapes.in_its_shapes([question])
    has_header = attempt(asked, add_generation_prompt=True) != attempt(asked)
    between_answers = after_answer(answer)
    return not (has_header and TAG.search(between_answers) and after_answer().startswith(between_answers))


def _leaves_turn_open(render: learning.Render) -> bool:
    """Whether the tag that ends both a question and an answer is missing between a call and the next question."""
    question = learning.QUESTION
    header, _, after_answer = learning.after_question(render([question, _ANSWER])).partition(_ANSWER["content"])
    end = TAG.match(header.lstrip())
    after_call = render([question, learning.calling(1), _result(0), question]).partition(learning.TEXT_VALUE)[2]
    between, found, _ = after_call.partition(question["content"])
    return bool(end and found and end[0] in after_answer and end[0] not in between)


def _misplaces_preambles(render: learning.Render) -> bool:
    preamble = "probe preamble"
    text = learning.after_question(render([learning.QUESTION, learning.calling(1) | {"content": preamble}, _result(0)]))
    return preamble in text and (
        learning.TEXT_VALUE not in text or preamble in text.partition(_result(0)["content"])[2]
    )


def _own_ids(render: learning.Render) -> IdScope | None:
    """A template may make up its own id for a call, and yet write the client's for the result."""
    first, second = learning.calling(2)["tool_calls"]
    turns = [learning.calling(1) | {"tool_calls": [call]} for call in (first, second)]
    text = learning.after_question(render([learning.QUESTION, turns[0], _result(0), turns[1], _result(1)]))
    if text.count(second["id"]) != 1:
        return None
    scopes: dict[int, IdScope] = {0: "message", 1: "chat"}
    return next((scope for index, scope in scopes.items() if _named_id(second, index) in text), None)


def _choose_format(
    learnt: learning.Learnt | None,
    source: str,
    fits: Callable[[FramedFormat], bool],
    knows_tools: bool,
    name: str | None,
) -> ToolFormat | None:
    """A name decides only against a template that shows nothing, or another trigger: the template knows the details."""
    given = named.BY_NAME.get(name or "")
    if given and not (learnt and isinstance(given, FramedFormat) and given.trigger == learnt.trigger):
        return given
    if harmony.SIGN in source:
        return harmony.Harmony()
    if learnt or not knows_tools:
        return learnt or named.HERMES
    found = next((each for sign, each in named.BY_SIGN.items() if sign in source and fits(each)), None)
    if found is None:
        log.warning(
            "the chat template's tool format is not known, so tool_choice auto is refused (see --tool-call-parser)"
        )
    return found


def _with_a_thought(message: dict[str, Any]) -> dict[str, Any]:
    return {"reasoning_content": ""} | message if message["role"] == "assistant" else message


def _with_json_text(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def _named_id(call: dict[str, Any], index: int) -> str:
    return f"functions.{call['function']['name']}:{index}"


def _with_names_in_ids(conversation: Conversation, scope: IdScope) -> Conversation:
    new_ids: dict[str, str] = {}
    renamed = []
    for message in conversation:
        calls: list[dict[str, Any]] = []
        for call in message.get("tool_calls", ()):
            named_id = _named_id(call, index=len(new_ids if scope == "chat" else calls))
            new_ids[str(call["id"])] = named_id
            calls.append(call | {"id": named_id})
        changes: dict[str, Any] = {"tool_calls": calls} if calls else {}
        if new_id := new_ids.get(str(message.get("tool_call_id"))):
            changes["tool_call_id"] = new_id
        renamed.append(message | changes)
    return renamed
