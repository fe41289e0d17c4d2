import codecs
from collections.abc import Collection, Sequence

from octavo_api.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens
_LONGEST_PREAMBLE = 256  # hidden tokens before a text's start; each choice looks at them


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._held = b""
        self._at_start = len(prompt) <= _LONGEST_PREAMBLE and all(token in hidden for token in prompt)
        if not self._at_start:
            for token in prompt[-_LONGEST_CHARACTER:]:
                self.add(token)  # the output may finish a character that the prompt began

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._tokenizer.token_bytes(token)
        if self._at_start:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(token)
        text, num_used = codecs.utf_8_decode(data, "replace", False)  # not final, so it leaves an unfinished end
        self._held = data[num_used:]
        return text

    def flush(self) -> str:
        """U+FFFD for the bytes that were never completed."""
        held = self._held
        self._held = b""
        return held.decode(errors="replace")
