"""Inputs for kernels of any device."""

import torch

from octavo_worker.kernels.interface import Batch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(kernels, actual, expected, at_least=0.0):
    tolerance = max(TOLERANCES[kernels.dtype], at_least)
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance)


def activations(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def integers(kernels, values):
    return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)


def make_batch(kernels, rows, positions, history=((0,),), pages=((0,),), tiles=((0, 0),)):
    starts, sizes = zip(*tiles, *[(0, 0)] * (len(rows) - len(tiles)), strict=True)
    return Batch(*(integers(kernels, values) for values in (rows, positions, history, pages, starts, sizes)))


def is_triton(kernels):
    return type(kernels).__name__ == "TritonKernels"


def is_interpreted(kernels):
    return is_triton(kernels) and kernels.device.type == "cpu"


def pack(kernels, weight, bias=None):
    """In chunks that straddle the CPU's panels."""
    return kernels.pack(weight.split(41), *weight.shape, bias)
