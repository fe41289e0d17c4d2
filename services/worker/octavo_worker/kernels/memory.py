"""Where matrices and the KV cache lie: in memory that a sleeping worker gives back, while its addresses stay."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

_ARENA_BYTES = 256 << 20


class Region(Protocol):
    """A range of addresses, which recorded steps may hold. It starts as zeros."""

    size: int

    def as_tensor(self) -> Tensor:
        """Its bytes. They keep the addresses reserved."""

    def release(self, keep: bool) -> None:
        """Give back its memory. With `keep`, its content waits in host memory. No kernel may touch it meanwhile."""

    def restore(self) -> None:
        """It holds what was kept, or else zeros. Nothing happens to one that was not released."""


class HostRegion:
    """Straight from the system, and not resident until it is written."""

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        """Steps stream faster through huge pages, but a virtual machine may take four times as long to supply them."""
        self.size = size
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if huge_pages:
            with contextlib.suppress(AttributeError, OSError):  # not on every system
                self._mapping.madvise(mmap.MADV_HUGEPAGE)

    def as_tensor(self) -> Tensor:
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self, keep: bool) -> None:
        if not keep:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """The system gives a page back as soon as it is touched."""


def untouched(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros in a region of their own."""
    return HostRegion(math.prod(shape) * dtype.itemsize).as_tensor().view(dtype).view(shape)


class Memory:
    """torch's own, which has no regions to give back."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._collected: list[Region] | None = None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        found = self._take(math.prod(shape) * dtype.itemsize)
        return torch.zeros(shape, dtype=dtype, device=self.device) if found is None else found.view(dtype).view(shape)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        found = self._take(math.prod(shape) * dtype.itemsize)
        return torch.empty(shape, dtype=dtype, device=self.device) if found is None else found.view(dtype).view(shape)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Region]]:
        """The list gets the regions of what is allocated meanwhile. They hold nothing else."""
        self._collected = []
        try:
            yield self._collected
        finally:
            self._collected = None

    def _take(self, size: int) -> Tensor | None:
        """Zeroed bytes in a region, or None to leave them to torch."""
        return None

    def _open(self, region: Region) -> Tensor:
        if self._collected is not None:
            self._collected.append(region)
        return region.as_tensor()


class HostMemory(Memory):
    def __init__(self, is_packed: bool = True) -> None:
        """If packed, tensors lie end to end on huge pages. Otherwise each is freed on its own."""
        super().__init__(torch.device("cpu"))
        self._is_packed = is_packed
        self._free: Tensor | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Region]]:
        self._free = None
        try:
            with super().collecting() as regions:
                yield regions
        finally:
            self._free = None

    def _take(self, size: int) -> Tensor:
        aligned = -(-size // 64) * 64
        if self._free is None or aligned > len(self._free):
            least_bytes = _ARENA_BYTES if self._is_packed else 1
            self._free = self._open(HostRegion(max(aligned, least_bytes), huge_pages=self._is_packed))
        taken = self._free[:size]
        self._free = self._free[aligned:]
        return taken
