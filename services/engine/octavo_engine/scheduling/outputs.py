from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from octavo_proto.steps import Logprobs


@dataclass(slots=True)
class Outputs:
    """New tokens, in columns, so that the usual token costs no object of its own. tokens[i] continues ids[i]."""

    ids: list[int]
    tokens: list[int]
    logprobs: dict[int, Logprobs]  # by index
    begun: dict[int, int] = field(default_factory=dict)  # requests with their first token here, and their cached tokens
    finished: dict[int, Literal["stop", "length"]] = field(default_factory=dict)

    def select(self, indices: list[int]) -> "Outputs":
        ids = [self.ids[index] for index in indices]
        return Outputs(
            ids,
            [self.tokens[index] for index in indices],
            {new: self.logprobs[old] for new, old in enumerate(indices) if old in self.logprobs}
            if self.logprobs
            else {},
            {each: self.begun[each] for each in self.begun.keys() & ids},
            {each: self.finished[each] for each in self.finished.keys() & ids},
        )

    def drop(self, indices: list[int]) -> "Outputs":
        if self.logprobs:
            return self.select(sorted(set(range(len(self.ids))).difference(indices)))
        for index in reversed(indices):
            del self.ids[index], self.tokens[index]
        return self

    def renamed(self, names: Mapping[int, int]) -> "Outputs":
        begun = {names[each]: cached for each, cached in self.begun.items()}
        finished = {names[each]: reason for each, reason in self.finished.items()}
        return Outputs(list(map(names.__getitem__, self.ids)), self.tokens, self.logprobs, begun, finished)

    def extend(self, later: "Outputs") -> None:
        self.logprobs |= {len(self.ids) + index: entry for index, entry in later.logprobs.items()}
        self.ids += later.ids
        self.tokens += later.tokens
        self.begun |= later.begun
        self.finished |= later.finished
