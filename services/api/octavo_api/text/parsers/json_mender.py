"""Turns the JSON that models write into valid JSON as it comes, so that a client can parse every delta.

Valid JSON passes unchanged. These are mended: a trailing comma, a raw control character or an unknown escape in a
string, single quotes, a bare key, and Python's constants.
"""

import json
import re
from typing import Literal

from octavo_api.text.parsers.reader import Parse, Reader, Sink

QUOTES = ('"', "'")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_WORD_END = re.compile(r"[^\w.+-]")
_STRING_MARK = re.compile(r"""["'\\\x00-\x1f]""")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# A surrogate is valid only in a pair.
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u(?i:(?!d[89a-f])[0-9a-f]{4}))')
_UNFINISHED_ESCAPE = re.compile(r"\\(u(?i:[0-9a-f]{0,3}|d[89ab][0-9a-f]{2}(\\(u[0-9a-f]{0,3})?)?))?")
_LONGEST_ESCAPE = 12
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]"}

_Wanted = Literal["value", "key", "colon", "comma"]


def mended(text: str) -> str:
    """Nothing if it has a fault that cannot be mended. If it is cut off, so is the result."""
    reader = Reader(text, ended=True)
    pieces: list[str] = []
    next(read_value(reader, pieces.append), None)
    return "" if text[reader.position :].strip() else "".join(pieces)


def read_value(reader: Reader, sink: Sink) -> Parse[bool]:
    """What `sink` has got is always the start of valid JSON. False at a fault, or if the text ends first."""
    closers: list[str] = []
    wanted: _Wanted = "value"
    held = ""  # a comma and white space, until it is known that the comma is not the last
    while closers or wanted != "comma":
        held += yield from reader.word(_NOT_SPACE)
        mark = yield from reader.peek()
        closer = closers[-1] if closers else None
        first: _Wanted = "key" if closer == "}" else "value"  # of a member
        if mark == "," and wanted == "comma":
            reader.position += 1
            held += mark
            wanted = first
            continue
        if mark == closer and wanted in ("comma", first):
            reader.position += 1
            sink(held.replace(",", "") + closers.pop())
            wanted = "comma"
        elif mark == ":" and wanted == "colon":
            reader.position += 1
            sink(held + mark)
            wanted = "value"
        elif mark in _CLOSERS and wanted == "value":
            reader.position += 1
            sink(held + mark)
            closers.append(_CLOSERS[mark])
            wanted = "key" if mark == "{" else "value"
        elif wanted in ("key", "value") and (yield from _read_scalar(reader, sink, held, is_key=wanted == "key")):
            wanted = "colon" if wanted == "key" else "comma"
        else:
            return False
        held = ""
    return True


def _read_scalar(reader: Reader, sink: Sink, before: str, is_key: bool) -> Parse[bool]:
    if (yield from reader.peek()) in QUOTES:
        sink(before)
        return (yield from read_quoted(reader, sink))
    start = reader.position
    word = yield from reader.word(_WORD_END)
    spelling = json.dumps(word, ensure_ascii=False) if is_key else _CONSTANTS.get(word, word)
    if word and (is_key or _SCALAR.fullmatch(spelling)):
        sink(before + spelling)
        return True
    if (yield from reader.peek()):  # or else it is only cut off
        reader.position = start
    return False


def read_quoted(reader: Reader, sink: Sink) -> Parse[bool]:
    """Pass on the string that begins here, in either kind of quotes, as JSON. False if the text ends first."""
    quote = yield from reader.peek()
    reader.position += 1
    sink('"')
    while mark := (yield from reader.before(_STRING_MARK, sink)):
        if mark == "\\":
            sink((yield from _read_escape(reader)))
            continue
        reader.position += 1
        if mark == quote:
            sink('"')
            return True
        sink(json.dumps(mark)[1:-1])
    return False


def _read_escape(reader: Reader) -> Parse[str]:
    """A backslash that begins none stands for itself, as in the pattern `\\d+`."""
    while _UNFINISHED_ESCAPE.fullmatch(reader.text[reader.position : reader.position + _LONGEST_ESCAPE]):
        if reader.ended:
            reader.position = len(reader.text)
            return ""
        yield
    if escape := _ESCAPE.match(reader.text, reader.position):
        reader.position = escape.end()
        return escape[0]
    reader.position += 1
    return "'" if (yield from reader.accept("'")) else "\\\\"
