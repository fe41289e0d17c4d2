"""Finds a template's capabilities at start-up, by rendering small known chats and looking at what it writes."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from octavo_api.text.parsers.reader import TAG
from octavo_api.text.parsers.reasoning import THINK
from octavo_api.text.templates import fields
from octavo_api.text.templates.capabilities import REASONING_EFFORTS, IdScope, Json, TemplateCapabilities
from octavo_api.text.tool_formats import harmony, learning, named
from octavo_api.text.tool_formats.base import ToolFormat
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.learning import ANSWER, CALLS, QUESTION, RESULT, TEXT_VALUE, calling, result_of

log = logging.getLogger(__name__)

# FireFunction's template writes the tools from a text of JSON, in `functions`, and the date from `datetime`.
OWN_VARIABLE_FOR_TOOLS = r"(?:{{-?|[+~])\s*functions\s*(?:-?[}%]}|[+~])"
_TURNS = ("user", "assistant", "user")
_TOOL_LOOP = [QUESTION, calling(1), result_of(0)]
_USUAL_VARIABLES: list[Json] = [{}, *({"add_generation_prompt": True, "enable_thinking": on} for on in (True, False))]


@dataclass(frozen=True)
class Prober:
    """Each of its texts is empty if the template refuses that chat."""

    attempt: Callable[..., str]  # from messages, tools and variables to the template's text
    shapes: TemplateCapabilities  # as far as they are known

    def render(self, conversation: list[Json], **variables: object) -> str:
        return self.attempt(fields.in_its_shapes(conversation, self.shapes), **variables)

    def with_tools(self, conversation: list[Json], **variables: object) -> str:
        return self.render(conversation, tools=learning.TOOLS, **variables)

    def after_question(self, *messages: Json) -> str:
        return learning.after_question(self.with_tools([QUESTION, *messages]))

    def shows(self, *roles: str) -> bool:
        conversation = [{"role": role, "content": f"turn {turn}"} for turn, role in enumerate(roles)]
        rendered = self.render(conversation)
        return all(message["content"] in rendered for message in conversation)

    def giving(self, **shapes: Any) -> "Prober":
        return Prober(self.attempt, replace(self.shapes, **shapes))


def find_capabilities(
    attempt: Callable[..., str], source: str, tool_parser: str | None, reasoning_parser: str | None
) -> TemplateCapabilities:
    plain = Prober(attempt, TemplateCapabilities())
    candidates = (plain, plain.giving(takes_parts=True), plain.giving(needs_thoughts=True))
    prober = next((each for each in candidates if each.shows(*_TURNS)), plain)
    marks = harmony.MARKS if harmony.SIGN in source else learning.learn_marks(prober.with_tools, source)
    learnt = None
    for candidate in (prober, prober.giving(takes_json_text=True), prober.giving(named_ids="chat")):
        if learnt := learning.learn_format(candidate.with_tools, marks, source):
            prober = candidate
            break
    knows_tools = bool(re.search(rf"{{[{{%][^}}]*\btools\b|{OWN_VARIABLE_FOR_TOOLS}", source))
    prober = prober.giving(knows_tools=knows_tools, marks=marks)
    tool_format = _choose_format(prober, learnt, source, name=tool_parser)
    if reasoning_parser:
        marks = None if reasoning_parser == "none" else marks or THINK
    end_tokens = learning.learn_call_ends(prober.with_tools, learnt) if learnt else ()
    after_call = prober.after_question(calling(1), result_of(0))
    with_call_first = prober.with_tools([calling(1), result_of(0), ANSWER, QUESTION])
    shows_turns = prober.shows(*_TURNS)  # if not, its refusing another chat says nothing

    def takes(*roles: str) -> bool:
        return not shows_turns or prober.shows(*roles)

    return replace(
        prober.shapes,
        takes_system=takes("system", "user"),
        takes_developer=bool(re.search("""["']developer["']""", source)) and takes("developer", "user"),
        takes_two_systems=takes("system", "system", "user"),
        takes_late_system=takes("user", "assistant", "system", "user"),
        takes_two_users=takes("user", "user"),
        takes_two_answers=takes("user", "assistant", "assistant", "user") and _opens_each_answer(prober),
        takes_answer_first=takes("assistant", "user"),
        takes_call_first=TEXT_VALUE not in after_call or TEXT_VALUE in with_call_first,
        takes_no_user=takes("system") or not takes("system", "user"),
        takes_empty_answer=not shows_turns or bool(prober.render([QUESTION, ANSWER | {"content": ""}, QUESTION])),
        takes_user_after_result=not after_call or bool(prober.with_tools([*_TOOL_LOOP, QUESTION])),
        leaves_turn_open=_leaves_turn_open(prober),
        writes_calls=knows_tools and ("tool_calls" in source or not shows_turns),
        writes_results=knows_tools and (not (shows_turns and after_call) or RESULT in after_call),
        takes_two_calls=_writes_both_calls(prober, after_one=after_call),
        call_opening=learnt.opening if isinstance(learnt, FramedFormat) and _misplaces_text(prober) else "",
        takes_lone_results=takes("user", "tool"),
        named_ids=prober.shapes.named_ids or _own_ids(prober),
        takes_short_ids="[TOOL_CALLS]" in (source + (tool_format.literals if tool_format else "")),
        tool_format=tool_format,
        marks=marks,
        end_tokens=harmony.END_TOKENS if isinstance(tool_format, harmony.Harmony) else end_tokens,
        reasoning_efforts=_known_efforts(prober, source),
        required_fields=_required_fields(prober),
        texts_with_image=_texts_with_image(prober),
    )


