"""NVIDIA's ModelOpt: FP8 or NVFP4. A checkpoint may mix them, and each layer's tensors tell which it is."""

from octavo_worker.checkpoint.loader import Tensors
from octavo_worker.checkpoint.quantization.floats import read_fp8, read_nvfp4, read_tensor_scale
from octavo_worker.checkpoint.quantization.layout import CodedLayer
from octavo_worker.checkpoint.quantization.schemes import ModelOpt


def read_layer(scheme: ModelOpt, checkpoint: Tensors, name: str, outputs: int, inputs: int) -> CodedLayer | None:
    """None if that layer is stored dense."""
    weight = f"{name}.weight"
    scale = f"{name}.weight_scale"
    if scale not in checkpoint:
        return None
    if f"{name}.weight_scale_2" not in checkpoint:
        return read_fp8(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs, block=None)
    factor = read_tensor_scale(checkpoint, f"{name}.weight_scale_2")
    return read_nvfp4(checkpoint, weight=weight, scale=scale, outputs=outputs, inputs=inputs, factor=factor)
