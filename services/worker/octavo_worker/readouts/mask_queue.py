"""Who gets the next mask. Tenants take turns, and within a tenant, calls get equal shares of CPU time."""

import heapq
import itertools
from dataclasses import dataclass, field

from octavo_worker.readouts.guides import Guide


@dataclass
class _Tenant:
    """Fair queuing: a call is due once the clock has moved on by the cost of its next mask."""

    calls: dict[int, list[tuple[int, int, Guide]]] = field(default_factory=dict)  # each one's guides, as a heap
    due: list[tuple[float, int, int]] = field(default_factory=list)  # a heap of the calls that have no thread
    clock: float = 0.0

    @property
    def num_threads(self) -> int:
        return len(self.calls) - len(self.due)


class MaskQueue:
    """A call has one thread at most, whatever its `n`, and a tenant has `max_threads`.

    A call's oldest request goes first. So one choice runs into the budget early, which ends all its siblings.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._tenants: dict[str, _Tenant] = {}  # in their turns' order
        self._tickets = itertools.count()  # a preempted request may be here twice

    def put(self, guide: Guide) -> None:
        tenant = self._tenants.setdefault(guide.tenant, _Tenant())
        is_new = guide.call not in tenant.calls
        heapq.heappush(tenant.calls.setdefault(guide.call, []), (guide.request_id, next(self._tickets), guide))
        if is_new:
            self._line_up(tenant, guide.call)

    def has_work(self) -> bool:
        return any(map(self._may_go, self._tenants.values()))

    def take(self) -> Guide:
        """Only if it has work. `end_turn` must follow."""
        name = next(name for name, tenant in self._tenants.items() if self._may_go(tenant))
        tenant = self._tenants.pop(name)
        self._tenants[name] = tenant  # at the back
        tenant.clock, _, call = heapq.heappop(tenant.due)
        *_, guide = heapq.heappop(tenant.calls[call])
        return guide

    def end_turn(self, guide: Guide) -> None:
        tenant = self._tenants[guide.tenant]
        if tenant.calls[guide.call]:
            self._line_up(tenant, guide.call)
            return
        del tenant.calls[guide.call]
        if not tenant.calls:
            del self._tenants[guide.tenant]

    def _may_go(self, tenant: _Tenant) -> bool:
        return bool(tenant.due) and tenant.num_threads < self._max_threads

    def _line_up(self, tenant: _Tenant, call: int) -> None:
        *_, guide = tenant.calls[call][0]
        heapq.heappush(tenant.due, (tenant.clock + guide.usual_seconds, next(self._tickets), call))
