import heapq
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
Key = tuple[int, ...]


class Line(Generic[T]):
    """Members in the order of their keys, which may change. No two have the same key.

    Nothing here costs in proportion to the line's length, bar the odd clean-up.
    """

    __slots__ = ("_heap", "_keys", "_members")

    def __init__(self) -> None:
        self._keys: dict[T, Key] = {}
        self._members: dict[Key, T] = {}
        # A heap cannot drop an entry from its middle cheaply, so this may still have keys that nobody holds.
        self._heap: list[Key] = []

    def __bool__(self) -> bool:
        return bool(self._keys)

    def put(self, member: T, key: Key) -> None:
        """Add a member, or move it."""
        if self._keys.get(member) == key:
            return
        self.discard(member)
        self._keys[member] = key
        self._members[key] = member
        heapq.heappush(self._heap, key)

    def discard(self, member: T) -> None:
        key = self._keys.pop(member, None)
        if key is None:
            return
        del self._members[key]
        is_mostly_stale = len(self._heap) > 2 * len(self._members)
        if is_mostly_stale:
            self._heap = sorted(self._members)  # a sorted list is a heap

    def first(self) -> T:
        while self._heap[0] not in self._members:
            heapq.heappop(self._heap)
        return self._members[self._heap[0]]
