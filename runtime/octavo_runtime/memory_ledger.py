"""How the models of one `octavo serve` divide a device's memory. Their workers agree through files in its folder.

Each model first writes down what it needs. Once all have, each works out the same division, before any of them loads.
"""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

log = logging.getLogger(__name__)

VARIABLE = "_OCTAVO_LEDGER"  # a Member, as JSON
_PATIENCE_SECONDS = 120  # for another model's claim, which may wait for the Hub
_POLL_SECONDS = 0.05


class Member(NamedTuple):
    place: int  # of its model in the list
    num_models: int
    gpu_memory_utilization: float  # of all models together


class Claim(NamedTuple):
    device: str  # its kind; only models of one kind share memory
    fixed_bytes: int
    parts: int  # of the memory that all fixed bytes leave


def divide(total: int, claims: Sequence[Claim]) -> list[int]:
    """Models are admitted in order. One that does not fit is offered what is left, and so refuses to load."""
    left = total
    fixed = []
    for claim in claims:
        fixed.append(min(claim.fixed_bytes, left))
        if claim.fixed_bytes <= left:
            left -= claim.fixed_bytes
    parts = [claim.parts if size == claim.fixed_bytes else 0 for claim, size in zip(claims, fixed, strict=True)]
    return [size + left * own // (sum(parts) or 1) for size, own in zip(fixed, parts, strict=True)]


def waive(folder: Path, place: int) -> None:
    """For a model that has failed, so that none waits for its claim."""
    _write_once(folder / f"claim-{place}", Claim(device="", fixed_bytes=0, parts=0))


@dataclass
class Ledger:
    folder: Path
    member: Member

    @classmethod
    def of_this_process(cls, folder: Path | None) -> Self | None:
        """None for a model that has the machine to itself."""
        member = os.environ.get(VARIABLE)
        return cls(folder, msgspec.json.decode(member, type=Member)) if folder and member else None

    def share(self, claim: Claim, measure: Callable[[], int]) -> int:
        """This model's bytes of what `measure` finds. Its other ranks and its restarts get the same answer."""
        own = self.folder / f"share-{self.member.place}"
        if not own.exists():
            paths = [self.folder / f"claim-{place}" for place in range(self.member.num_models)]
            _write_once(paths[self.member.place], claim)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not all(map(Path.exists, paths)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if not all(map(Path.exists, paths)):
                log.warning("another model has not said what memory it needs, so it gets only what this one leaves")
            claims = {path: msgspec.json.decode(path.read_bytes(), type=Claim) for path in paths if path.exists()}
            rivals = {path: each for path, each in claims.items() if each.device == claim.device}
            total = int(_write_once(self.folder / f"total-{claim.device}", measure()))
            shares = dict(zip(rivals, divide(total, list(rivals.values())), strict=True))
            _write_once(own, shares.get(paths[self.member.place], 0))
        return int(own.read_bytes())

    @contextlib.contextmanager
    def turn(self, device: str) -> Iterator[None]:
        """No other model has its turn on the device meanwhile. A process that dies ends its turn."""
        with open(self.folder / f"turn-{device}", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _write_once(path: Path, value: object) -> bytes:
    """The first writer wins, and no reader sees a part. It returns what the file has."""
    draft = path.with_name(f"{path.name}.{threading.get_native_id()}")
    draft.write_bytes(msgspec.json.encode(value))
    with contextlib.suppress(FileExistsError):
        os.link(draft, path)
    draft.unlink()
    return path.read_bytes()
