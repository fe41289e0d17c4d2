"""The special tokens around a text, and repairs where transformers' tokenizer is not the one that its model knows."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tokenizers.processors import TemplateProcessing

from octavo_api.text.tokenization import kimi
from octavo_runtime.model_files import ModelFiles

_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")
_NEED_BOS = "gemma4"  # how the model types begin whose tuned models leave it to their chat template


class _Piece(NamedTuple):
    text: int | None  # which text stands here; None for a special token
    token: int
    token_type: int


class InputTemplate:
    """What a tokenizer's post-processor makes of one text or a pair, such as `[CLS] A [SEP] B [SEP]`.

    The core's own `post_process` takes no token ids. When it truncates a pair, it also builds every combination of the
    parts that overflow, which takes gigabytes for two texts of 20,000 tokens.
    """

    def __init__(self, encoding: Any) -> None:
        """`encoding` is the tokenizer's for a sample. None stands for one text and nothing else."""
        self.pieces = [_Piece(text=0, token=0, token_type=0)]
        if encoding is not None:
            pieces = map(_Piece, encoding.sequence_ids, encoding.ids, encoding.type_ids)
            runs = itertools.groupby(pieces, key=lambda piece: piece.text)
            self.pieces = [piece for text, run in runs for piece in itertools.islice(run, None if text is None else 1)]
        self.size = sum(piece.text is None for piece in self.pieces)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The tokens and their types."""
        tokens: list[int] = []
        types: list[int] = []
        for piece in self.pieces:
            added = [piece.token] if piece.text is None else texts[piece.text]
            tokens += added
            types += [piece.token_type] * len(added)
        return tokens, types


def cut_to_fit(texts: Sequence[list[int]], room: int, side: Literal["left", "right"]) -> list[list[int]]:
    """One text or a pair, from which the longer loses its tokens first."""
    lengths = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        lengths = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
    return [
        text[:length] if side == "right" else text[max(len(text) - length, 0) :]
        for text, length in zip(texts, lengths, strict=True)
    ]


def loading_options(files: ModelFiles) -> dict[str, Any]:
    """Several of Mistral's tokenizer.json files split words by Llama's pattern, and tekken.json names no ends."""
    if _has_only(files, "tiktoken.model"):
        return kimi.loading_options(files)
    if _has_only(files, "tekken.json"):
        return {"fix_mistral_regex": False, "bos_token": "<s>", "eos_token": "</s>"}
    if files.model_type not in _MISTRAL_TYPES:
        return {}
    # The library's repair would replace any other first step too, such as SentencePiece's.
    steps = ((files.read_json("tokenizer.json") or {}).get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    # Either value also keeps it from choosing mistral-common's tokenizer, which has no Rust core.
    return {"fix_mistral_regex": steps[0].get("type") == "Split"}


def restore_special_tokens(tokenizer: Any, files: ModelFiles, model: ModelFiles) -> bool:
    """Have it add those that it leaves out, and say whether a BOS was one of them.

    transformers ignores `add_bos_token` and `add_eos_token` if there is a tokenizer.json.
    """
    stated = files.read_json("tokenizer_config.json") or {}
    # A bare SentencePiece model does not say so, but the families that have one were trained with BOS.
    if _has_only(files, "tokenizer.model") and "add_bos_token" not in stated:
        tokenizer.add_bos_token = True
    generates = model.pooling is None
    needs_bos = generates and model.model_type.startswith(_NEED_BOS)
    wants_bos = needs_bos or stated.get("add_bos_token", _has_only(files, "tekken.json")) is True
    wants_eos = stated.get("add_eos_token") is True and not generates  # an EOS would end a prompt before its answer

    core = tokenizer.backend_tokenizer
    core.no_padding()
    single = core.encode("a")
    has_opening = single.sequence_ids[:1] == [None]
    has_ending = single.sequence_ids[-1:] == [None]
    bos = tokenizer.bos_token_id if wants_bos and not has_opening else None
    eos = tokenizer.eos_token_id if wants_eos and not has_ending else None
    if bos is not None or eos is not None:
        core.post_processor = _with_ends(core, bos=bos, eos=eos)
    return bos is not None


def _has_only(files: ModelFiles, vocabulary: str) -> bool:
    return files.has(vocabulary) and not files.has("tokenizer.json")


def _with_ends(core: Any, bos: int | None, eos: int | None) -> TemplateProcessing:
    """The core's own special tokens, with these around each text. A template names a token by its id here."""
    tokens = {token for token in (bos, eos) if token is not None}

    def template(*texts: str) -> list[str]:
        pieces = []
        for text, token, token_type in InputTemplate(core.encode(*texts)).pieces:
            if text is None:
                tokens.add(token)
                pieces.append(f"{token}:{token_type}")
            else:
                pieces += [f"{name}:{token_type}" for name in (bos, f"${'AB'[text]}", eos) if name is not None]
        return pieces

    single = template("a")
    pair = template("a", "a")
    special = [{"id": str(token), "ids": [token], "tokens": [core.id_to_token(token)]} for token in sorted(tokens)]
    return TemplateProcessing(single=single, pair=pair, special_tokens=special)
