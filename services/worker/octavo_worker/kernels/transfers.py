"""Copies between the host and the device that never make the host wait. On a CPU they are plain copies."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(target: Tensor, values: Tensor | np.ndarray | Sequence[float]) -> Tensor:
    """Copy into `target`. `values` may change at once: torch keeps a pinned copy until the device has read it."""
    source = torch.as_tensor(values, dtype=target.dtype)
    if target.is_cuda:
        source = source.pin_memory()
    return target.copy_(source, non_blocking=True)


class Event:
    """The end of the work that has been queued so far. On a CPU that is done already."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def is_done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class Moment:
    """When the device gets to the end of the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._nanoseconds = time.perf_counter_ns()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def microseconds_since(self, earlier: "Moment") -> int:
        """At least 1. It waits until the moment has come."""
        if self._event is None or earlier._event is None:
            return 1 + (self._nanoseconds - earlier._nanoseconds) // 1000
        self._event.synchronize()
        return 1 + int(1000 * earlier._event.elapsed_time(self._event))


class Download:
    """Tensors on their way to pinned memory, after the work that was queued before them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrival = Event(tensors[0].device)

    def wait(self) -> list[Tensor]:
        self._arrival.wait()
        return self._copies
