import itertools
import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from octavo_api.requests.choice import Choice
from octavo_proto import engine_pb2 as pb

_numbers = itertools.count(1)


class JobState(Enum):
    UNPLACED = auto()  # it is new, or has just left a replica, and is about to be submitted or held
    HELD = auto()  # no replica can take it now, so the fleet keeps it
    SUBMITTED = auto()  # it is on a replica, and its choice has had no token from there
    STREAMING = auto()  # it is on a replica, and its choice has had one
    PAUSED = auto()  # its reader fell behind, so it left its replica until the reader catches up
    ENDED = auto()  # it finished, failed or was aborted


class Activity(Enum):
    """What a job is doing on its replica, as far as the gateway knows."""

    UNANNOUNCED = auto()  # a suspect, which the engine will not start before it has said so
    WAITING = auto()  # the engine has said that it is in no step
    ACTIVE = auto()  # it may be in a step, and so take part in a crash


class Trace(Protocol):
    """Is told what becomes of a call's jobs."""

    def note_move(self, job: "Job", reason: str) -> None: ...

    def note_end(self, job: "Job") -> None: ...


@dataclass(eq=False, slots=True)
class Siblings:
    """What the jobs of one call share."""

    tenant: str = ""  # its name
    is_single: bool = False  # the call has just one job
    number: int = field(default_factory=_numbers.__next__)
    suspects: dict["Job", None] = field(default_factory=dict)  # an ordered set
    unable: set[str] = field(default_factory=set)  # the addresses that could not load its adapter or its images
    arithmetic: str = ""  # of the replica that was last given one of its jobs
    failed: bool = False
    trace: Trace | None = None
    weights: pb.Weights | None = None  # the version on which all its jobs run; None until the call has begun


@dataclass(eq=False, slots=True)
class Trial:
    """Suspects that start together, and apart from every other request."""

    depth: int  # how many trials its calls have crashed before this one
    num_calls: int
    number: int = field(default_factory=_numbers.__next__)


@dataclass(eq=False, slots=True)
class Job:
    """A choice on its way through the fleet. Its tokens so far are all that another replica needs to go on."""

    request_id: str
    choice: Choice
    siblings: Siblings
    max_unread: float = math.inf  # tokens; if it stays past this, it is paused
    state: JobState = JobState.UNPLACED
    last_token_time: float = 0.0  # 0 before its first
    prompt_seconds: float | None = None  # from its first step to its first token, if it is traced
    behind_since: float = 0.0  # 0 unless it is past `max_unread`
    crashes: int = 0  # that it took part in since its last token
    trial: Trial | None = None
    last_run: int | None = None  # the tokens that it had gained on the last replica that crashed under it
    probation: int = 0  # for a suspect, the tokens to withhold, since they are no proof of innocence
    weights: str = ""  # of the replica that made its tokens: the checksum of its weights, and its arithmetic
    held_since: float = 0.0

    # While it is on a replica
    address: str = ""
    wire_id: int = 0  # its id on the stream to that replica
    uncached_tokens: int = 0  # what it adds to that replica's backlog while it is SUBMITTED
    activity: Activity = Activity.ACTIVE
    resumed_at: int = 0  # the tokens that it came with
    withheld: list[tuple[int, pb.Logprobs | None]] = field(default_factory=list)  # on probation

    @property
    def needs(self) -> frozenset[str]:
        """What its replica's worker must take: images or adapters."""
        return self.choice.prepared.needs

    @property
    def is_on_replica(self) -> bool:
        return self.state is JobState.SUBMITTED or self.state is JobState.STREAMING

    @property
    def is_suspect(self) -> bool:
        """Whether it may have caused a crash: it took part in one, and has made no progress since."""
        return self.crashes > 0

    def suspect(self) -> None:
        self.crashes += 1
        self.siblings.suspects[self] = None

    def acquit(self) -> None:
        self.crashes = 0
        self.trial = None
        self.probation = 0
        self.siblings.suspects.pop(self, None)
