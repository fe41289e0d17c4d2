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


def _string(reader: Reader) -> Parse[str | None]:
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces))
        value.encode()  # an escape can spell half a character
    except (AttributeError, RecursionError, ValueError):
        return None
    return str(value)


def read_arguments(reader: Reader, sink: Callable[[str], None]) -> Parse[bool | None]:
    """Whether they are whole; None if there are none."""
    yield from reader.skip_space()
    if (first := (yield from reader.peek())) == "{":
        return (yield from reader.json_value(sink))
    if first and (text := (yield from _string(reader))):  # some models write the JSON as a string
        sink(text)
        return True
    return None


def read_call(reader: Reader, message: Message, only_known: bool = False) -> Parse[bool]:
    """If what comes is no call, consume nothing and return False. Arguments stream once the name is known."""
    start, name, whole = reader.position, None, None
    early: list[str] = []
    more = yield from reader.token("{")
    while more and (key := (yield from _string(reader))) and (yield from reader.token(":")):
        if key == "name" and name is None:
            name = yield from _string(reader)
            if not name or (only_known and name not in message.tool_names):
                name = None
                break
            message.begin_call(name)
            message.arguments("".join(early))
        elif key in ("arguments", "parameters") and whole is None:
            whole = yield from read_arguments(reader, message.arguments if name else early.append)
        else:
            yield from reader.json_value(lambda _: None)
        more = yield from reader.token(",")
    if name is None:
        reader.position = start
        return False
    if (yield from reader.token("}")) and whole is None:  # a call that is cut off must not pass for one with none
        message.arguments("{}")
        whole = True
    if whole:
        message.end_call()
    return True


def read_calls(reader: Reader, message: Message, only_known: bool = False) -> Parse[bool]:
    """One call, or several, in a list or not."""
    start, found = reader.position, False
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
