"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from octavo_api.text.parsers.message import CLOSED_SPANS, FENCES
from octavo_api.text.parsers.reader import ID, VARIABLE

ANY_KEY = r"/[\w.-]+/"
# References can make a small schema unfold without end, so writing stops here, before the grammar's size is known.
MAX_WRITTEN_BYTES = 8 << 20


def json_rule(schema: Mapping[str, Any], lenient: bool, whitespace: str | None = None, sort_keys: bool = False) -> str:
    """By default the only white space is one optional blank after a comma or colon, so a model cannot dawdle."""
    options: dict[str, Any]
    if whitespace:
        options = {"whitespace_pattern": whitespace}
    else:
        options = {"whitespace_flexible": False, "item_separator": ",[ ]?", "key_separator": ":[ ]?"}
    options["lenient"] = lenient
    options["coerce_one_of"] = lenient
    # A model must write the properties in the order in which they stand here.
    return "%json " + json.dumps({**schema, "x-guidance": options}, sort_keys=sort_keys)


def pattern(literal: str) -> str:
    """For use within a regular expression."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in literal)


def _lacking(*literals: str) -> str:
    return f"~/(?s:.*)({'|'.join(map(pattern, literals))})(?s:.*)/"


class Lark:
    """Collects rules. llguidance matches an added token, such as `</think>`, only by its id."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.added_tokens = added_tokens  # those that the grammar's literals may hold
        longest_first = sorted(added_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}  # the name of each body
        self._written = 0

    def spend(self, size: int) -> None:
        self._written += size
        if self._written > MAX_WRITTEN_BYTES:
            raise ValueError(f"with its references followed, it takes more than {MAX_WRITTEN_BYTES} bytes")

    def rule(self, body: str, lazy: bool = False) -> str:
        return self._define("rule", f"{'[lazy]' * lazy}: {body}")

    def recursive_rule(self, body: Callable[[str], str]) -> str:
        """`body` is given the rule's own name. A grammar has one such rule at most."""
        return self._rules.setdefault(f": {body('recursive')}", "recursive")

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", f": {body}")

    def literal(self, text: str) -> str:
        self.spend(len(text))
        parts = self._splitter.split(text)  # the odd ones are tokens
        written = [
            f"<[{self.added_tokens[part]}]>" if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(parts)
            if part
        ]
        return " ".join(written)

    def frame(self, text: str) -> str:
        """A template's own text, in which ids and counts may vary."""
        parts = VARIABLE.split(text)
        parts[1::2] = ["/[A-Za-z0-9]{9}/" if part == ID else "/[0-9]{1,4}/" for part in parts[1::2]]
        parts[::2] = map(self.literal, parts[::2])
        return " ".join(parts)

    def text_without(self, *literals: str) -> str:
        return self.terminal(f"/(?s:.+)/ & {_lacking(*literals)}")

    def text_outside_code(self) -> str:
        """Any text at whose end no code is open, as `CodeTracker` tells it."""
        line = r"/[^\n]*\n/"
        fences = [rf"/{opener}\n/ ({line} & ~/{closer}\n/)* /{closer}\n/" for opener, closer in FENCES.items()]
        return self.terminal(rf"(({line} & ~/({'|'.join(FENCES)})\n/) | {' | '.join(fences)})* /{CLOSED_SPANS}/")

    def text_until(self, ending: str, matching: str = "") -> str:
        """Any text and then `ending`, which it may not spell in ordinary tokens: a parser would take that for it.

        `matching` is a terminal that the text must match too.
        """
        first, *rest = self._splitter.split(ending)
        if not rest:
            text = self.terminal(f"{matching} & {_lacking(first.strip())}") if matching else "/(?s:.*)/"
            return self.rule(f"{text} {json.dumps(first)}", lazy=True)
        # Only the token ends the text, and not the letters before it, which may be as common as `</`.
        if not (first or matching):
            return f"{self.text_without(rest[0])}? {self.literal(ending)}"
        text = self.terminal(f"{matching or '/(?s:.*)/'} & {_lacking(first.strip() + rest[0])}")
        return f"{self.terminal(f'{text} {self.literal(first)}')} {self.literal(''.join(rest))}"

    def with_start(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for body, name in self._rules.items())])

    def _define(self, stem: str, definition: str) -> str:
        self.spend(len(definition))
        return self._rules.setdefault(definition, f"{stem}_{len(self._rules)}")
