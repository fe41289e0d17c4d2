"""Keeps a request's text from forging the chat format: where it spells a control token, that stays text.

Such spellings pass through the template under an alias. Afterwards they get their letters back, while the template's
own control tokens take aliases, which a second tokenizer knows and no user can guess.
"""

import itertools
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers

from octavo_api.errors import InvalidRequestError
from octavo_api.text.prompt_images import PromptImages
from octavo_api.text.templates.capabilities import REASONING_EFFORTS
from octavo_api.text.tokenization.tokenizer import Tokenizer, encode_within_limits

MAX_CONTROL_TOKENS = 1 << 18  # each becomes an alias of some 30 characters
_WINDOW = 1 << 16  # characters for one search, which holds the interpreter
_MATCHES_NOTHING = "(?!)"
_BETWEEN_VALUES = re.compile(r"""[^\s'"{}%]+""")  # in a template's source, a text beside which it may write a value
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation")
# Templates compare these, or mean to make a control token of them, as with `<|{{ role }}|>`.
_KEYWORDS = {"role": _ROLES, "type": ("function",), "reasoning_effort": REASONING_EFFORTS}
_WITH_FIELDS = ("tool_calls", "function")  # whose keys, like a message's, templates look up and do not write


@dataclass(frozen=True)
class RenderedChat:
    text: str
    aliased: str | None = None  # only if the request spelt a control token
    prefill: str = ""  # the message that the model is to continue
    images: PromptImages | None = None  # which the text has laid out
    needs_answer: bool = False  # by the variable `force_nonempty_content`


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
        # No control token is read across a seam. It sorts before any letter, so that keys keep their order.
        self._seam = f"!{self._alias_prefix}Z"
        self._alias_pattern = re.compile(rf"(?i){self._seam}|{self._alias_prefix}(\d+)Z")  # a template may change case
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._initial_pattern = re.compile(_longest_of({text[0] for text in self._ids}))
        rests, self._parts_of_rests = self._continuations(template)
        self._rest_pattern = re.compile(_longest_of(rests))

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
        tokens = encode_within_limits(core, text, add_special_tokens)
        return [original_ids.get(token, token) for token in tokens]

    def _hidden(self, value: Any, counter: Iterator[int], has_fields: bool = True) -> Any:
        if isinstance(value, str):
            return self._with_seams(self._hidden_text(value, counter))
        if isinstance(value, Trusted):
            return self._with_seams(self._hidden_text(value.text, counter, kept=value.spellings))
        if isinstance(value, Mapping):
            return dict(self._hidden_item(key, item, counter, has_fields) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [self._hidden(item, counter, has_fields) for item in value]
        return value

    def _hidden_item(self, key: Any, item: Any, counter: Iterator[int], is_field: bool) -> tuple[Any, Any]:
        if not (is_field and str(key).isidentifier()):
            return self._hidden(key, counter), self._hidden(item, counter, has_fields=False)
        return key, item if item in _KEYWORDS.get(key, ()) else self._hidden(item, counter, key in _WITH_FIELDS)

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

    def _continuations(self, template: str) -> tuple[set[str], set[str]]:
        """The rests of the tokens that it may begin before a value, as `<{{ key }}>` does, and their beginnings."""
        texts = set(_BETWEEN_VALUES.findall(self._spelling_pattern.sub(" ", template).lower()))
        lengths = range(1, self._longest_spelling)
        openings = {text[-length:] for text in texts for length in lengths}
        closings = {text[:length] for text in texts for length in lengths}
        rests = {text[n:] for text in map(str.lower, self._ids) for n in range(1, len(text)) if text[:n] in openings}
        cuts = [(rest[:n], rest[n:]) for rest in rests for n in range(1, len(rest))]
        # Half a name counts only if the template has the other half, or `object` would for `<|object_ref_start|>`.
        return rests, {part for part, end in cuts if end in closings or not (part + end[0]).isidentifier()}

    def _with_seams(self, text: str) -> str:
        """It must neither begin a control token at its end, nor go on with one that the template has begun."""
        start = len(text) - len(text.lstrip())
        end = len(text.rstrip())
        tail = self._initial_pattern.finditer(text, max(end - self._longest_spelling, 0))
        places = [initial.end() for initial in tail if text[initial.start() : end] in self._beginnings]
        places = [] if text.isidentifier() else places  # a template may compare such a word
        head = text[start : min(end, start + self._longest_spelling)].lower()
        if self._rest_pattern.match(head):
            places.insert(0, start)
        elif head in self._parts_of_rests:
            places.append(end)
        return self._seam.join(text[a:b] for a, b in itertools.pairwise([0, *places, len(text)]))

    def _alias(self, spelling: str) -> str:
        return f"{self._alias_prefix}{self._ids[spelling]}Z"

    @cached_property
    def _second_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """One that reads control tokens as plain text and aliases as tokens, and the real id for each alias's."""
        core = tokenizers.Tokenizer.from_str(self._tokenizer.json)
        controls = [added for added in core.get_added_tokens_decoder().values() if added.content in self._ids]

        def like(added: Any, content: str) -> Any:
            options = {name: getattr(added, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            return tokenizers.AddedToken(content, **options)

        core.add_special_tokens([like(added, added.content) for added in controls if not added.special])
        core.add_tokens([like(added, self._alias(added.content)) for added in controls])
        core.encode_special_tokens = True  # which means: as if they were not special
        original_ids = {core.token_to_id(self._alias(text)): token for text, token in self._ids.items()}
        return core, original_ids
