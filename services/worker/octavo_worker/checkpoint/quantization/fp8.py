"""`fp8`: [outputs, inputs], with a scale for each block, as DeepSeek and Qwen write it, or for the tensor."""

from octavo_worker.checkpoint.loader import Tensors
from octavo_worker.checkpoint.quantization.floats import read_fp8
from octavo_worker.checkpoint.quantization.layout import CodedLayer
from octavo_worker.checkpoint.quantization.schemes import Fp8

_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # both multiply the codes


def read_layer(scheme: Fp8, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """None if that layer is stored dense."""
    for scale in _SCALE_NAMES:
        if f"{name}.{scale}" in checkpoint:
            return read_fp8(
                checkpoint,
                weight=f"{name}.weight",
                scale=f"{name}.{scale}",
                outputs=outputs,
                inputs=inputs,
                block=scheme.weight_block_size,
            )
    return None
