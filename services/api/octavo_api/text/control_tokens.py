"""Keeps a user's text from forging the chat format: where it spells a control token, that stays text.

Such spellings pass through the template under an alias. Afterwards they get their letters back, while the template's
own control tokens take aliases, which a second tokenizer knows and no user can guess.
"""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo_api.text.tokenizer import Tokenizer

_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True)
class RenderedChat:
    text: str
    aliased: str | None = None  # only if a user spelt a control token
    prefill: str = ""  # the message that the model is to continue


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
        longest_first = sorted(self._ids, key=len, reverse=True)  # since one may begin with another
        self._spelling_pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)
        self._alias_pattern = re.compile(rf"{self._alias_prefix}(\d+)Z")

    def hide(self, value: Any) -> Any:
        """Replace every control token in a JSON value by its alias."""
        if isinstance(value, str):
            return self._spelling_pattern.sub(lambda match: self._alias(match[0]), value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def reveal(self, rendered: str) -> RenderedChat:
        """From a template's output for messages that were hidden."""
        parts = self._alias_pattern.split(rendered)  # the odd ones are the ids in aliases
        if len(parts) == 1:
            return RenderedChat(text=rendered)
        parts[1::2] = (self._spellings[int(token)] for token in parts[1::2])
        text = "".join(parts)
        parts[::2] = map(self.hide, parts[::2])
        return RenderedChat(text=text, aliased="".join(parts))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """For `RenderedChat.aliased`."""
        core, original_ids = self._second_tokenizer
        tokens = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return [original_ids.get(token, token) for token in tokens]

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
