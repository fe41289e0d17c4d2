"""Small models that embed or score, and what transformers makes of them."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.shapes.basic import TOKENIZER_SIZE
from tests.support.tiny_models import sentencepiece_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {
    "vocab_size": TOKENIZER_SIZE,
    "hidden_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 72,
    "max_position_embeddings": 402,
}


def save_body(folder, architecture, **changes):
    """With every tensor random."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | changes))
    for name, tensor in model.state_dict().items():
        tensor.normal_(mean=float(name.lower().endswith("norm.weight")), std=0.15)
    model.save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return model.eval()


def save_modules(folder, pooling, *later, encoding="utf-8"):
    """The files of sentence-transformers."""
    names = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{n}_{name}" * bool(n), "type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(names)
    ]
    (Path(folder) / "modules.json").write_text(json.dumps(modules), encoding=encoding)
    (Path(folder) / "1_Pooling").mkdir(exist_ok=True)
    (Path(folder) / "1_Pooling/config.json").write_text(json.dumps(pooling), encoding=encoding)


@torch.no_grad()
def reference_vector(model, tokens, mode, types=()):
    """`mode` is one of sentence-transformers', or None for a classifier's logit."""
    inputs = {"input_ids": torch.tensor([tokens])} | ({"token_type_ids": torch.tensor([types])} if types else {})
    if mode is None:
        return model(**inputs).logits[0]
    hidden = model.base_model(**inputs).last_hidden_state[0]
    return {"cls": hidden[0], "mean": hidden.mean(0), "lasttoken": hidden[-1]}[mode]
