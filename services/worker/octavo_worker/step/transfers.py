"""Copies between the host and the device that never make the host wait. On a CPU they are plain copies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(target: Tensor, values: np.ndarray | Sequence[float]) -> Tensor:
    """Copy into `target`. `values` may change at once: torch keeps a pinned copy until the device has read it."""
    source = torch.as_tensor(values, dtype=target.dtype)
    if target.is_cuda:
        source = source.pin_memory()
    return target.copy_(source, non_blocking=True)


class Download:
    """Tensors on their way to pinned memory, after the work that was queued before them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def wait(self) -> list[Tensor]:
        if self._done is not None:
            self._done.synchronize()
        return self._copies
