"""A tiny random model for each method of speculation, with its drafter."""

from tests.support import chains, dflash, mtp
from tests.support.tiny_models import random_model, save_model

METHODS = ["auto", "ngram", "mtp", "assistant", "eagle3", "dflash", "dspark", "draft_model"]
# The tokens of "a" and "c". With only these to choose from, even a random drafter is often right.
A, C = 260, 262
# It often forbids one of the two, which no drafter knows.
PATTERN = "(ac|ca|aa){200}"

_DRAFTERS = {
    "assistant": ("gemma4_text", {}, chains.Assistant),
    "eagle3": ("qwen3", {"num_hidden_layers": 4}, chains.Eagle3),
    "dflash": ("llama", {}, dflash.Reference),
    "dspark": ("qwen3", {}, lambda *arguments: dflash.Reference(*arguments, is_dspark=True)),
}


def save_for(method, folder):
    """The model's folder, and the value of `--speculative-config`. With `auto`, the model has an MTP head."""
    model, drafter = folder / "model", folder / "drafter"
    if method in ("auto", "mtp"):
        return mtp.Reference(model, "glm4_moe").folder, {"method": method}
    if method == "ngram":
        return save_model(model), {"method": method}
    if method == "draft_model":
        return save_model(model), {"method": method, "model": save_model(drafter, num_hidden_layers=1)}
    family, changes, save_drafter = _DRAFTERS[method]
    save_drafter(drafter, random_model(family, **changes))
    config = {"method": "mtp" if method == "assistant" else method, "model": str(drafter)}
    return save_model(model, family, **changes), config
