"""Whose turn it is: which waiting request goes next, and which running one gives way.

Priority comes first. Then the tenant with the fewest requests running goes next, and within it the call with the
fewest. Equals go in the order of their last turns. So one tenant's single requests are first come, first served.
"""

import bisect
from collections.abc import Hashable, Iterable, Iterator, KeysView
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from octavo_engine.request import Request

T = TypeVar("T", bound=Hashable)


class _Line(Generic[T]):
    """Members in the order of their keys, which may change. No two have the same key."""

    def __init__(self) -> None:
        self._keys: dict[T, tuple[int, ...]] = {}
        self._members: list[T] = []

    def __bool__(self) -> bool:
        return bool(self._members)

    def first(self) -> T:
        return self._members[0]

    def put(self, member: T, key: tuple[int, ...]) -> None:
        """Add a member, or move it."""
        self.discard(member)
        self._keys[member] = key
        bisect.insort(self._members, member, key=self._keys.__getitem__)

    def discard(self, member: T) -> None:
        if member in self._keys:
            del self._members[bisect.bisect_left(self._members, self._keys[member], key=self._keys.__getitem__)]
            del self._keys[member]


@dataclass(slots=True, eq=False)
class _Tenant:
    last_turn: int  # its number
    calls: "_Line[_Call]" = field(default_factory=_Line)  # those with a request waiting
    num_calls: int = 0
    num_running: int = 0


@dataclass(slots=True, eq=False)
class _Call:
    tenant: _Tenant
    waiting: _Line[Request] = field(default_factory=_Line)
    running: set[Request] = field(default_factory=set)
    num_aside: int = 0
    last_turn: tuple[int, int] = (0, 0)  # the newest request's id at that time, and its number


class FairQueue:
    """The waiting requests, which is what its length and its iterator cover, and who has how many running."""

    def __init__(self) -> None:
        self.only: set[int] = set()  # while it has any ids, no other request gets a turn
        self._waiting: dict[int, Request] = {}
        self._aside: set[Request] = set()  # those of the waiting that get no turn for now
        self._tenants: dict[str, _Tenant] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._line: _Line[_Tenant] = _Line()  # those with a request waiting
        self._crowded: set[_Call] = set()  # those with several running
        self._newest_id = 0  # stands in for a clock, since ids are in the order of arrival
        self._num_turns = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._waiting.values())

    @property
    def ids(self) -> KeysView[int]:
        return self._waiting.keys()

    def first(self) -> Request | None:
        if self.only:
            allowed = (self._waiting[request_id] for request_id in self.only if request_id in self._waiting)
            return min(set(allowed) - self._aside, key=Request.precedence, default=None)
        return self._line.first().calls.first().waiting.first() if self._line else None

    def set_aside(self, request: Request) -> None:
        """Let others pass a waiting request, until `recall`."""
        call = self._calls[request.call]
        self._aside.add(request)
        call.num_aside += 1
        call.waiting.discard(request)
        self._line_up(call)

    def recall(self, request: Request) -> None:
        if request in self._aside:
            self._aside.remove(request)
            self._calls[request.call].num_aside -= 1
            self.wait(request)

    def wait(self, request: Request) -> None:
        """For a request that is new, or has just been preempted."""
        self._newest_id = max(self._newest_id, request.id)
        call = self._calls.get(request.call) or self._open_call(request)
        self._note_stopped(call, request)
        self._waiting[request.id] = request
        call.waiting.put(request, request.precedence())
        self._line_up(call)

    def end_turn(self, request: Request) -> None:
        """Send its call and its tenant behind their equals."""
        call = self._calls[request.call]
        self._num_turns += 1
        call.last_turn = self._newest_id, self._num_turns
        call.tenant.last_turn = self._num_turns
        self._line_up(call)

    def run(self, request: Request) -> None:
        call = self._calls[request.call]
        del self._waiting[request.id]
        call.waiting.discard(request)
        call.running.add(request)
        call.tenant.num_running += 1
        if len(call.running) > 1:
            self._crowded.add(call)
        self.end_turn(request)

    def leave(self, request: Request) -> None:
        self.recall(request)
        call = self._calls[request.call]
        self._note_stopped(call, request)
        self._waiting.pop(request.id, None)
        call.waiting.discard(request)
        self._line_up(call)
        if not (call.waiting or call.running or call.num_aside):
            self._close_call(request)

    def to_preempt(self, running: Iterable[Request]) -> Request:
        """When blocks run out. A call with several running gives one up before any call is stopped altogether."""

        def readiness(request: Request) -> tuple[int, ...]:
            call = self._calls[request.call]
            is_crowded = len(call.running) > 1
            return request.priority, is_crowded, call.tenant.num_running, len(call.running), *request.precedence()

        return max(running, key=readiness)

    def to_displace(self, newcomer: Request) -> Request | None:
        """A running request whose place is more fairly the newcomer's. It is never the last of its call."""
        if not self._crowded:
            return None
        own = self._calls[newcomer.call]

        def has_more_than_its_share(call: _Call) -> bool:
            if call.tenant is own.tenant:
                return len(call.running) > len(own.running) + 1
            return call.tenant.num_running > own.tenant.num_running + 1

        candidates = [
            request
            for call in filter(has_more_than_its_share, self._crowded)
            for request in call.running
            if request.priority >= newcomer.priority
        ]
        return self.to_preempt(candidates) if candidates else None

    def _open_call(self, request: Request) -> _Call:
        # A new tenant passes only the one that had the last turn, or a run of new ones would starve the rest.
        tenant = self._tenants.get(request.tenant) or _Tenant(last_turn=self._num_turns - 1)
        tenant.num_calls += 1
        call = _Call(tenant)
        self._tenants[request.tenant] = tenant
        self._calls[request.call] = call
        return call

    def _close_call(self, request: Request) -> None:
        tenant = self._calls.pop(request.call).tenant
        tenant.num_calls -= 1
        if not tenant.num_calls:
            del self._tenants[request.tenant]

    def _note_stopped(self, call: _Call, request: Request) -> None:
        if request in call.running:
            call.running.remove(request)
            call.tenant.num_running -= 1
            if len(call.running) == 1:
                self._crowded.remove(call)

    def _line_up(self, call: _Call) -> None:
        """Put a call that has changed, and its tenant, in their places."""
        tenant = call.tenant
        if call.waiting:
            first = call.waiting.first()
            since = first.id, 0
            was_preempted = first.cached_tokens is not None
            if not was_preempted:  # a turn sends the rest of its call to the back
                since = max(since, call.last_turn)
            tenant.calls.put(call, (first.priority, len(call.running), not first.moved, *since))
        else:
            tenant.calls.discard(call)
        if tenant.calls:
            first = tenant.calls.first().waiting.first()
            self._line.put(tenant, (first.priority, tenant.num_running, tenant.last_turn, first.id))
        else:
            self._line.discard(tenant)
