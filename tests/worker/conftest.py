"""The kernel tests run on the CPU's kernels and on Triton's: interpreted, or with `OCTAVO_TEST_CUDA=1` on a GPU."""

import os

import pytest
import torch

from tests.support import drafts
from tests.support.kernels import triton_kernels

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

IN_16_BITS = ["triton-bfloat16", "triton-float16"]
KINDS = IN_16_BITS if ON_GPU else ["cpu", "triton-float32", "triton-float16"]


@pytest.fixture(params=KINDS)
def kernels(request):
    torch.manual_seed(0)
    if request.param == "cpu":
        from octavo_worker.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads=2)
    dtype = getattr(torch, request.param.removeprefix("triton-"))
    return triton_kernels(torch.device("cuda" if ON_GPU else "cpu"), dtype)


@pytest.fixture(params=IN_16_BITS if ON_GPU else ["triton-bfloat16"])
def gpu_kernels(request):
    """Triton's in 16 bits, as a GPU runs them by default."""
    torch.manual_seed(0)
    dtype = getattr(torch, request.param.removeprefix("triton-"))
    return triton_kernels(torch.device("cuda" if ON_GPU else "cpu"), dtype)


@pytest.fixture(params=["ahead"] if ON_GPU else ["in step", "ahead"])
def draft_tokens(request):
    """Makes every draft as long as it can be. Its value says how many tokens were proposed, and how many accepted."""
    with drafts.at_any_cost(), drafts.a_step_ahead(request.param == "ahead"), drafts.counted() as counts:
        yield counts
