"""The buffers of activations."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from octavo_worker.kernels.cpu.simd import LANES, vectors_for
from octavo_worker.kernels.memory import untouched


class ActivationPool:
    """Reuses a buffer once the model lets go of it, so that all layers of a recording share a few warm ones."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by shape

    def take(self, rows: int, width: int) -> Tensor:
        """The buffer is lent for as long as the result, or any slice or view of it, lives."""
        stride = vectors_for(width) * LANES
        if stride % 512 == 0:  # such rows would compete for the same few cache sets
            stride += LANES
        spare = self._spare[rows, stride]
        buffer = spare.pop() if spare else untouched((rows, stride), torch.float32)
        self._buffers[buffer.data_ptr()] = buffer
        # The tensor gets a storage of its own, which all its views share and which alone holds this array.
        lease = buffer.numpy()
        weakref.finalize(lease, spare.append, buffer).atexit = False
        return torch.from_numpy(lease)[:, :width]

    def without_lease(self, x: Tensor) -> Tensor:
        """The same values, for a recorded call to hold. That keeps the memory alive, but not from being reused."""
        buffer = self._buffers.get(x.untyped_storage().data_ptr())
        return x if buffer is None else buffer.as_strided(x.shape, x.stride(), x.storage_offset())
