import math
import time
from dataclasses import dataclass, field

from octavo_api.choice import Choice


@dataclass(eq=False, slots=True)
class Job:
    """A choice on its way through the fleet. Its tokens so far are all that another replica needs to go on."""

    request_id: str
    choice: Choice
    max_unread: float = math.inf  # tokens; past this it leaves its replica until the reader catches up
    arrived: float = field(default_factory=time.monotonic)
    last_token: float = 0.0
    crashes: int = 0  # since its last token
    weights: str = ""  # of the replica that made its tokens
    paused: bool = False

    # While it is on a replica
    address: str = ""
    wire_id: int = 0
    uncached_tokens: int | None = None  # None once that replica has answered
