from dataclasses import dataclass

from octavo_proto import TRIAL_CRASHES


@dataclass(slots=True)
class Suspects:
    """The requests on one replica that have seen a crash and made no progress since."""

    count: int = 0
    on_trial: bool = False

    def allow(self, crashes: int) -> bool:
        return not crashes or not (self.on_trial or (crashes >= TRIAL_CRASHES and self.count))

    def add(self, crashes: int) -> None:
        if crashes:
            self.count += 1
            self.on_trial = crashes >= TRIAL_CRASHES

    def remove(self, crashes: int) -> None:
        if crashes:
            self.count -= 1
            self.on_trial = False
