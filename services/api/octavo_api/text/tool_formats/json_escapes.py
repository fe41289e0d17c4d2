"""From a regex for a text to one for that text as it is written within a JSON string."""

import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from octavo_api.text.tool_formats.lark import pattern
from octavo_api.threads import check_wanted

MAX_CLASSES = 512  # in one request; each takes llguidance about a millisecond
_NEED_ESCAPES = [*map(chr, range(0x20)), '"', "\\"]
_PLAIN = r'[^"\\\x00-\x1f]'
_PIECE = re.compile(
    r"""
      \(\?(?P<flags>[a-zA-Z-]*)[:)]
    | (?P<syntax> \(\?P?<\w+> | \{[\d, ]+\} | [()|*+?^$] | \\[Az] )
    | \[\^?\]? (?: \\. | \[ (?:\\.|[^\]\\])*+ \] | [^\]\\] )*+ \]
    | \\[xuUpP]\{[^}]*+\} | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\[pP]?.
    | [^\[]
    """,
    re.VERBOSE | re.DOTALL,
)


def check_classes(regexes: Iterable[str]) -> None:
    pieces = {match[0] for regex in regexes for match in _PIECE.finditer(regex) if not match["syntax"]}
    if sum(len(piece) > 1 for piece in pieces) > MAX_CLASSES:
        raise ValueError(f"its grammars have more than {MAX_CLASSES} different classes and escapes of characters")


def escaped(regex: str) -> str:
    """In Rust's syntax. Each piece that matches one character is replaced, and the rest is kept."""
    pieces = []
    dot_takes_all = [False]  # in each open group
    position = 0
    while position < len(regex):
        match = _PIECE.match(regex, position)
        if not match:
            raise ValueError("a regex in its grammar has a class that is not closed")
        position = match.end()
        piece = match[0]
        if piece.startswith("(") and not piece.endswith(")"):
            dot_takes_all.append(dot_takes_all[-1])
        elif piece == ")" and len(dot_takes_all) > 1:
            dot_takes_all.pop()
        if match["flags"] is not None:
            on, _, off = match["flags"].partition("-")
            if "x" in on:
                raise ValueError("a regex in its grammar has the flag x, which Octavo does not support there")
            dot_takes_all[-1] = (dot_takes_all[-1] or "s" in on) and "s" not in off
        elif piece == ".":
            piece = _escaped_class(r"[\s\S]" if dot_takes_all[-1] else r"[^\n]")
        elif not match["syntax"] and (len(piece) > 1 or piece in _NEED_ESCAPES):
            check_wanted()
            piece = _escaped_class(piece if len(piece) > 1 else pattern(piece))
        pieces.append(piece)
    return "".join(pieces)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=256)
def _escaped_class(characters: str) -> str:
    """llguidance is asked what it matches, since Python reads some classes differently."""
    matcher = LLMatcher(_bytes(), f"start: /{characters}/", log_level=0)
    allowed = matcher.compute_logit_bias()
    if matcher.is_error():
        raise ValueError(f"a regex in its grammar has {characters!r}, which is not supported")
    escapes = [pattern(json.dumps(each)[1:-1]) for each in _NEED_ESCAPES if allowed[ord(each)]]
    return f"(?:[{characters}&&{_PLAIN}]|(?-i:{'|'.join(escapes)}))" if escapes else characters
