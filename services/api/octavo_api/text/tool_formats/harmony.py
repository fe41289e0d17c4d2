"""gpt-oss's Harmony: a row of messages, each with a header that names its channel and perhaps a tool."""

import re
from typing import ClassVar

from octavo_api.text.parsers.message import Message, Stage
from octavo_api.text.parsers.reader import Parse, Reader
from octavo_api.text.parsers.reasoning import Marks, Reasoning
from octavo_api.text.tool_formats.arguments import JsonArguments
from octavo_api.text.tool_formats.base import Allowed
from octavo_api.text.tool_formats.lark import Lark

SIGN = "<|channel|>"
MARKS = Marks("<|channel|>analysis<|message|>", "<|end|>")
EFFORTS = ("low", "medium", "high")
END_TOKENS = ("<|call|>", "<|return|>")
_BODY = "<|message|>"
_NEXT = "<|start|>assistant"
_FINAL = "<|channel|>final<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", SIGN)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony:
    """The model writes malformed headers, so a header is whatever comes before a body, in any order."""

    frames_all: ClassVar[bool] = True
    literals = " ".join([*_ENDS, _BODY, "<|constrain|>"])

    def stages(self, thinking: Reasoning | None, may_call: bool, is_forced: bool = False) -> list[Stage]:
        def parse(reader: Reader, message: Message) -> Parse[None]:
            is_first = True
            while (yield from reader.peek()):
                header = yield from _read_header(reader, may_lack_one=is_first)
                yield from _read_body(reader, message, header, may_call)
                is_first = False

        return [parse]

    def answer_start(self, thinking: Reasoning) -> Reasoning:
        return Reasoning("begun", Marks(MARKS.open, _FINAL))

    def rule(self, lark: Lark, thinking: Reasoning | None, allowed: Allowed) -> str:
        """A call ends the output, with the end token `<|call|>`, so there is never a second."""
        aside = f"{lark.text_until(MARKS.close)} {lark.literal(_NEXT)}"
        asides = f"({lark.literal(MARKS.open)} {aside})? ({lark.literal(f'{SIGN}commentary{_BODY}')} {aside})?"
        kind = f'(" " {lark.literal("<|constrain|>")} " "? | " ")? "json"'
        ways = [f"{lark.literal(_FINAL)} {allowed.answer}"] if allowed.answer else []
        if allowed.text:
            ways.append(f"{lark.literal(_FINAL)} {lark.text_without(MARKS.close)}?")
        for tool in allowed.tools:
            recipient = f" to=functions.{tool.name}"
            orders = f"{SIGN}commentary{recipient}", f"{recipient}{SIGN}commentary"
            header = f"({' | '.join(map(lark.literal, orders))})"
            ways.append(f"{header} ({kind})? {lark.literal(_BODY)} {tool.rule(lark, JsonArguments())}")
        return f"{asides} ({' | '.join(ways)})"


def _read_header(reader: Reader, may_lack_one: bool) -> Parse[str]:
    """An answer that continues a prefilled one has none."""
    if may_lack_one and not (yield from reader.sees(reader.any_token(["<|", "to="]))):
        return ""
    start = reader.position
    yield from reader.until(_BODY, lambda _: None)
    return reader.text[start : reader.position]


def _read_body(reader: Reader, message: Message, header: str, may_call: bool) -> Parse[None]:
    recipient = _RECIPIENT.search(header) if header.endswith(_BODY) else None
    if recipient and may_call and recipient[1] != "assistant":
        from_name = header[recipient.start(1) :]
        known = (name for name in message.schemas if name.startswith(recipient[1]) and from_name.startswith(name))
        message.begin_call(max(known, key=len, default=recipient[1]), reader.position)  # a name may have blanks
        is_whole = yield from JsonArguments().read(reader, message.arguments, schema={})
        if is_whole and ((yield from reader.only_space()) or (yield from reader.sees(reader.any_token(_ENDS)))):
            message.end_call()
        yield from message.recover(reader, _ENDS)
    else:
        yield from reader.before_any(_ENDS, message.reasoning if f"{SIGN}analysis" in header else message.content)
