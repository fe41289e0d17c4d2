"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or in later models `[TOOL_CALLS]name[ARGS]{...}`."""

from octavo_api.text.parsers.calls import ToolFormat, read_arguments, read_calls
from octavo_api.text.parsers.message import Message
from octavo_api.text.parsers.reader import Parse, Reader

_CALLS = "[TOOL_CALLS]"
_ARGUMENTS = "[ARGS]"


def _read_bare_call(reader: Reader, message: Message) -> Parse[bool]:
    """The later form, in which the name stands outside the JSON."""
    start = reader.position
    while (character := (yield from reader.peek())).isalnum() or character in ("_", "-", "."):
        reader.position += 1
    name = reader.text[start : reader.position]
    if not name or not ((yield from reader.accept(_ARGUMENTS)) or character == "{"):
        reader.position = start
        return False
    message.begin_call(name)
    if (yield from read_arguments(reader, message.arguments)):
        message.end_call()
    return True


def _parse(reader: Reader, message: Message) -> Parse[None]:
    while (yield from reader.until(_CALLS, message.content)):
        if not (yield from read_calls(reader, message)):
            yield from _read_bare_call(reader, message)


# Its templates insist on ids of nine letters and digits.
FORMAT = ToolFormat(_parse, template_signs=(_CALLS,), markers=(_CALLS, _ARGUMENTS), id_prefix="")
