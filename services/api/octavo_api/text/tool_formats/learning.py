"""Learns a model's format: its template writes a known thought and known calls, and what surrounds them is the frame.

What is learnt counts only if its parser reads the known calls back.
"""

import itertools
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from octavo_api.text.parsers.message import Message, MessageParser, blocks_of
from octavo_api.text.parsers.reader import ID, TAG, TYPE, pieces_and_spaces, pieces_of
from octavo_api.text.parsers.reasoning import THINK, Marks
from octavo_api.text.tool_formats.arguments import CDATA, Arguments, JsonArguments, TaggedArguments
from octavo_api.text.tool_formats.elements import ElementArguments
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.gemma import GemmaArguments
from octavo_api.text.tool_formats.pythonic import PythonicArguments
from octavo_api.text.tool_formats.sections import SectionedFormat

Json = dict[str, Any]
# From messages, with the probes' tools, to the template's text; nothing if it refuses them.
Render = Callable[..., str]
Learnt = FramedFormat | SectionedFormat

NAMES = ("probe_first", "probe_second")
_IDS = ("ProbeIdAa", "ProbeIdBb")
TEXT_VALUE = "alpha value"
_ARGUMENTS = {"alpha_key": TEXT_VALUE, "beta_key": 4217}
_LAST_VALUE = str(_ARGUMENTS["beta_key"])
_PROPERTIES = {"alpha_key": {"type": "string", "description": "a"}, "beta_key": {"type": "integer", "description": "b"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
FUNCTIONS: list[Json] = [{"name": name, "description": "d", "parameters": _SCHEMA} for name in NAMES]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS: list[Json] = [
    {"id": call_id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
    for call_id, name in zip(_IDS, NAMES, strict=True)
]
QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = "probe answer"
ANSWER = {"role": "assistant", "content": _ANSWER}
RESULT = "probe result"
_THOUGHT = "probe thought"
_THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
# Marks that a template may mention without writing them around a thought that it is given.
_KNOWN_MARKS = (
    THINK,
    Marks("[THINK]", "[/THINK]"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),
    Marks("<|think|>", "<|/think|>"),
    Marks("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Marks("<thinking>", "</thinking>"),
    Marks("<thought>", "</thought>"),
    Marks("\u25c1think\u25b7", "\u25c1/think\u25b7"),
)


def calling(count: int) -> Json:
    """The assistant's message with so many of the known calls."""
    return {"role": "assistant", "content": "", "tool_calls": CALLS[:count]}


def result_of(index: int) -> Json:
    """The tool's message for one of the known calls."""
    return {"role": "tool", "name": NAMES[index], "tool_call_id": _IDS[index], "content": RESULT}


def learn_marks(render: Render, source: str) -> Marks | None:
    if THINK.open in source or THINK.close in source:
        return THINK
    header = after_question(render([QUESTION, ANSWER])).partition(_ANSWER)[0]
    for message in (ANSWER, calling(1)):
        turn = after_question(render([QUESTION, message | _THINKING]))
        before, found, after = turn.partition(_THOUGHT)
        openers = list(TAG.finditer(before))
        closer = TAG.match(after.lstrip())
        prompt = after_question(render([QUESTION], add_generation_prompt=True, enable_thinking=False))
        if found and openers and closer:
            marks = Marks(open=before[openers[-1].start() :].strip(), close=closer[0])
            if header.endswith(marks.open) and header != before:  # that tag ends every header, so words tell them apart
                marks = marks._replace(open=before.removeprefix(_common_start(before, header)))
            if not prompt.rstrip().endswith(marks.open) or "think" in marks.open.lower():  # or it only names the role
                return marks
    return next((marks for marks in _KNOWN_MARKS if marks.close in source), None)


def learn_format(render: Render, marks: Marks | None, source: str) -> Learnt | None:
    sectioned = _learn_sections(render, marks, source) if marks else None
    return sectioned or _learn_calls(partial(_written_calls, render, marks), source)


def _learn_sections(render: Render, marks: Marks, source: str) -> SectionedFormat | None:
    """None unless an answer's text has a header of its own."""

    def turn(message: Json) -> str:
        return after_question(render([QUESTION, message]))

    before_thought, has_thought, after_thought = turn(ANSWER | _THINKING).partition(_THOUGHT)
    opened = before_thought if has_thought else after_question(render([QUESTION], add_generation_prompt=True))
    lead = opened.partition(marks.open)[0].rstrip(" ")  # the header of the whole turn
    before_text, _, after_text = turn(ANSWER).partition(_ANSWER)
    text_header = before_text.removeprefix(lead).rpartition(marks.close)[2]
    ending = tuple(itertools.takewhile(lambda tag: "start" not in tag.lower(), TAG.findall(after_text)))
    if not (ending and before_text.startswith(lead) and TAG.search(text_header.replace(marks.open, ""))):
        return None
    text = Marks(text_header, close=ending[0] if len(ending) > 1 else marks.close)
    between = after_thought.partition(_ANSWER)[0].removesuffix(text.open).partition(marks.close)[2]
    empty_sections = re.compile(f"(?:{'|'.join(map(re.escape, filter(None, [*marks, *text, between])))})*")

    def written_calls(count: int) -> str:
        written = empty_sections.sub("", turn(calling(count)).removeprefix(lead), count=1)
        tags = TAG.findall(written.rpartition(_LAST_VALUE)[2]) or [ending[-1]]
        return written.rpartition(ending[-1] if ending[-1] in tags else tags[-1])[0]

    one_call = written_calls(1)
    header = re.match(f"([^<]*){NAMES[0]}({TAG.pattern})(?=.*{NAMES[0]})", one_call, re.DOTALL)
    if header:
        calls = _learn_calls(lambda _: one_call[header.end() :].removesuffix(marks.close), source)
    else:
        calls = _learn_calls(written_calls, source)
    if calls is None:
        return None
    aside, _, after_aside = turn(calling(1) | ANSWER).removeprefix(lead).partition(_ANSWER)
    return SectionedFormat(
        thought=marks._replace(open=opened.removeprefix(lead).partition(marks.open)[0] + marks.open),
        text=text,
        calls=calls,
        between=between,
        ending=ending,
        aside=aside if header and after_aside and aside != text.open else "",
        recipient=Marks(*header.groups()) if header else None,
    )


def _learn_calls(written_calls: Callable[[int], str], source: str) -> FramedFormat | None:
    for count in (2, 1):
        written = written_calls(count)
        text = written.strip()
        space_after = written[len(written.rstrip()) :]
        try:
            learnt = replace(_derive(text, count), space_after=space_after, has_blank_before=f" {text}" in written)
        except ValueError:  # a known part is missing
            continue
        if not learnt.trigger and "<|python_tag|>" in source:
            learnt = replace(learnt, optional_trigger="<|python_tag|>")
        if isinstance(learnt.arguments, TaggedArguments) and CDATA in source:
            learnt = replace(learnt, arguments=replace(learnt.arguments, has_cdata=True))
        if isinstance(learnt.arguments, JsonArguments) and "sort_keys=true" in source.lower():
            learnt = replace(learnt, arguments=replace(learnt.arguments, sorts_keys=True))
        is_general = not any(known in learnt.literals for known in (*NAMES, *_ARGUMENTS))
        if is_general and _calls_in(learnt, text) == [(name, _ARGUMENTS) for name in NAMES[:count]]:
            return learnt
    return None


def learn_call_ends(render: Render, learnt: Learnt) -> tuple[str, ...]:
    """The tag that hands over to a tool, such as GLM's `<|observation|>`, unless it ends any answer."""
    after_value = after_question(render([QUESTION, calling(1), result_of(0)])).partition(_LAST_VALUE)[2]
    tags = TAG.findall(after_value.partition(RESULT)[0])
    end = next((tag for tag in tags if tag not in learnt.literals), "")
    return () if end in _after_earlier_answer(render) else (end,)


def fits(candidate: FramedFormat, render: Render, marks: Marks | None) -> bool:
    """Whether it reads the call that the template writes, if that writes any."""
    text = _written_calls(render, marks, count=1).lstrip()
    return TEXT_VALUE not in text or _calls_in(candidate, text).count((NAMES[0], _ARGUMENTS)) == 1


def _after_earlier_answer(render: Render) -> str:
    return render([QUESTION, ANSWER, QUESTION]).partition(_ANSWER)[2]


def after_question(rendered: str) -> str:
    return rendered.rpartition(QUESTION["content"])[2]


def _written_calls(render: Render, marks: Marks | None, count: int) -> str:
    """As the model would write them: without the turn's header, an empty thought, or the turn's end."""
    text = after_question(render([QUESTION, calling(count)]))
    plain_turn = after_question(render([QUESTION, ANSWER]))
    header, _, ending = plain_turn.partition(_ANSWER)
    prompt = after_question(render([QUESTION], add_generation_prompt=True))
    text = text[max(len(_common_start(text, each)) for each in (header, prompt)) :]
    if marks and marks.close in text.partition(NAMES[0])[0]:
        text = text.partition(marks.close)[2]
    last_value = text.rfind(_LAST_VALUE)
    ends = TAG.findall(ending) or ending.split() or TAG.findall(_after_earlier_answer(render))[:1]
    turn_ends = [found for end in ends if (found := text.find(end, last_value)) >= 0]
    text = text[: min(turn_ends, default=len(text))]
    # A template may go on to open the tool's result, which for the model is an end token.
    tags = TAG.findall(text[last_value:])
    if tags and re.search("response|result|observation|eom", tags[-1]) and render([QUESTION, calling(1), result_of(0)]):
        text = text.rpartition(tags[-1])[0]
    return text


def _common_start(first: str, second: str) -> str:
    return "".join(os.path.commonprefix([pieces_and_spaces(first), pieces_and_spaces(second)]))  # noqa: RUF071


def _common_end(first: str, second: str) -> str:
    backwards = os.path.commonprefix([pieces_and_spaces(first)[::-1], pieces_and_spaces(second)[::-1]])  # noqa: RUF071
    return "".join(reversed(backwards))


def _cut(text: str, *known: str) -> list[str]:
    """What lies before, between and after the known parts."""
    parts = []
    for each in known:
        at = text.index(each)
        parts.append(text[:at])
        text = text[at + len(each) :]
    return [*parts, text]


def _derive(text: str, count: int) -> FramedFormat:
    for call_id in _IDS:
        text = text.replace(call_id, ID)
    values = [part for key, value in _ARGUMENTS.items() for part in (key, str(value))]
    opening, after_name, before_text, after_text, before_other, tail = _cut(text, NAMES[0], *values)
    between, *_, closing = _cut(tail, NAMES[1], *values) if count == 2 else [tail + "\n" + opening, tail]
    arguments: Arguments
    if after_name.endswith("(") and before_text.startswith("="):
        arguments = PythonicArguments()
        after_name = after_name.removesuffix("(")
        last = ")"
    elif after_name.endswith("{") and TAG.fullmatch(quote := before_text.removeprefix(":")):
        arguments = GemmaArguments(quote)
        after_name = after_name.removesuffix("{")
        last = "}"
    elif re.search(r'\{\s*"$', after_name):
        arguments = JsonArguments(is_indented="\n" in after_text)
        after_name = after_name[: after_name.rindex("{")]
        last = closing[: closing.index("}") + 1]
    elif TAG.fullmatch(mark := after_text.partition("</alpha_key>")[0]):
        arguments = ElementArguments(mark)
        after_name = after_name.removesuffix(f"{mark}<")
        last = f"{mark}</beta_key>"
    else:
        before_other = re.sub('(?<=")(?:number|integer)(?=")', TYPE, before_other)
        before_key = _common_end(after_name, after_text)
        last = after_text.removesuffix(before_key)
        if not pieces_of(last):  # both end alike, in a tag that belongs to the value
            last = _common_start(after_text, closing)
            before_key = after_text.removeprefix(last)
        if not (pieces_of(before_key) and pieces_of(last)):
            raise ValueError
        after_name = after_name.removesuffix(before_key)
        arguments = TaggedArguments(before_key, before_text, before_other, after_value=last)
    return FramedFormat(opening, after_name, between.removeprefix(last), closing.removeprefix(last), arguments)


def _calls_in(learnt: FramedFormat, text: str) -> list[tuple[str, Json] | None]:
    """None for any other block."""
    message = Message(dict.fromkeys(NAMES, _SCHEMA), parallel_calls=True)
    blocks = blocks_of(MessageParser(learnt.stages(thinking=None, may_call=True), message).feed(text, is_last=True))
    return [(block.name, json.loads(block.text)) if block.is_whole and block.name else None for block in blocks]
