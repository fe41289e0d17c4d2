"""The scales that a checkpoint's maker found for a KV cache in FP8."""

import math

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Checkpoint, Weights

# As compressed-tensors, ModelOpt and their older releases name them, within an attention layer.
_NAMES = ("{part}_scale", "{part}_proj.{part}_scale", "{part}_proj.output_scale", "attn.{part}_scale", "kv_scale")


def cache_scale(weights: Weights, attention: str, part: str) -> float:
    """`part` is "k" or "v". It is 1 if the checkpoint has none."""
    if not isinstance(weights, Checkpoint):
        return 1.0
    names = (f"{attention}.{name.format(part=part)}" for name in _NAMES)
    name = next((name for name in names if name in weights), None)
    if name is None:
        return 1.0
    scales = weights.read(name, *weights.shape(name))
    if scales.numel() != 1 or not 0 < scales.item() < math.inf:
        found = scales.item() if scales.numel() == 1 else f"{scales.numel()} numbers"
        raise StartupError(f"--kv-cache-dtype fp8 takes one positive scale for a layer, and {name} is {found}")
    return scales.item()
