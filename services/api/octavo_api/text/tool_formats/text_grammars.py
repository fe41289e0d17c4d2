"""A grammar for a tool's one text, written into a call's grammar as the format spells that text."""

import graphlib
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octavo_api.text.tool_formats.json_escapes import escaped
from octavo_api.text.tool_formats.lark import Lark, pattern

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""
      (?P<skipped> \s+ | (?://|\#)[^\n]* | ->[ ]*\w+ | \.-?\d+(?=[ ]*:) | (?<!\S)[?!](?=\w+[ ]*[:.]) )
    | %import[ ]+common(?P<imported>[^\n\#/]+)
    | (?P<first>{_STRING})[ ]*\.\.[ ]*(?P<last>{_STRING})
    | (?P<string>{_STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*)
    | (?P<name>%ignore|[A-Za-z_](?:\w|-(?!>))*)
    | (?P<operator> [:|()\[\]?*+] | \{{[\d, ]+\}} | ~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)? )
    """,
    re.VERBOSE,
)
_IGNORE = "%ignore"
_RUN = re.compile(r"(\\s|\[[^\]]+\])\+")
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
# Lark's library of terminals, whose characters may need escapes too.
_COMMON = {
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "CR": r"\r",
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "FLOAT": _FLOAT,
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "SIGNED_INT": "[+-]?[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*[^*]*\*+(?:[^\/*][^*]*\*+)*\/",
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


class _Token(NamedTuple):
    kind: str  # name, regex or operator
    text: str


class TextGrammar:
    """For the argument `key`. `source` is in Lark, and a ValueError says what is wrong with it."""

    def __init__(self, key: str, source: str) -> None:
        self.key = key
        self._definitions = _definitions(list(_tokens(source)))
        uses = {name: [each.text for each in body if each.kind == "name"] for name, body in self._definitions.items()}
        for name in ("start", *(name for names in uses.values() for name in names)):
            if name not in self._definitions:
                raise ValueError(f"its grammar does not define {name!r}")
        if _IGNORE in uses:
            self._definitions[_IGNORE] = [self._one_at_a_time(token) for token in self._definitions[_IGNORE]]
        self._order: list[str] | None  # in which no name is used before its definition; None if it is not regular
        try:
            self._order = None if _IGNORE in uses else list(graphlib.TopologicalSorter(uses).static_order())
        except graphlib.CycleError:
            self._order = None

    @property
    def regexes(self) -> list[str]:
        return [token.text for body in self._definitions.values() for token in body if token.kind == "regex"]

    def quoted(self, lark: Lark) -> str:
        """As a JSON string."""
        if self._order is None:
            return f'"\\"" {self._nested(lark, escaped)} "\\""'
        return lark.terminal(f'"\\"" {self._terminal(lark, self._order, escaped)} "\\""')

    def bare(self, lark: Lark, ending: str) -> str:
        """As it is, and then `ending`."""
        if self._order is None:
            return f"{self._nested(lark, str)} {lark.literal(ending)}"
        return lark.text_until(ending, matching=self._terminal(lark, self._order, str))

    def _one_at_a_time(self, ignored: _Token) -> _Token:
        """What is ignored repeats anyway. A run of white space would take the backslash of any escape after it."""
        body = self._definitions[ignored.text] if ignored.kind == "name" else [ignored]
        is_run = len(body) == 1 and body[0].kind == "regex" and _RUN.fullmatch(body[0].text)
        return _Token("regex", body[0].text.removesuffix("+")) if is_run else ignored

    def _terminal(self, lark: Lark, order: list[str], spell: Callable[[str], str]) -> str:
        """One lexeme for all of it, so that a greedy terminal within cannot swallow what follows the text."""
        names: dict[str, str] = {}
        for name in order:
            names[name] = lark.terminal(_written(self._definitions[name], spell, rename=names.__getitem__))
        return names["start"]

    def _nested(self, lark: Lark, spell: Callable[[str], str]) -> str:
        lines = [
            f"{name}{'' if name == _IGNORE else ':'} {_written(body, spell, rename=str)}"
            for name, body in self._definitions.items()
        ]
        return lark.rule("\n".join(["%lark {", *lines, "}"]))


def _written(body: list[_Token], spell: Callable[[str], str], rename: Callable[[str], str]) -> str:
    forms: dict[str, Callable[[str], str]] = {"name": rename, "regex": lambda text: f"/{spell(text)}/", "operator": str}
    return " ".join(forms[token.kind](token.text) for token in body) or '""'


def _tokens(source: str) -> Iterator[_Token]:
    """Every literal becomes a regex, and every import a definition."""
    position = 0
    while position < len(source):
        match = _TOKEN.match(source, position)
        if not match:
            raise ValueError(f"its grammar cannot be read at {source[position : position + 20]!r}")
        position = match.end()
        if match["imported"]:
            yield from _imported(match["imported"])
        elif match["first"]:
            yield _Token("regex", f"[{_literal(match['first'])}-{_literal(match['last'])}]")
        elif match["string"]:
            yield _Token("regex", f"(?{'i' if match['any_case'] else ''}:{_literal(match['string'])})")
        elif match["regex"]:
            yield _Token("regex", f"(?{match['flags']}:{match['regex']})" if match["flags"] else match["regex"])
        elif not match["skipped"]:
            yield _Token("name" if match["name"] else "operator", match[0])


def _literal(string: str) -> str:
    with_json_escapes = re.sub(r"\\(x|.)", lambda match: r"\u00" if match[1] == "x" else match[0], string)
    return pattern(json.loads(with_json_escapes, strict=False))


def _imported(names: str) -> Iterator[_Token]:
    """From `.NAME`, `.NAME -> ALIAS` or `(NAME, ...)`."""
    for name, alias in re.findall(r"(\w+)(?: *-> *(\w+))?", names):
        if name not in _COMMON:
            raise ValueError(f"its grammar imports common.{name}, which does not exist")
        yield from (_Token("name", alias or name), _Token("operator", ":"), _Token("regex", _COMMON[name]))


def _definitions(tokens: list[_Token]) -> dict[str, list[_Token]]:
    """The body of each name. All that is ignored is one definition."""
    colon = _Token("operator", ":")
    definitions: dict[str, list[_Token]] = {}
    body: list[_Token] | None = None
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        if token == _Token("name", _IGNORE):
            body = definitions.setdefault(_IGNORE, [])
            body += [_Token("operator", "|")] if body else []
        elif token.kind == "name" and following == colon:
            if token.text in definitions:
                raise ValueError(f"its grammar defines {token.text!r} twice")
            body = definitions[token.text] = []
        elif body is None:
            raise ValueError("its grammar must begin with a definition")
        elif token != colon:
            body.append(token)
    return definitions
