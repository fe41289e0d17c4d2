"""Keeps a request's text from forging the chat format: where it spells a control token, that stays text.

Such spellings pass through the template under an alias. Afterwards they get their letters back, while the template's
own control tokens take aliases, which a second tokenizer knows and no user can guess.
"""

import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.images.prompts import PromptImages
from octavo_api.text import long_texts
from octavo_api.text.tokenizer import Tokenizer

MAX_CONTROL_TOKENS = 1 << 18  # each becomes an alias of some 30 characters
_WINDOW = 1 << 16  # characters for one search, which holds the interpreter
_MATCHES_NOTHING = "(?!)"
_TAG_OPENINGS = ("<", "</")  # which a template may write just before a key


@dataclass(frozen=True)
class RenderedChat:
    text: str
    aliased: str | None = None  # only if the request spelt a control token
    prefill: str = ""  # the message that the model is to continue
    images: PromptImages | None = None  # which the text has laid out


@dataclass(frozen=True)
class Trusted:
    """A text in which some control tokens are what they spell."""

    text: str
    spellings: frozenset[str]


def _longest_of(words: Iterable[str]) -> str:
    """A pattern that is a tree of their letters, so that a search costs the same for a thousand words as for one."""
    ordered = sorted(words)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else _MATCHES_NOTHING
    stem = os.path.commonprefix(ordered)  # noqa: RUF071
    rests = [word[len(stem) :] for word in ordered]
    branches = [_longest_of(group) for _, group in itertools.groupby(filter(None, rests), key=lambda rest: rest[0])]
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'?' if '' in rests else ''}"


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes, such as `<tool_response>`."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._alias_prefix = f"Z{secrets.token_hex(12)}"
        self._ids = {
            text: token
            for text, token in tokenizer.added_tokens().items()
            if token in tokenizer.special_ids or (text.strip() and text in template)
        }
        self._spellings = {token: text for text, token in self._ids.items()}
        self._spelling_pattern = re.compile(_longest_of(self._ids))
        self._longest_spelling = max(map(len, self._ids), default=0)
        self._alias_pattern = re.compile(rf"{self._alias_prefix}(\d*)Z", re.IGNORECASE)  # a template may change case
        self._seam = f"{self._alias_prefix}Z"  # the alias of no text, across which no control token is read
        self._beginnings = {text[:end] for text in self._ids for end in range(2, len(text))}
        self._initial_pattern = re.compile(_longest_of({text[0] for text in self._ids}))

    def prepare(self) -> None:
        """Build the second tokenizer before any stream runs, since that holds the interpreter for up to seconds."""
        _ = self._second_tokenizer

    def spelt_in(self, text: str) -> frozenset[str]:
        return frozenset(self._spelling_pattern.findall(text))

    def hide(self, value: Any) -> Any:
        """Replace every control token in a JSON value by its alias."""
        return self._hidden(value, counter=itertools.count(1))

    def reveal(self, rendered: str) -> RenderedChat:
        """From a template's output for messages that were hidden."""
        parts = self._alias_pattern.split(rendered)  # the odd ones are the ids in aliases
        if len(parts) == 1:
            return RenderedChat(text=rendered)
        parts[1::2] = (self._spellings[int(token)] if token else "" for token in parts[1::2])
        text = "".join(parts)
        counter = itertools.count(1)
        parts[::2] = [self._hidden_text(part, counter) for part in parts[::2]]
        return RenderedChat(text=text, aliased="".join(parts))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """For `RenderedChat.aliased`."""
        core, original_ids = self._second_tokenizer
        tokens = long_texts.encode(core, text, add_special_tokens)
        return [original_ids.get(token, token) for token in tokens]

    def _hidden(self, value: Any, counter: Iterator[int]) -> Any:
        if isinstance(value, str):
            return self._with_seams(self._hidden_text(value, counter))
        if isinstance(value, Trusted):
            return self._with_seams(self._hidden_text(value.text, counter, kept=value.spellings))
        if isinstance(value, Mapping):
            return {self._hidden(key, counter): self._hidden(item, counter) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item, counter) for item in value]
        return value

    def _hidden_text(self, text: str, counter: Iterator[int], kept: frozenset[str] = frozenset()) -> str:
        parts = []
        copied = 0
        for start in range(0, len(text), _WINDOW):
            end = start + _WINDOW
            for match in self._spelling_pattern.finditer(text, max(start, copied), end + self._longest_spelling):
                if match.start() >= end:
                    break
                if next(counter) > MAX_CONTROL_TOKENS:
                    raise InvalidRequestError("messages", f"they spell more than {MAX_CONTROL_TOKENS} control tokens")
                parts += [text[copied : match.start()], match[0] if match[0] in kept else self._alias(match[0])]
                copied = match.end()
        return "".join([*parts, text[copied:]])

    def _with_seams(self, text: str) -> str:
        """A template's own text must not complete a control token, as `<{{ key }}>` would for the key `|im_end|`."""
        if text.isidentifier():  # a template may compare such a word, or make a role's token of it
            return text
        end = len(text.rstrip())
        for initial in self._initial_pattern.finditer(text, max(end - self._longest_spelling, 0)):
            if text[initial.start() : end] in self._beginnings:
                text = text[: initial.end()] + self._seam + text[initial.end() :]
                break
        head = text[: self._longest_spelling]
        if text and any(self._spelling_pattern.match(f"{opening}{head}>") for opening in _TAG_OPENINGS):
            return self._seam + text
        return text

    def _alias(self, spelling: str) -> str:
        return f"{self._alias_prefix}{self._ids[spelling]}Z"

    @cached_property
    def _second_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """One that reads control tokens as plain text and aliases as tokens, and the real id for each alias's."""
        import tokenizers

        description = json.loads(self._tokenizer.to_json())
        controls = [added for added in description["added_tokens"] if added["content"] in self._ids]
        for control in controls:
            control["special"] = True
        core = tokenizers.Tokenizer.from_str(json.dumps(description))
        core.encode_special_tokens = True  # which means: as if they were not special
        aliases = [
            tokenizers.AddedToken(
                self._alias(control["content"]),
                single_word=control["single_word"],
                lstrip=control["lstrip"],
                rstrip=control["rstrip"],
                normalized=control["normalized"],
            )
            for control in controls
        ]
        core.add_tokens(aliases)
        original_ids = {core.token_to_id(self._alias(text)): token for text, token in self._ids.items()}
        return core, original_ids
