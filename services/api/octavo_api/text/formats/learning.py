"""Learns a model's format: its template writes a known thought and known calls, and what surrounds them is the frame.

What is learnt counts only if its parser reads the known calls back.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from octavo_api.text.formats.arguments import CDATA, Arguments, JsonArguments, TaggedArguments
from octavo_api.text.formats.framed import FramedFormat
from octavo_api.text.formats.gemma import GemmaArguments
from octavo_api.text.formats.lark import ID
from octavo_api.text.formats.pythonic import PythonicArguments
from octavo_api.text.parsers.message import Message, MessageParser, blocks_of
from octavo_api.text.parsers.reader import TAG, pieces_and_spaces, pieces_of
from octavo_api.text.parsers.reasoning import THINK, Marks

Json = dict[str, Any]
# From messages, with the probes' tools, to the template's text; nothing if it refuses them.
Render = Callable[..., str]

NAMES = ("probe_first", "probe_second")
_IDS = ("ProbeIdAa", "ProbeIdBb")
TEXT_VALUE = "alpha value"
_ARGUMENTS = {"alpha_key": TEXT_VALUE, "beta_key": 4217}
_PROPERTIES = {"alpha_key": {"type": "string", "description": "a"}, "beta_key": {"type": "integer", "description": "b"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": name, "description": "d", "parameters": _SCHEMA}} for name in NAMES]
QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = "probe answer"
_THOUGHT = "probe thought"
# Marks that a template may mention without writing them around a thought that it is given.
_KNOWN_MARKS = (
    THINK,
    Marks("[THINK]", "[/THINK]"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),
    Marks("<|think|>", "<|/think|>"),
    Marks("<thinking>", "</thinking>"),
    Marks("<thought>", "</thought>"),
    Marks("\u25c1think\u25b7", "\u25c1/think\u25b7"),
)


def calling(count: int) -> Json:
    """The assistant's message with so many of the known calls."""
    functions = [{"name": name, "arguments": _ARGUMENTS} for name in NAMES[:count]]
    calls = [
        {"id": call_id, "type": "function", "function": each} for call_id, each in zip(_IDS, functions, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def learn_marks(render: Render, source: str) -> Marks | None:
    if THINK.open in source or THINK.close in source:
        return THINK
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    for message in ({"role": "assistant", "content": _ANSWER}, calling(1)):
        turn = after_question(render([QUESTION, message | thought]))
        before, found, after = turn.partition(_THOUGHT)
        openers = list(TAG.finditer(before))
        closer = TAG.match(after.lstrip())
        prompt = after_question(render([QUESTION], add_generation_prompt=True, enable_thinking=False))
        if found and openers and closer:
            marks = Marks(open=before[openers[-1].start() :].strip(), close=closer[0])
            if not prompt.rstrip().endswith(marks.open) or "think" in marks.open.lower():  # or it only names the role
                return marks
    return next((marks for marks in _KNOWN_MARKS if marks.close in source), None)


def learn_format(render: Render, marks: Marks | None, source: str) -> FramedFormat | None:
    for count in (2, 1):
        text = _written_calls(render, marks, count)
        try:
            learnt = _derive(text, count)
        except ValueError:  # a known part is missing
            continue
        if not learnt.trigger and "<|python_tag|>" in source:
            learnt = replace(learnt, optional_trigger="<|python_tag|>")
        if isinstance(learnt.arguments, TaggedArguments) and CDATA in source:
            learnt = replace(learnt, arguments=replace(learnt.arguments, has_cdata=True))
        if _reads_back(learnt, text, count):
            return learnt
    return None


def learn_call_ends(render: Render, learnt: FramedFormat, result: Json) -> tuple[str, ...]:
    """The tag that hands over to a tool, such as GLM's `<|observation|>`, unless it ends any answer."""
    after_value = after_question(render([QUESTION, calling(1), result])).partition(str(_ARGUMENTS["beta_key"]))[2]
    tags = TAG.findall(after_value.partition(result["content"])[0])
    end = next((tag for tag in tags if tag not in learnt.literals), "")
    after_answer = render([QUESTION, {"role": "assistant", "content": _ANSWER}, QUESTION]).partition(_ANSWER)[2]
    return () if end in after_answer else (end,)


def after_question(rendered: str) -> str:
    return rendered.rpartition(QUESTION["content"])[2]


def _written_calls(render: Render, marks: Marks | None, count: int) -> str:
    """As the model would write them: without the turn's header, an empty thought, or the turn's end."""
    text = after_question(render([QUESTION, calling(count)]))
    plain_turn = after_question(render([QUESTION, {"role": "assistant", "content": _ANSWER}]))
    header, _, ending = plain_turn.partition(_ANSWER)
    prompt = after_question(render([QUESTION], add_generation_prompt=True))
    text = text[max(len(_common_start(text, each)) for each in (header, prompt)) :]
    if marks and marks.close in text.partition(NAMES[0])[0]:
        text = text.partition(marks.close)[2]
    last_value = text.rfind(str(_ARGUMENTS["beta_key"]))
    turn_ends = [found for piece in pieces_of(ending) if (found := text.find(piece, last_value)) >= 0]
    text = text[: min(turn_ends, default=len(text))]
    # A template may go on to open the tool's result, which for the model is an end token.
    result = {"role": "tool", "name": NAMES[0], "tool_call_id": _IDS[0], "content": _ANSWER}
    tags = TAG.findall(text[last_value:])
    if tags and re.search("response|result|observation", tags[-1]) and render([QUESTION, calling(1), result]):
        text = text.rpartition(tags[-1])[0]
    return text.strip()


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
        arguments = JsonArguments()
        after_name = after_name[: after_name.rindex("{")]
        last = closing[: closing.index("}") + 1]
    else:
        before_key = _common_end(after_name, after_text)
        last = after_text.removesuffix(before_key)
        if not pieces_of(last):  # both end alike, in a tag that belongs to the value
            last = _common_start(after_text, closing)
            before_key = after_text.removeprefix(last)
        if not (pieces_of(before_key) and pieces_of(last)):
            raise ValueError
        after_name = after_name.removesuffix(before_key)
        arguments = TaggedArguments(
            before_key=before_key, before_text=before_text, before_other=before_other, after_value=last
        )
    return FramedFormat(
        opening=opening,
        after_name=after_name,
        between=between.removeprefix(last),
        closing=closing.removeprefix(last),
        arguments=arguments,
    )


def _reads_back(learnt: FramedFormat, text: str, count: int) -> bool:
    message = Message(dict.fromkeys(NAMES, _SCHEMA), parallel_calls=True)
    blocks = blocks_of(MessageParser(learnt.stages(thinking=None, may_call=True), message).feed(text, is_last=True))
    found = [(block.name, json.loads(block.text)) if block.is_whole and block.name else None for block in blocks]
    return found == [(name, _ARGUMENTS) for name in NAMES[:count]]
