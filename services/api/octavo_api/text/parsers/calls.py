"""What the tool formats share: a call is a JSON object with a name and arguments."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from octavo_api.text.parsers.message import Message, Stage
from octavo_api.text.parsers.reader import Parse, Reader


@dataclass(frozen=True)
class ToolFormat:
    parse: Stage
    template_signs: tuple[str, ...]  # a chat template that has one of these teaches this format
    markers: tuple[str, ...]  # which the parser must see, even if they are special tokens
    id_prefix: str = "call_"


def _read_string(reader: Reader) -> Parse[str | None]:
    """Consume a JSON value, and return it if it is a string."""
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces))
        value.encode()  # fails for any other type, and for an escape that spells half a character
    except (AttributeError, RecursionError, ValueError):
        return None
    return str(value)


def read_arguments(reader: Reader, sink: Callable[[str], None]) -> Parse[bool | None]:
    """Whether they are whole; None if there are none."""
    yield from reader.skip_space()
    first = yield from reader.peek()
    if first == "{":
        return (yield from reader.json_value(sink))
    if not first:
        return None
    text = yield from _read_string(reader)  # some models write the JSON as a string
    if not text:
        return None
    sink(text)
    return True


def read_call(reader: Reader, message: Message, only_known: bool = False) -> Parse[bool]:
    """If what comes is no call, consume nothing and return False. Arguments stream once the name is known."""
    start = reader.position
    name = None
    are_arguments_whole = None  # None until some are met
    early_arguments: list[str] = []  # those that come before the name
    has_more = yield from reader.token("{")
    while has_more:
        key = yield from _read_string(reader)
        if not key or not (yield from reader.token(":")):
            break
        if key == "name" and name is None:
            found = yield from _read_string(reader)
            if not found or (only_known and found not in message.tool_names):
                break
            name = found
            message.begin_call(name)
            message.arguments("".join(early_arguments))
        elif key in ("arguments", "parameters") and are_arguments_whole is None:
            sink = message.arguments if name else early_arguments.append
            are_arguments_whole = yield from read_arguments(reader, sink)
        else:
            yield from reader.json_value(lambda _: None)
        has_more = yield from reader.token(",")
    if name is None:
        reader.position = start
        return False
    is_closed = yield from reader.token("}")
    if is_closed and are_arguments_whole is None:  # a call that is cut off must not pass for one with none
        message.arguments("{}")
        are_arguments_whole = True
    if are_arguments_whole:
        message.end_call()
    return True


def read_calls(reader: Reader, message: Message, only_known: bool = False) -> Parse[bool]:
    """One call, or several, in a list or not. If there is none, consume nothing and return False."""
    start = reader.position
    found = False
    in_list = yield from reader.token("[")
    while (yield from read_call(reader, message, only_known)):
        found = True
        if not (yield from reader.token(",")):
            yield from reader.token(";")
    if not found:
        reader.position = start
    elif in_list:
        yield from reader.token("]")
    return found


def enforced(reader: Reader, message: Message) -> Parse[None]:
    """For output that a grammar has held to calls. If it was cut off before a name, there is nothing to report."""
    yield from read_calls(reader, message)
