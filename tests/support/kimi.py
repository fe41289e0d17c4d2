"""A stand-in for Kimi's tokenizer: its files, with a few merges that would cross each place where it splits a text."""

import base64
import json

_MERGES = ["ab", "aB", "12", "34", "123", "1234", "'s", "b's", "ab's", "  "]
_CHINESE = "\u4e2d".encode()
_PIECES = [*(bytes([byte]) for byte in range(256)), *map(str.encode, _MERGES), _CHINESE[:2], _CHINESE, _CHINESE + b"a"]
RANKS = {piece: rank for rank, piece in enumerate(_PIECES)}
# With gaps between the ids, as in the published files.
NAMED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<think>": 22, "</think>": 23, "[UNK]": 254, "[PAD]": 255}
ADDED = {text: len(RANKS) + offset for text, offset in NAMED.items()}


def save_kimi_tokenizer(folder, **changes):
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in RANKS.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('code from the folder ran')")
    added = {
        token: {"content": text, "normalized": False, "special": "think" not in text} for text, token in ADDED.items()
    }
    stated = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "pad", "unk")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | changes))
