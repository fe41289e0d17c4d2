import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.text.tokenization.special_tokens import InputTemplate, loading_options, restore_special_tokens
from octavo_api.threads import check_wanted
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles

# To encode, the Rust core takes some 80 bytes for a byte, and 300 for a token.
MAX_ENCODED_BYTES = 12 << 20
MAX_ENCODED_TOKENS = 1 << 21
MAX_DECODED_BYTES = 1 << 24
MAX_DECODED_TOKENS = 1 << 21
_COUNTED_AT_ONCE = 1 << 16  # characters
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"
_UNFINISHED = "\ufffd"  # how the core decodes a part of a character


def _load(files: ModelFiles) -> Any:
    """AutoTokenizer asks to run a class that only the folder's code defines, even where a file says all."""
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    stated = files.read_json("tokenizer_config.json") or {}
    names_code = "auto_map" in stated and not tokenizer_class_from_name(str(stated.get("tokenizer_class")))
    needs_no_class = files.has("tokenizer.json") or files.has("tiktoken.model")
    loader: Any = TokenizersBackend if names_code and needs_no_class else AutoTokenizer
    return loader.from_pretrained(files.folder, trust_remote_code=False, **loading_options(files))


class Tokenizer:
    """transformers' tokenizer, with the hot paths going straight to its Rust core."""

    def __init__(self, files: ModelFiles, model: ModelFiles | None = None) -> None:
        """`model` is the one that it serves, if that has other files."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        if not files.tokenizer_hash():
            raise StartupError(f"model {files.name!r} has no tokenizer files: name some with --tokenizer")
        self.model_type = (model or files).model_type
        try:
            self.transformers = _load(files)
            self._has_restored_bos = restore_special_tokens(self.transformers, files, model or files)
            # Our own copy, since transformers reconfigures its core for each call that a user makes.
            backend = self.transformers.backend_tokenizer
            backend.no_truncation()
            backend.no_padding()
            self.json: str = backend.to_str()  # kept, since writing it holds the interpreter
            self._core = type(backend).from_str(self.json)
        except Exception as error:  # the Rust core raises plain Exception
            raise StartupError(f"cannot load the tokenizer of {files.name!r}: {first_line(error)}") from None
        if not self.transformers.chat_template:  # a model that takes images may keep it with their processor
            self.transformers.chat_template = (files.read_json("chat_template.json") or {}).get("chat_template")
        vocabulary = self._core.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))  # in characters
        self._added = self._core.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.token_bytes = cache(self._spell)
        decoder = self._core.decoder
        is_byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
        self._byte_of_letter = {letter: byte for byte, letter in bytes_to_unicode().items()} if is_byte_level else {}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = encode_within_limits(self._core, text, add_special_tokens)
        # With files that add no BOS, clients write their own.
        if add_special_tokens and self._has_restored_bos and tokens[1:2] == tokens[:1]:
            del tokens[0]
        return tokens

    def input_template(self, num_texts: int) -> InputTemplate:
        return InputTemplate(self._core.encode(*["a"] * num_texts))

    def decode(self, tokens: Sequence[int]) -> str:
        if len(tokens) > MAX_DECODED_TOKENS:
            raise InvalidRequestError("tokens", f"there are {len(tokens)}, and the most is {MAX_DECODED_TOKENS}")
        may_be_long = len(tokens) * self.longest_token > MAX_DECODED_BYTES
        if may_be_long and sum(len(self.token_bytes(token)) for token in tokens) > MAX_DECODED_BYTES:
            raise InvalidRequestError("tokens", f"their text has more than {MAX_DECODED_BYTES} bytes")
        text: str = self._core.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def first_token_bytes(self, token: int) -> bytes:
        """What one token adds at the start of a text, where SentencePiece drops the space before a word."""
        text = self.decode([token])
        if _UNFINISHED not in text:
            return text.encode()
        spelling = self.token_bytes(token)
        return spelling if text.startswith(" ") else spelling.removeprefix(b" ")

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def added_tokens(self) -> dict[str, int]:
        return {added.content: token for token, added in self._added.items()}

    def _spell(self, token: int) -> bytes:
        """What one token adds in the middle of a text, which need not be whole characters."""
        piece: str = self._core.id_to_token(token) or ""
        if token in self._added:
            # The decoder sees added tokens too. It may treat a text's first token apart, hence the second.
            text = self.decode([token, token])[len(self.decode([token])) :]
            if self._core.decoder is not None and _UNFINISHED not in text:
                return text.encode()
            if not _BYTE_FALLBACK.fullmatch(piece):
                return piece.encode()
        if all(letter in self._byte_of_letter for letter in piece):
            return bytes(self._byte_of_letter[letter] for letter in piece)
        if byte_fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte_fallback[1])
        return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()


def encode_within_limits(core: Any, text: str, add_special_tokens: bool) -> list[int]:
    size = len(text.encode())
    if size > MAX_ENCODED_BYTES:
        raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_ENCODED_BYTES} bytes")
    if size > MAX_ENCODED_TOKENS:  # a token has at least a byte
        _check_count(core, text)
    ids: list[int] = _encoding(core, text, add_special_tokens).ids
    return ids


def _check_count(core: Any, text: str) -> None:
    """Pieces serve only for counting, since a cut can change the tokens around it."""
    count = 0
    for start in range(0, len(text), _COUNTED_AT_ONCE):
        count += len(_encoding(core, text[start : start + _COUNTED_AT_ONCE], add_special_tokens=False))
        if count > MAX_ENCODED_TOKENS:
            raise InvalidRequestError(None, f"a text to tokenize may have at most {MAX_ENCODED_TOKENS} tokens")


def _encoding(core: Any, text: str, add_special_tokens: bool) -> Any:
    check_wanted()
    # Only the batch call releases the GIL.
    return core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
