from dataclasses import dataclass

from octavo_proto import TRIAL_CRASHES


@dataclass(slots=True)
class Suspects:
    """The requests on one replica that have seen a crash and made no progress since."""

    count: int = 0
    on_trial: bool = False  # there is just one, and another crash would be blamed on it

    def allow(self, crashes: int) -> bool:
        """Whether a request that has seen this many crashes may join. A trial admits no second suspect."""
        if not crashes:
            return True
        if crashes >= TRIAL_CRASHES and self.count:
            return False
        return not self.on_trial

    def add(self, crashes: int) -> None:
        if crashes:
            self.count += 1
            self.on_trial = crashes >= TRIAL_CRASHES

    def remove(self, crashes: int) -> None:
        if crashes:
            self.count -= 1
            self.on_trial = False
