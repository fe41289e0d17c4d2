"""Where a request's time went. The log, the reply, the metrics, the traces and Python's results all read it here."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class Timeline:
    """Of one choice. Its moments are by time.monotonic, and 0 until they have come."""

    arrived: float
    scheduled: float = 0.0  # for its first step, on the replica that gave its first token
    first_token: float = 0.0
    last_token: float = 0.0
    ended: float = 0.0
    moves: int = 0
    preemptions: int = 0
    preempted_seconds: float = 0.0  # which are part of its prompt's and its decoding's
    _preempted_since: float = 0.0

    def note_scheduled(self, seconds_ago: float, now: float) -> None:
        if not self.first_token:
            self.scheduled = max(now - seconds_ago, self.arrived)

    def note_preempted(self) -> None:
        self.preemptions += 1
        self._preempted_since = time.monotonic()

    def note_resumed(self) -> None:
        """Or it has left its replica, and so no longer waits there."""
        if self._preempted_since:
            self.preempted_seconds += time.monotonic() - self._preempted_since
            self._preempted_since = 0.0

    def note_move(self) -> None:
        self.moves += 1
        if not self.first_token:  # it is back in a queue
            self.scheduled = 0.0

    def phases(self) -> dict[str, tuple[float, float]]:
        """Once it has ended: the start and end of those that it reached. Together they are all of its time."""
        reached = {"queue": self.arrived, "prompt": self.scheduled, "decode": self.first_token}
        starts = {name: start for name, start in reached.items() if start}
        ends = [*starts.values(), self.ended][1:]
        return {name: (start, end) for (name, start), end in zip(starts.items(), ends, strict=True)}


@dataclass(slots=True)
class Summary:
    """Of a call's choices that have ended. Its times are those of the last, which the caller waited for."""

    last: Timeline = field(default_factory=lambda: Timeline(arrived=0))
    last_tokens: int = 0  # that choice's output
    moves: int = 0
    preemptions: int = 0
    finish_reasons: set[str] = field(default_factory=set)

    def add(self, timeline: Timeline, num_tokens: int, finish_reason: str) -> None:
        if timeline.ended > self.last.ended:
            self.last = timeline
            self.last_tokens = num_tokens
        self.moves += timeline.moves
        self.preemptions += timeline.preemptions
        self.finish_reasons.add(finish_reason)

    @property
    def finish_reason(self) -> str:
        return ",".join(sorted(self.finish_reasons))

    def seconds(self) -> dict[str, float]:
        """By phase, without those that were not reached."""
        return {name: end - start for name, (start, end) in self.last.phases().items()}
