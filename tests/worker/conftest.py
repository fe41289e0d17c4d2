import pytest
import torch

from octavo_worker.kernels.cpu.backend import CpuKernels


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return CpuKernels(threads=2)