def _choose_format(prober: Prober, learnt: learning.Learnt | None, source: str, name: str | None) -> ToolFormat | None:
    """A name decides only against a template that shows nothing, or another trigger: the template knows the details."""
    given = named.BY_NAME.get(name or "")
    if given and not (learnt and isinstance(given, FramedFormat) and given.trigger == learnt.trigger):
        return given
    if harmony.SIGN in source:
        return harmony.Harmony()
    if learnt or not prober.shapes.knows_tools:
        return learnt or named.HERMES
    for sign, candidate in named.BY_SIGN.items():
        if sign in source and learning.fits(candidate, prober.with_tools, prober.shapes.marks):
            return candidate
    log.warning("the chat template's tool format is not known, so tool_choice auto is refused (see --tool-call-parser)")
    return None


def _known_efforts(prober: Prober, source: str) -> tuple[str, ...]:
    if "reasoning_effort" not in source:
        return REASONING_EFFORTS
    if harmony.SIGN in source:  # its template writes any word into the prompt
        return harmony.EFFORTS
    ask = partial(prober.render, [QUESTION], add_generation_prompt=True)
    prompts = {level: ask(reasoning_effort=level, enable_thinking=level != "none") for level in REASONING_EFFORTS}
    # GLM-5's refuses no level, but writes `Max` for each that it does not know.
    written = {prompt: level for level, prompt in prompts.items() if re.search(rf"(?i)\b{level}\b", prompt)}
    return tuple(level for level, prompt in prompts.items() if prompt and written.get(prompt, level) == level)


def _writes_both_calls(prober: Prober, after_one: str) -> bool:
    """`after_one` is the text for a single call. It lacks the arguments if the template writes no calls at all."""
    rendered = prober.with_tools([QUESTION, calling(2), result_of(0), result_of(1)])
    return bool(rendered) and learning.after_question(rendered).count(TEXT_VALUE) >= 2 * after_one.count(TEXT_VALUE)


def _opens_each_answer(prober: Prober) -> bool:
    """Gemma 4's template ends the turn after one answer, and writes a second outside any turn."""

    def after_answer(*following: Json) -> str:
        text = prober.render([QUESTION, ANSWER, *following, QUESTION])
        return text.partition(ANSWER["content"])[2].partition("probe")[0]

    has_header = prober.render([QUESTION], add_generation_prompt=True) != prober.render([QUESTION])
    between_answers = after_answer(ANSWER)
    return not (has_header and TAG.search(between_answers) and after_answer().startswith(between_answers))


