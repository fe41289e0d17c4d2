"""Starts suspects so that a gateway can tell whether a crash was theirs. docs/reliability.md has the rules.

A round is one gateway's suspects of one trial, or of none. The worker shows that it is alive, the gateway is told and
confirms, and only then do they start. So a replica that was dead already counts against nobody, and one that a suspect
kills at once still counts against it. Whatever arrives meanwhile waits behind them. A trial lasts until the gateway
says that it is over, since a crash just after it could lose the tokens that clear it.
"""

from collections import OrderedDict
from collections.abc import Callable, KeysView
from typing import NamedTuple

from octavo_engine.links.gateways import Gateway
from octavo_engine.scheduling.turns import Turns


class Arrival(NamedTuple):
    gateway: Gateway
    gateway_id: int
    is_suspect: bool
    trial: int  # 0 for none
    start: Callable[[], None]


class Quarantine:
    def __init__(
        self, turns: Turns, after_probe: Callable[[Callable[[], None]], None], announce: Callable[[list[int]], None]
    ) -> None:
        self._after_probe = after_probe
        self._announce = announce
        # All by request id
        self._held: OrderedDict[int, Arrival] = OrderedDict()
        self._unconfirmed: dict[int, Arrival] = {}
        self._on_trial = turns.only  # the scheduler admits no other
        # The same requests by their gateway's ids, which the engine forgets once they finish.
        self._trial_ids: dict[tuple[Gateway, int], int] = {}

    @property
    def held_ids(self) -> KeysView[int]:
        return self._held.keys()

    @property
    def bystander_ids(self) -> set[int]:
        """Those that are held and are not suspects. A suspect must stay unannounced until its round."""
        return {request_id for request_id, arrival in self._held.items() if not arrival.is_suspect}

    def add(self, request_id: int, arrival: Arrival) -> None:
        if arrival.is_suspect or self._held or self._is_in_round:
            self._held[request_id] = arrival
        else:
            arrival.start()

    def confirm(self, request_id: int) -> None:
        if arrival := self._unconfirmed.pop(request_id, None):
            arrival.start()

    def end_trial(self, gateway: Gateway, gateway_id: int) -> None:
        if (gateway, gateway_id) in self._trial_ids:
            self._on_trial.remove(self._trial_ids.pop((gateway, gateway_id)))

    def forget(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._unconfirmed.pop(request_id, None)

    def forget_gateway(self, gateway: Gateway) -> None:
        for _, gateway_id in list(self._trial_ids):
            self.end_trial(gateway, gateway_id)

    def advance(self) -> None:
        """Start what was waiting for a round to end, up to the next round."""
        while self._held and not self._is_in_round:
            request_id, first = next(iter(self._held.items()))
            if first.is_suspect:
                self._open_round(first)
            else:
                del self._held[request_id]
                first.start()

    @property
    def _is_in_round(self) -> bool:
        return bool(self._unconfirmed or self._on_trial)

    def _open_round(self, first: Arrival) -> None:
        members = [
            request_id
            for request_id, arrival in self._held.items()
            if arrival.is_suspect and arrival.gateway is first.gateway and arrival.trial == first.trial
        ]
        self._unconfirmed = {request_id: self._held.pop(request_id) for request_id in members}
        if first.trial:
            self._on_trial.update(members)
            self._trial_ids = {(first.gateway, self._unconfirmed[member].gateway_id): member for member in members}
        self._after_probe(lambda: self._announce([member for member in members if member in self._unconfirmed]))
