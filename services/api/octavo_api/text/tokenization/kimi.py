"""Kimi's tokenizer, from tiktoken's file of ranks. All else about it is in its folder's code, which never runs."""

import base64
from typing import Any

from octavo_runtime.model_files import ModelFiles

_CLASS_NAME = "TikTokenTokenizer"  # as tokenizer_config.json has it
_NUM_RESERVED = 256  # ids after the ranks, of which tokenizer_config.json names a few
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# What a text is split into, before any merge.
_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def loading_options(files: ModelFiles) -> dict[str, Any]:
    """Left to itself, transformers would split texts by another model's pattern."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    stated = files.read_json("tokenizer_config.json") or {}
    if stated.get("tokenizer_class") != _CLASS_NAME:
        raise ValueError(f"tiktoken.model is read only as Kimi's, whose tokenizer_class is {_CLASS_NAME}")
    lines = map(bytes.split, (files.folder / "tiktoken.model").read_bytes().splitlines())
    try:
        ranks = {base64.b64decode(piece): int(rank) for piece, rank in filter(None, lines)}
    except ValueError:
        raise ValueError("tiktoken.model must have a token in base64 and its rank on each line") from None
    named = stated.get("added_tokens_decoder", {})
    num_ranks = min(map(int, named), default=len(ranks))
    if sorted(ranks.values()) != list(range(num_ranks)):  # or the special tokens would take other ids
        raise ValueError(f"tiktoken.model must have each rank below {num_ranks} once: it may be cut off")
    converter: Any = TikTokenConverter(pattern="|".join(_PIECES))
    converter.load_tiktoken_bpe = lambda _: ranks  # its own needs tiktoken, which caches a file by its path alone
    ids = range(len(ranks), len(ranks) + _NUM_RESERVED)
    reserved = {str(token): {"content": f"<|reserved_token_{token}|>", "special": True} for token in ids}
    return {"tokenizer_object": converter.converted(), "added_tokens_decoder": reserved | named, "vocab_file": ""}
