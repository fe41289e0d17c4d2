from collections.abc import Sequence

from octavo_api.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_MAX_CONTEXT = 8
_MAX_HELD = 32  # bounds the work on a run of bytes that never become characters


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character.

    A token's text can depend on what precedes it (SentencePiece drops a leading space), so each is decoded together
    with a little context, and the context's own text is cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._window: list[int] = []  # the context, then the tokens held back
        self._context_length = self._context_characters = 0
        self._set_context([token for token in prompt[-_MAX_CONTEXT:] if token not in self._skipped])

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE) and len(self._window) - self._context_length < _MAX_HELD:
            return ""
        new_text = text[self._context_characters :]
        self._set_context(self._window[-_MAX_CONTEXT:])
        return new_text

    def flush(self) -> str:
        """What is held back, with U+FFFD for the bytes that were never completed."""
        held = len(self._window) > self._context_length
        return self._decode(self._window)[self._context_characters :] if held else ""

    def _set_context(self, tokens: list[int]) -> None:
        """Keep the shortest tail of `tokens` that is whole characters, if there is one."""
        text = ""
        for length in range(1, len(tokens) + 1):
            text = self._decode(tokens[-length:])
            if _INCOMPLETE not in text:
                tokens = tokens[-length:]
                break
        self._window, self._context_length, self._context_characters = tokens, len(tokens), len(text)
