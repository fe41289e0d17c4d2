"""Starts suspects so that a gateway can tell whether a crash was theirs. docs/reliability.md has the rules.

A round is one gateway's suspects of one trial, or of none. The worker shows that it is alive, the gateway is told and
confirms, and only then do they start. So a replica that was dead already counts against nobody, and one that a suspect
kills at once still counts against it. Whatever arrives meanwhile waits behind them. A trial lasts until the gateway
says that it is over, since a crash just after it could lose the tokens that clear it.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from octavo_engine.admission.resources import Needs
from octavo_engine.request import Request


class Arrival(NamedTuple):
    request: Request
    needs: Needs
    gateway: Hashable
    gateway_id: int  # the gateway's own id for the request
    is_suspect: bool
    trial: int  # 0 for none


class Quarantine:
    def __init__(self, on_trial: set[int]) -> None:
        # All by request id
        self.held: OrderedDict[int, Arrival] = OrderedDict()
        self._unconfirmed: dict[int, Arrival] = {}
        self._confirmed: dict[int, Arrival] = {}
        self._on_trial = on_trial  # while it has any, the scheduler starts no other
        # The same requests by their gateway's ids, which the engine forgets once they finish.
        self._trial_ids: dict[tuple[Hashable, int], int] = {}

    @property
    def bystander_ids(self) -> set[int]:
        """Those that are held and are not suspects. A suspect must stay unannounced until its round."""
        return {request_id for request_id, arrival in self.held.items() if not arrival.is_suspect}

    def add(self, arrival: Arrival) -> None:
        self.held[arrival.request.id] = arrival

    def take_cleared(self) -> Iterator[Arrival]:
        """The suspects that were confirmed and, unless a round goes on, all that came before the next suspect."""
        while self._confirmed:
            yield self._confirmed.pop(next(iter(self._confirmed)))
        while (first := self._first()) and not first.is_suspect:
            yield self.held.pop(first.request.id)

    def open_round(self) -> list[int]:
        """The ids of the next round's suspects, if it is due. Announce them once the worker has shown life."""
        first = self._first()
        if not (first and first.is_suspect):
            return []
        for request_id, arrival in list(self.held.items()):
            if arrival.is_suspect and arrival.gateway is first.gateway and arrival.trial == first.trial:
                self._unconfirmed[request_id] = self.held.pop(request_id)
                if arrival.trial:
                    self._on_trial.add(request_id)
                    self._trial_ids[arrival.gateway, arrival.gateway_id] = request_id
        return list(self._unconfirmed)

    def confirm(self, request_id: int) -> None:
        if request_id in self._unconfirmed:
            self._confirmed[request_id] = self._unconfirmed.pop(request_id)

    def end_trial(self, gateway: Hashable, gateway_id: int) -> None:
        if (gateway, gateway_id) in self._trial_ids:
            self._on_trial.remove(self._trial_ids.pop((gateway, gateway_id)))

    def end_trials_of(self, gateway: Hashable) -> None:
        for _, gateway_id in list(self._trial_ids):
            self.end_trial(gateway, gateway_id)

    def discard(self, request_id: int) -> None:
        for arrivals in (self.held, self._unconfirmed, self._confirmed):
            arrivals.pop(request_id, None)

    def _first(self) -> Arrival | None:
        """None while a round goes on."""
        return None if self._unconfirmed or self._on_trial else next(iter(self.held.values()), None)
