"""A gateway's copy of the control state, and what that means for its calls. docs/training.md has the rules.

A call is tied to one version of the weights from its first job on. Engines are told which old versions are still in
use, and keep them until none is. A pause is carried out here alone: the engines just get no requests.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

from octavo_api.errors import EngineUnavailableError
from octavo_api.fleet.calls import Calls, OpenCall
from octavo_api.fleet.control_link import ControlLink
from octavo_api.fleet.job import Siblings
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import PAUSE, WEIGHTS, ControlState, Entries

POLL_SECONDS = 0.01  # only while a change waits
_STAMP_SPREAD = 1 << 20  # so that two gateways whose clocks are behind do not choose the same stamp


class Owner(Protocol):
    """What it needs of its fleet."""

    calls: Calls

    def control_links(self) -> list[ControlLink]: ...

    def rules_changed(self) -> None:
        """The pause or the weights have."""


class Control:
    def __init__(self, owner: Owner, timeout: float) -> None:
        self.state = ControlState()
        self.on_change: Callable[[], None] = lambda: None
        self._owner = owner
        self._timeout = timeout
        self._deadline = 0.0  # for the calls on old weights
        self._is_waited_for = asyncio.Event()  # engines wait for some of its calls to end

    def write(self, entries: dict[str, pb.Entry]) -> None:
        """Stamp changes of this gateway's own, and send them out."""
        highest = max(map(self.state.stamp, self.state.entries), default=0)
        stamp = max(time.time_ns(), highest + random.randint(1, _STAMP_SPREAD))
        for entry in entries.values():
            entry.stamp = stamp
            if entry.HasField("weights"):
                entry.weights.stamp = stamp
        self._merge(entries)

    def receive(self, link: ControlLink, message: pb.Control) -> None:
        if link.receive(message):
            if message.is_whole:
                link.tell(self.state.entries)
            self._merge(message.entries)

    def weights_for(self, call: Siblings) -> pb.Weights:
        return call.weights or self.state.weights

    def may_run_on(self, call: Siblings, offered: pb.Weights) -> bool:
        """An engine that has just started takes its worker's weights for the first version, so hashes decide too."""
        wanted = self.weights_for(call)
        is_newest = wanted.stamp == self.state.weights.stamp
        return wanted.stamp == offered.stamp and (is_newest or wanted.weights_hash in ("", offered.weights_hash))

    def keeps_waiting(self, call: Siblings) -> bool:
        """Whether a pause does."""
        return self.state.pause is not None and (call.weights is None or self.state.is_frozen)

    def version_of(self, call: Siblings) -> str | None:
        """For a reply's head, which ties a call that is still waiting to that version. In a pause it is left open."""
        if not self.state.pause:
            call.weights = self.weights_for(call)
        return call.weights.version if call.weights else None

    async def run(self) -> NoReturn:
        while True:
            await self._is_waited_for.wait()
            await asyncio.sleep(POLL_SECONDS)
            if time.monotonic() > self._deadline and not self.state.is_frozen:
                problem = (
                    f"the weights were replaced, and it did not end within {self._timeout:g} s (--control-timeout)"
                )
                for call in self._on_old_weights():
                    call.abort(error=EngineUnavailableError(f"the request was cut off: {problem}"))
            self.report()

    def report(self) -> None:
        """Tell the engines what this gateway still needs, if that has changed."""
        old: dict[int, pb.Weights] = {}
        is_busy = False
        is_draining = self.state.pause is not None and not self.state.is_frozen
        for weights, call in self._begun():
            is_unlisted = weights.stamp != self.state.weights.stamp and weights.stamp not in old
            if (is_unlisted or (is_draining and not is_busy)) and not call.has_ended():
                is_busy = is_draining
                if is_unlisted:
                    old[weights.stamp] = weights
        for link in self._owner.control_links():
            link.report(old_weights=list(old.values()), is_busy=is_busy)
        if old or is_busy:
            self._is_waited_for.set()
        else:
            self._is_waited_for.clear()

    def _merge(self, entries: Entries) -> None:
        if news := self.state.merge(entries):
            for link in self._owner.control_links():
                link.tell(news)
            self.on_change()
            if PAUSE in news and self.state.pause and self.state.pause.mode == "abort":
                for _, call in self._begun():
                    call.abort()
            if WEIGHTS in news and self.state.weights.aborts:
                for call in self._on_old_weights():
                    call.abort()
            if PAUSE in news or WEIGHTS in news:
                self._deadline = time.monotonic() + self._timeout
                self._owner.rules_changed()
        self.report()

    def _begun(self) -> Iterator[tuple[pb.Weights, OpenCall]]:
        return ((siblings.weights, call) for siblings, call in self._owner.calls.open_calls.items() if siblings.weights)

    def _on_old_weights(self) -> Iterator[OpenCall]:
        return (call for weights, call in self._begun() if weights.stamp != self.state.weights.stamp)
