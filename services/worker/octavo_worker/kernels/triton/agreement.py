"""Comparing two kernels on random rows. That they give the same bits was seen on an H100, and is promised nowhere."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo_runtime.errors import first_line
from octavo_worker.kernels.triton.launch import UnfitKernelError


def random_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(rows, width, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))


def find_fault(run: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Why a kernel may not be used, if there is a reason."""
    try:
        found = run()
    except torch.OutOfMemoryError:
        raise
    except (UnfitKernelError, RuntimeError, ValueError) as error:  # torch refuses a shape with either of the last two
        return f"cannot run ({first_line(error)})"
    return "gives other bits" if (found.view(torch.int16) != expected.view(torch.int16)).any() else None
