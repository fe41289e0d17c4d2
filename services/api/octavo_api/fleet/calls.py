"""The calls that a gateway has taken on, and each one's share of the fleet."""

import time
from collections import Counter
from typing import NamedTuple, Protocol

from octavo_api.fleet.job import Siblings

# However many calls share the window, each may have this much of it.
_MIN_WINDOW_JOBS = 8
_MIN_WINDOW_BYTES = 1 << 20


class Window(NamedTuple):
    """How much may be with the engines at once."""

    jobs: int
    size: int  # in bytes of their messages


class OpenCall(Protocol):
    def has_ended(self) -> bool:
        """Whether none of its jobs needs a replica any more, though its outputs may be unread."""

    def abort(self, *, error: Exception | None = None) -> None: ...


class Calls:
    """A call counts once, however many prompts and choices it has."""

    def __init__(self) -> None:
        self.total = 0
        self.open_calls: dict[Siblings, OpenCall] = {}
        self._by_tenant: Counter[str] = Counter()
        self._num_multiple = 0  # open calls with more than one job
        self._last_activity = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self.total else time.monotonic() - self._last_activity

    def note_activity(self) -> None:
        self._last_activity = time.monotonic()

    def add(self, tenant: str) -> None:
        self.total += 1
        self._by_tenant[tenant] += 1

    def remove(self, tenant: str) -> None:
        self.total -= 1
        self.note_activity()
        self._by_tenant[tenant] -= 1
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]

    def open(self, call: Siblings, outputs: OpenCall) -> None:
        self.open_calls[call] = outputs
        self.add(call.tenant)
        self._num_multiple += not call.is_single

    def close(self, call: Siblings) -> None:
        del self.open_calls[call]
        self.remove(call.tenant)
        self._num_multiple -= not call.is_single

    def is_crowded_out(self, tenant: str) -> bool:
        """Whether a full queue is another tenant's doing, so that this one should still get in."""
        num_tenants = len(self._by_tenant) + (tenant not in self._by_tenant)
        largest = max(self._by_tenant.values(), default=0)
        return self._by_tenant[tenant] * num_tenants < largest

    def share_of(self, whole: Window) -> Window:
        num_calls = max(self._num_multiple, 1)
        return Window(
            jobs=max(whole.jobs // num_calls, _MIN_WINDOW_JOBS), size=max(whole.size // num_calls, _MIN_WINDOW_BYTES)
        )
