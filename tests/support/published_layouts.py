"""Writes a small model's layers as published checkpoints store theirs, and the same weights expanded.

Each layout takes a dense weight. It gives the tensors by the ends of their names, and the weight that they stand for.
"""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.kernels import FLOAT4_VALUES


def _block_peaks(weight, rows, columns):
    """Each is raised at random, so that a scale from the wrong block shows."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    return peaks * (1 + torch.rand_like(peaks))


def _spread(scales, weight, rows, columns):
    whole = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return whole[: weight.shape[0], : weight.shape[1]]


def _powers_of_two(scales):
    return scales.log2().ceil().exp2()


def _float4(values):
    """Two codes in a byte, with the first in its low half; and their values."""
    codes = (values[..., None] - FLOAT4_VALUES).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FLOAT4_VALUES[codes]


def fp8_blocks(weight, ending, scale_dtype):
    """DeepSeek's and GLM's, with `scale_fmt: ue8m0`."""
    scales = _powers_of_two(_block_peaks(weight, 128, 128) / 448)
    spread = _spread(scales, weight, 128, 128)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {".weight": codes, ending: scales.to(scale_dtype)}, codes.float() * spread


def deepseek_fp4(weight):
    scales = _powers_of_two(_block_peaks(weight, 1, 32) / 6)
    spread = _spread(scales, weight, 1, 32)
    packed, values = _float4(weight / spread)
    return {".weight": packed.view(torch.int8), ".scale": scales.to(torch.float8_e8m0fnu)}, values * spread


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448 * (1 + torch.rand(()))
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale": scale, ".input_scale": torch.rand(())}, codes.float() * scale


def modelopt_nvfp4(weight):
    peaks = _block_peaks(weight, 1, 16)
    factor = peaks.max() / (6 * 448)
    scales = (peaks / (6 * factor)).to(torch.float8_e4m3fn)
    spread = _spread(scales, weight, 1, 16) * factor
    packed, values = _float4(weight / spread)
    tensors = {".weight": packed, ".weight_scale": scales, ".weight_scale_2": factor, ".input_scale": torch.rand(())}
    return tensors, values * spread


def packed_int4(weight):
    """Kimi's: compressed-tensors' symmetric groups of 32."""
    scales = (_block_peaks(weight, 1, 32) / 7).bfloat16()
    spread = _spread(scales, weight, 1, 32)
    values = (weight / spread).round()
    codes = (values + 8).to(torch.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    return {".weight_packed": words, ".weight_scale": scales, ".weight_shape": shape}, values * spread


def write_quantized(expanded, quantized, layouts):
    """`expanded` holds a dense model, and is rewritten. A layer takes the first of `layouts` whose pattern it has."""
    torch.manual_seed(0)
    shutil.copytree(expanded, quantized)
    dense = {name: tensor.clone() for name, tensor in load_file(expanded / "model.safetensors").items()}
    stored = dict(dense)
    used = set()
    for name in dense:
        layer = name.removesuffix(".weight")
        if pattern := next((pattern for pattern in layouts if layer != name and re.search(pattern, layer)), None):
            tensors, dense[name] = layouts[pattern](stored.pop(name))
            stored |= {layer + ending: tensor for ending, tensor in tensors.items()}
            used.add(pattern)
    assert used == layouts.keys()
    save_file(dense, expanded / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
