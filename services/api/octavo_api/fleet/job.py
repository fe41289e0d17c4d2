import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from octavo_api.generation.choice import Choice


class JobState(Enum):
    UNPLACED = auto()  # it is new, or has just left a replica, and is about to be submitted or held
    HELD = auto()  # no replica can take it now, so the fleet keeps it
    SUBMITTED = auto()  # it is on a replica that has not yet sent it a token
    STREAMING = auto()  # it is on a replica that has
    PAUSED = auto()  # its reader fell behind, so it left its replica until the reader catches up
    ENDED = auto()  # it finished, failed or was aborted


@dataclass(eq=False, slots=True)
class Siblings:
    """What the jobs of one call share. If one is poisoned they probably all are, so their suspects keep together."""

    tenant: str = ""  # its name
    suspects_at: Counter[str] = field(default_factory=Counter)  # by the replica's address
    failed: bool = False

    @property
    def suspect_addresses(self) -> list[str]:
        return [address for address, count in self.suspects_at.items() if count]


@dataclass(eq=False, slots=True)
class Job:
    """A choice on its way through the fleet. Its tokens so far are all that another replica needs to go on."""

    request_id: str
    choice: Choice
    siblings: Siblings
    max_unread: float = math.inf  # tokens; past this it is paused
    state: JobState = JobState.UNPLACED
    last_token_time: float = 0.0  # 0 before its first
    crashes: int = 0  # since its last token
    weights: str = ""  # of the replica that made its tokens
    held_since: float = 0.0  # 0 unless it has been held since its last token

    # While it is on a replica
    address: str = ""
    wire_id: int = 0  # its id on the stream to that replica
    uncached_tokens: int = 0  # what it adds to that replica's backlog while it is SUBMITTED

    @property
    def needs(self) -> frozenset[str]:
        """The features that its replica must have."""
        return self.choice.prepared.needs

    @property
    def is_on_replica(self) -> bool:
        return self.state is JobState.SUBMITTED or self.state is JobState.STREAMING

    @property
    def is_suspect(self) -> bool:
        """Whether it may have caused a crash: it has seen one, and made no progress since."""
        return self.crashes > 0