def _leaves_turn_open(prober: Prober) -> bool:
    """Whether the tag that ends both a question and an answer is missing between a call and the next question."""
    header, _, after_answer = prober.after_question(ANSWER).partition(ANSWER["content"])
    end = TAG.match(header.lstrip())
    after_call = prober.with_tools([*_TOOL_LOOP, QUESTION]).partition(TEXT_VALUE)[2]
    between, found, _ = after_call.partition(QUESTION["content"])
    return bool(end and found and end[0] in after_answer and end[0] not in between)


def _misplaces_text(prober: Prober) -> bool:
    """Whether it writes the text beside a call after the result, or in place of the call."""
    beside = "probe preamble"
    text = prober.after_question(calling(1) | {"content": beside}, result_of(0))
    return beside in text and (TEXT_VALUE not in text or beside in text.partition(RESULT)[2])


def _own_ids(prober: Prober) -> IdScope | None:
    """A template may make up its own id for a call, and yet write the client's for the result."""
    second = CALLS[1]
    text = prober.after_question(calling(1), result_of(0), calling(1) | {"tool_calls": [second]}, result_of(1))
    if text.count(second["id"]) != 1:
        return None
    scopes: dict[int, IdScope] = {0: "message", 1: "chat"}
    return next((scope for index, scope in scopes.items() if fields.named_id(second, index) in text), None)


def _required_fields(prober: Prober) -> frozenset[str]:
    """Those for want of which it refuses a chat that it would take with them."""
    required: set[str] = set()
    for (conversation, function), variables in itertools.product(_chats_that_lack_one_field(), _USUAL_VARIABLES):
        tools = [{"type": "function", "function": function}]
        whole = fields.Completed(conversation, tools)
        is_refused = not prober.render(conversation, tools=tools, **variables)
        if is_refused and prober.render(whole.conversation, tools=whole.tools, **variables):
            required |= whole.missing
    return frozenset(required)


def _chats_that_lack_one_field() -> Iterator[tuple[list[Json], Json]]:
    """Each with the function of its one tool."""

    def without(whole: Json, name: str) -> Json:
        return {key: value for key, value in whole.items() if key != name}

    call = CALLS[0]
    function = learning.FUNCTIONS[0]
    parameters = function["parameters"]
    odd_calls = [call | {"function": call["function"] | {"arguments": each}} for each in ("{", [1], 1)]
    for each in (without(call, "type"), *odd_calls):
        yield [QUESTION, calling(1) | {"tool_calls": [each]}, result_of(0)], function
    for name in ("name", "tool_call_id"):
        yield [QUESTION, calling(1), without(result_of(0), name)], function
    for name in ("description", "parameters"):
        yield [QUESTION], without(function, name)
    for name in parameters:
        yield [QUESTION], function | {"parameters": without(parameters, name)}
    undescribed = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}, {"type": "object"}]
    for schema in (True, *undescribed, {"description": "d"}, {"type": "object", "description": "d"}):
        yield [QUESTION], function | {"parameters": parameters | {"properties": {"key": schema}}}


def _texts_with_image(prober: Prober) -> dict[str, str]:
    def text(conversation: list[Json], index: int, **variables: object) -> str:
        shaped = list(fields.in_its_shapes(conversation, prober.shapes))
        shaped[index] = shaped[index] | {"content": [{"type": "text", "text": "probe"}, {"type": "image"}]}
        return prober.attempt(shaped, **variables)

    return {
        "user": text([QUESTION], 0),
        "system": text([{"role": "system", "content": ""}, QUESTION], 0),
        "developer": text([{"role": "developer", "content": ""}, QUESTION], 0),
        "assistant": text([QUESTION, ANSWER, QUESTION], 1),
        "tool": text(_TOOL_LOOP, 2, tools=learning.TOOLS),
    }
