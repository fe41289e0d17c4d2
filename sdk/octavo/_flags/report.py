"""What reading the settings found to say. It is gathered, so that one try shows every mistake."""

import difflib
import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)


@dataclass
class Report:
    mistakes: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)  # vLLM's flags and variables that cannot be ignored
    unheeded: list[str] = field(default_factory=list)  # those that can be, though their effect will be missed
    ignored: list[str] = field(default_factory=list)  # those that change nothing here

    @property
    def problems(self) -> list[str]:
        problems = list(self.mistakes)
        if self.lacking:
            problems.append(f"Octavo does not support vLLM's {', '.join(self.lacking)}")
        return problems

    def raise_problems(self) -> None:
        problems = self.problems
        if len(problems) > 1:
            numbered = (f"({number}) {problem}" for number, problem in enumerate(problems, 1))
            raise StartupError(f"{len(problems)} problems: {' '.join(numbered)}")
        if problems:
            raise StartupError(problems[0])

    def log(self) -> None:
        if self.ignored:
            log.info("these flags of vLLM's change nothing here: %s", " ".join(self.ignored))
        if self.unheeded:
            log.warning("Octavo does not do what these variables ask of vLLM: %s", " ".join(self.unheeded))


def suggestion(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""
