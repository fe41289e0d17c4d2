import math
from collections import Counter
from dataclasses import dataclass, field

from octavo_api.generation.choice import Choice


@dataclass(eq=False, slots=True)
class Family:
    """What the jobs of one call share. If one is poisoned they probably all are, so its suspects keep together."""

    suspects_at: Counter[str] = field(default_factory=Counter)  # by address
    failed: bool = False


@dataclass(eq=False, slots=True)
class Job:
    """A choice on its way through the fleet. Its tokens so far are all that another replica needs to go on."""

    request_id: str
    choice: Choice
    family: Family
    max_unread: float = math.inf  # tokens; past this it leaves its replica until the reader catches up
    last_token: float = 0.0
    crashes: int = 0  # since its last token
    weights: str = ""  # of the replica that made its tokens
    paused: bool = False
    held_since: float = 0.0  # 0 unless it has been waiting for a replica since its last token

    # While it is on a replica
    address: str = ""
    wire_id: int = 0
    uncached_tokens: int | None = None  # None once that replica has answered
