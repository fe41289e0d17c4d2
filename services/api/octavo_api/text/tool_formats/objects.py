"""Calls that are JSON objects with a name and arguments, alone or in a list."""

from octavo_api.text.parsers.json_mender import read_value
from octavo_api.text.parsers.message import Message
from octavo_api.text.parsers.reader import Parse, Reader
from octavo_api.text.tool_formats.arguments import JsonArguments, read_string
from octavo_api.text.tool_formats.schemas import properties_of

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_FRAME_KEYS = ("id", "tool_call_id", "type")


def _read_call(reader: Reader, message: Message, only_known: bool, learnt_keys: tuple[str, str]) -> Parse[bool | None]:
    """Whether it is whole. None if it is no call, and nothing is consumed. Arguments stream once the name is known."""
    start = reader.position
    name_key, arguments_key = learnt_keys
    name = None
    are_arguments_whole = None  # None until some are met
    early_arguments: list[str] = []  # those that come before the name
    other_keys: dict[str, bool] = {}  # with whether each follows the name; a format's own keys precede it
    has_more = yield from reader.token("{")
    while has_more:
        key = yield from read_string(reader)
        if not key or not (yield from reader.token(":")):
            break
        is_name_itself = not name_key and name is None and key in message.schemas
        is_name = is_name_itself or (key in (*_NAME_KEYS, name_key) and name is None)
        if is_name:
            found = key if is_name_itself else (yield from read_string(reader))
            if not found or (only_known and found not in message.schemas):
                break
            name = found
            message.begin_call(name, start)
            message.arguments("".join(early_arguments))
        if is_name_itself or (key in (*_ARGUMENT_KEYS, arguments_key) and are_arguments_whole is None):
            if not (yield from reader.token("null")):
                sink = message.arguments if name else early_arguments.append
                are_arguments_whole = yield from JsonArguments().read(reader, sink, schema={})
        elif not is_name:
            other_keys[key] = name is not None
            if not (yield from read_value(reader, lambda _: None)):
                break
        has_more = are_arguments_whole is not False and (yield from reader.token(","))
    if name is None:
        reader.position = start
        return None
    schema = message.schemas.get(name, {})
    properties = properties_of(schema, root=schema) if other_keys else {}
    for key in other_keys.keys() - _FRAME_KEYS:
        if are_arguments_whole is None or (other_keys[key] and key in properties):
            return False  # it is an argument, in the wrong place
    is_closed = are_arguments_whole is not False and (yield from reader.token("}"))
    if is_closed and are_arguments_whole is None:  # a call that is cut off must not pass for one with none
        message.arguments("{}")
        are_arguments_whole = True
    return bool(are_arguments_whole) and message.end_call()


def read_calls(reader: Reader, message: Message, only_known: bool, learnt_keys: tuple[str, str]) -> Parse[bool]:
    """One call, or several, in a list or not. If there is none, consume nothing and return False.

    `learnt_keys` are a format's own for the name and the arguments. With none for the name, the name is itself a key.
    """
    start = reader.position
    found = False
    in_list = yield from reader.token("[")
    while (is_whole := (yield from _read_call(reader, message, only_known, learnt_keys))) is not None:
        if not is_whole:
            return True
        found = True
        if not (yield from reader.token(",")):
            yield from reader.token(";")
    if not found:
        reader.position = start
    elif in_list:
        yield from reader.token("]")
    return found
