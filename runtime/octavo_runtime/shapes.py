"""Models that are only a shape, for benchmarks that download nothing. Their weights are random."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from octavo_runtime import __version__
from octavo_runtime.addresses import private_folder
from octavo_runtime.errors import StartupError

PREFIX = "shape:"

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings"),
)
# Each has the named model's dimensions, and is a plain Llama unless it has experts.
_SHAPES = {
    "llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8, 128, 131072, False),
    "qwen3-0.6b": (151936, 1024, 3072, 28, 16, 8, 128, 40960, True),
    "qwen3-30b-a3b": (151936, 2048, 6144, 48, 32, 4, 128, 40960, False),
    "toy": (300, 64, 96, 2, 4, 2, 16, 256, False),
    "toy-experts": (300, 64, 96, 1, 4, 2, 16, 256, False),
}
_QWEN3_MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
_EXPERTS = {
    "qwen3-30b-a3b": _QWEN3_MOE | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "toy-experts": _QWEN3_MOE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """A token for each byte, and then numbers to fill the vocabulary."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *(f" {token}" for token in range(256, vocab_size))]
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": [], "byte_fallback": True}
    return {"added_tokens": [], "model": model, "decoder": {"type": "ByteFallback"}}


def shape_folder(name: str) -> Path:
    shape = name.removeprefix(PREFIX).lower()
    if shape not in _SHAPES:
        raise StartupError(f"there is no {name}; the built-in shapes are {', '.join(PREFIX + s for s in _SHAPES)}")
    config: dict[str, Any] = dict(zip(_FIELDS, _SHAPES[shape], strict=True))
    files = {
        "config.json": config | {"model_type": "llama", "dtype": "bfloat16"} | _EXPERTS.get(shape, {}),
        "tokenizer.json": _tokenizer(config["vocab_size"]),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
        },
    }
    folder = private_folder() / f"{shape}-{__version__}"
    folder.mkdir(exist_ok=True)
    for file_name, content in files.items():
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:  # other services read it meanwhile
            json.dump(content, draft)
        os.replace(draft.name, folder / file_name)
    return folder
