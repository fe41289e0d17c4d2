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


@dataclass(frozen=True)
class RenderedChat:
    text: str
    aliased: str | None = None  # only if a user spelt a control token
    prefill: str = ""  # the message that the model is to continue


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes, such as `<tool_response>`."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer, self._prefix = tokenizer, f"Z{secrets.token_hex(12)}"
        added = tokenizer.added_tokens()
        self._ids = {
            text: token
            for text, token in added.items()
            if token in tokenizer.special_ids or (text.strip() and text in template)
        }
        self._spellings = {token: text for text, token in self._ids.items()}
        self._spelt = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._aliased = re.compile(rf"{self._prefix}(\d+)Z")

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelt.sub(lambda match: self._alias(match[0]), value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def reveal(self, rendered: str) -> RenderedChat:
        parts = self._aliased.split(rendered)
        if len(parts) == 1:
            return RenderedChat(rendered)
        parts[1::2] = (self._spellings[int(token)] for token in parts[1::2])
        text = "".join(parts)
        parts[::2] = map(self.hide, parts[::2])
        return RenderedChat(text, "".join(parts))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """For `RenderedChat.aliased`."""
        core, originals = self._second_tokenizer
        tokens = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return [originals.get(token, token) for token in tokens]

    def _alias(self, spelling: str) -> str:
        return f"{self._prefix}{self._ids[spelling]}Z"

    @cached_property
    def _second_tokenizer(self) -> tuple[Any, dict[int, int]]:
        import tokenizers

        description = json.loads(self._tokenizer.to_json())
        controls = [added for added in description["added_tokens"] if added["content"] in self._ids]
        for added in controls:
            added["special"] = True
        core = tokenizers.Tokenizer.from_str(json.dumps(description))
        core.encode_special_tokens = True
        traits = "single_word", "lstrip", "rstrip", "normalized"
        core.add_tokens(
            [
                tokenizers.AddedToken(self._alias(c["content"]), **{trait: c[trait] for trait in traits})
                for c in controls
            ]
        )
        return core, {core.token_to_id(self._alias(text)): token for text, token in self._ids.items()}
