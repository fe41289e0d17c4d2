"""Llama 3: the answer begins with `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`."""

from octavo_api.text.parsers.calls import ToolFormat, read_calls
from octavo_api.text.parsers.message import Message
from octavo_api.text.parsers.reader import Parse, Reader

_TAG = "<|python_tag|>"


def _parse(reader: Reader, message: Message) -> Parse[None]:
    while True:
        # Nothing but a tool's name tells a call from an answer in JSON.
        yield from read_calls(reader, message, only_known=True)
        if not (yield from reader.until(_TAG, message.content)):
            return


FORMAT = ToolFormat(_parse, template_signs=(_TAG, '"parameters": '), markers=(_TAG,))
