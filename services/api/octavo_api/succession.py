"""Who answers while an entry changes: a model that works stands in for its successor, until that one works too."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from octavo_api.catalog import Aliases


class Candidate(Protocol):
    @property
    def names(self) -> Sequence[str]: ...
    @property
    def engines(self) -> Hashable: ...
    @property
    def is_ready(self) -> bool: ...
    @property
    def can_serve(self) -> bool: ...
    @property
    def failure(self) -> str | None: ...


M = TypeVar("M", bound=Candidate)


class Succession(Generic[M]):
    def __init__(self) -> None:
        self.wanted: list[M] = []  # the catalog's models
        self._predecessors: dict[M, M] = {}  # by successor

    @property
    def needed(self) -> list[M]:
        return [*self.wanted, *self._predecessors.values()]

    def change(self, wanted: list[M]) -> None:
        """After several changes in a row that never worked, the predecessor is still the model that did."""
        self.settle()
        incumbents = {model: self._predecessors.get(model, model) for model in self.wanted}
        self.wanted = wanted
        pairs = ((model, self._predecessor(model, incumbents)) for model in wanted)
        self._predecessors = {model: old for model, old in pairs if old is not model}

    def settle(self) -> None:
        """Forget the predecessors that can no longer be of use. One whose replica is restarting still can."""
        for model, old in list(self._predecessors.items()):
            if old.failure or (model.can_serve and _fitness(model) >= _fitness(old)):
                del self._predecessors[model]

    def routed(self) -> list[M]:
        """Who answers for each wanted model. If neither has a replica it is the successor, whose own may be loading."""
        return [max(model, self._predecessors.get(model, model), key=_fitness) for model in self.wanted]

    def aliases(self, given: Aliases, earlier: Collection[str] = ()) -> Aliases:
        """With the names that are routed: a renamed model's weight goes to its predecessor while that stands in.

        An `earlier` alias that has become a model's name stays an alias until then, so that it is never unknown.
        """
        routed = self.routed()
        in_use = {
            name: name if name in answering.names else answering.names[0]
            for model, answering in zip(self.wanted, routed, strict=True)
            for name in model.names
        }
        now_names: Aliases = {name: {name: 1} for name in earlier if name in in_use}
        aliases = {}
        for alias, weights in {**now_names, **given}.items():
            if not any(alias in model.names for model in routed):  # a routed model's own name comes first
                total: defaultdict[str, float] = defaultdict(float)
                for name, weight in weights.items():
                    total[in_use[name]] += weight
                aliases[alias] = {name: weight for name, weight in total.items() if weight}
        return aliases

    def is_replaced(self, old: M) -> bool:
        """If not, it was removed, and its engines may be stopped."""
        return any(overlap(old, model) for model in self.wanted)

    def _predecessor(self, model: M, incumbents: dict[M, M]) -> M:
        """`incumbents` maps each earlier entry to whoever stood in for it, or to itself. With no match, `model`."""
        if namesake := next((old for old in incumbents.values() if old.names == model.names), None):
            return namesake
        for entry, old in incumbents.items():
            is_claimed = any(overlap(old, other) for other in self.wanted if other is not model)
            if not is_claimed and (old.engines == model.engines or entry.names == model.names):
                return old
        return model


def overlap(one: Candidate, other: Candidate) -> bool:
    """Whether they have a name or their engines in common."""
    return one.engines == other.engines or not set(one.names).isdisjoint(other.names)


def _fitness(model: Candidate) -> tuple[bool, ...]:
    return model.is_ready, model.can_serve, not model.failure
