from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from octavo_proto.steps import Logprobs


@dataclass(slots=True)
class Outputs:
    """New tokens, in columns, so that the usual token costs no object of its own. tokens[i] continues ids[i]."""

    ids: list[int]
    tokens: list[int]
    logprobs: dict[int, Logprobs]  # by index into `tokens`
    begun: dict[int, int] = field(default_factory=dict)  # requests with their first token here, and their cached tokens
    finished: dict[int, Literal["stop", "length"]] = field(default_factory=dict)  # those with their last, and why
    started: list[int] = field(default_factory=list)  # as `started_ids` in engine.proto
    vectors: dict[int, bytes] = field(default_factory=dict)  # from a model that pools, in place of tokens

    def select(self, indices: list[int]) -> "Outputs":
        """Only the tokens at `indices`."""
        ids = [self.ids[index] for index in indices]
        logprobs = {}
        if self.logprobs:
            logprobs = {new: self.logprobs[old] for new, old in enumerate(indices) if old in self.logprobs}
        return Outputs(
            ids=ids,
            tokens=[self.tokens[index] for index in indices],
            logprobs=logprobs,
            begun={request_id: self.begun[request_id] for request_id in self.begun.keys() & ids},
            finished={request_id: self.finished[request_id] for request_id in self.finished.keys() & ids},
        )

    def drop(self, indices: list[int]) -> "Outputs":
        """Without the tokens at `indices`, which ascend. It works in place unless logprobs need new indices."""
        if self.logprobs:
            kept = set(range(len(self.ids))).difference(indices)
            return self.select(sorted(kept))
        for index in reversed(indices):
            del self.ids[index]
            del self.tokens[index]
        return self

    def renamed(self, new_ids: Mapping[int, int]) -> "Outputs":
        """The same tokens under other request ids."""
        return Outputs(
            ids=list(map(new_ids.__getitem__, self.ids)),
            tokens=self.tokens,
            logprobs=self.logprobs,
            begun={new_ids[request_id]: cached for request_id, cached in self.begun.items()},
            finished={new_ids[request_id]: reason for request_id, reason in self.finished.items()},
        )

    def extend(self, later: "Outputs") -> None:
        offset = len(self.ids)
        self.logprobs |= {offset + index: entry for index, entry in later.logprobs.items()}
        self.ids += later.ids
        self.tokens += later.tokens
        self.begun |= later.begun
        self.finished |= later.finished
        self.started += later.started
