"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from octavo_api.text.parsers.calls import ToolFormat, read_calls
from octavo_api.text.parsers.message import Message
from octavo_api.text.parsers.reader import Parse, Reader

OPEN = "<tool_call>"
CLOSE = "</tool_call>"


def _parse(reader: Reader, message: Message) -> Parse[None]:
    while (yield from reader.until(OPEN, message.content)):
        if (yield from read_calls(reader, message)):
            yield from reader.token(CLOSE)
        else:
            message.content(OPEN)


FORMAT = ToolFormat(_parse, template_signs=(OPEN,), markers=(OPEN, CLOSE))
