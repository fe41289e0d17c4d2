"""The kernel tests run on the CPU's kernels and on Triton's: interpreted, or with `OCTAVO_TEST_CUDA=1` on a GPU."""

import os

import numpy as np
import pytest
import torch

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# The interpreter's bfloat16 product is wrong.
KINDS = ["triton-bfloat16", "triton-float16"] if ON_GPU else ["cpu", "triton-float32", "triton-float16"]


def stand_in_tensor_core(builder, a, b, sums, *_):
    """Adds 16 exact products at a time. The interpreter's own BLAS rounds a row by where in the tile it lies."""
    total = sums.data
    for k in range(0, a.data.shape[1], 16):
        total = (total + a.data[:, k : k + 16].astype(np.float64) @ b.data[k : k + 16].astype(np.float64)).astype(
            np.float32
        )
    return type(sums)(total, sums.dtype)


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", stand_in_tensor_core)


@pytest.fixture(params=KINDS)
def kernels(request):
    torch.manual_seed(0)
    if request.param == "cpu":
        from octavo_worker.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads=2)
    from octavo_worker.kernels.triton import backend, graphs

    device, dtype = torch.device("cuda" if ON_GPU else "cpu"), getattr(torch, request.param.removeprefix("triton-"))
    return backend.TritonKernels(device, dtype, True, graphs.cuda_graphs if ON_GPU else graphs.stand_in_graphs)
