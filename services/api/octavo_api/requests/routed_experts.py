"""The experts that a choice's tokens took, as its replicas report them."""

import io
import math

import numpy as np

from octavo_proto import engine_pb2 as pb


class RoutedExperts:
    def __init__(self, start: int, shape: tuple[int, ...]) -> None:
        """From the position `start` on. `shape` is the layers, a token's experts in each, and the bytes of an id."""
        self._start = start
        self._shape = shape
        self._token_bytes = math.prod(shape)
        self._data = bytearray()

    def add(self, run: pb.RoutedExperts) -> None:
        data = run.data
        offset = (run.start - self._start) * self._token_bytes
        self._data[offset : offset + len(data)] = data

    def before(self, end: int) -> np.ndarray:
        """[positions, layers, experts]. What lies after `end` is of tokens that were rejected or came too late."""
        layers, top_k, id_bytes = self._shape
        return np.frombuffer(self._data, f"<u{id_bytes}").reshape(-1, layers, top_k)[: max(end - self._start, 0)]


def as_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
