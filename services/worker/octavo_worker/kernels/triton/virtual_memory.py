"""GPU memory through CUDA's virtual memory API, which can unmap memory and map new memory at the same address."""

import ctypes
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import torch
from torch import Tensor

from octavo_worker.kernels.memory import Memory

# From cuda.h
_ALLOCATION_TYPE_PINNED = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3
_GRANULARITY_MINIMUM = 0
_ERROR_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    """CUmemLocation"""

    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc"""

    _fields_ = (("location", _Location), ("flags", c_int))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status == _ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU is out of memory")
    if status:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _properties(device: torch.device) -> _Properties:
    return _Properties(type=_ALLOCATION_TYPE_PINNED, location=_Location(_LOCATION_TYPE_DEVICE, device.index))


class _Addresses:
    """A reserved range, with or without memory behind it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.start = c_uint64()
        self.is_mapped = False
        self._size = c_size_t(size)
        self._device = device
        _call("cuMemAddressReserve", byref(self.start), self._size, c_size_t(0), c_uint64(0), _NO_FLAGS)

    def map(self) -> None:
        properties = _properties(self._device)
        handle = c_uint64()
        _call("cuMemCreate", byref(handle), self._size, byref(properties), _NO_FLAGS)
        try:
            _call("cuMemMap", self.start, self._size, c_size_t(0), handle, _NO_FLAGS)
        finally:
            _call("cuMemRelease", handle)  # the memory then lasts until it is unmapped
        self.is_mapped = True
        access = _Access(properties.location, _ACCESS_READ_WRITE)
        _call("cuMemSetAccess", self.start, self._size, byref(access), c_size_t(1))

    def unmap(self) -> None:
        if self.is_mapped:
            torch.cuda.synchronize(self._device)  # unlike cudaFree, unmapping waits for no kernel
            _call("cuMemUnmap", self.start, self._size)
            self.is_mapped = False

    def free(self) -> None:
        self.unmap()
        _call("cuMemAddressFree", self.start, self._size)


class CudaRegion:
    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._device = device
        self._kept: Tensor | None = None
        self._addresses = _Addresses(size, device)
        weakref.finalize(self, self._addresses.free).atexit = False
        # By this torch makes a tensor of foreign memory, which then keeps this object alive.
        data = (self._addresses.start.value, False)
        self.__cuda_array_interface__ = {"version": 2, "shape": (size,), "typestr": "|u1", "data": data}
        self.restore()

    def as_tensor(self) -> Tensor:
        return torch.as_tensor(self, device=self._device)

    def release(self, keep: bool) -> None:
        if not keep:
            self._kept = None
        elif self._addresses.is_mapped:
            self._kept = self.as_tensor().cpu()  # not pinned, since torch never frees what it has pinned
        self._addresses.unmap()

    def restore(self) -> None:
        if self._addresses.is_mapped:
            return
        self._addresses.map()
        if self._kept is None:
            self.as_tensor().zero_()
        else:
            self.as_tensor().copy_(self._kept)
        self._kept = None


class VirtualMemory(Memory):
    """A region for each tensor that is collected, unless it is smaller than the driver's page of 2 MiB."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.synchronize(device)  # which makes the context that the driver's calls need
        page = c_size_t()
        _call("cuMemGetAllocationGranularity", byref(page), byref(_properties(device)), _GRANULARITY_MINIMUM)
        self._page_bytes = page.value

    def _take(self, size: int) -> Tensor | None:
        if self._collected is None or size < self._page_bytes:
            return None
        return self._open(CudaRegion(size + -size % self._page_bytes, self.device))[:size]
