"""Levels of `reasoning_effort`. Clients send those of their own vendor, and a template may know only a few."""

from collections.abc import Sequence

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest(effort: object, known: Sequence[str]) -> object:
    """The higher of two that are as near. What is no level at all is left for the template to judge."""
    if effort not in LEVELS or not known:
        return effort
    if effort in known:
        return effort
    place = LEVELS.index(str(effort))
    thinking = [level for level in known if level != "none"] or known  # a little thought is not none
    return min(reversed(thinking), key=lambda level: abs(LEVELS.index(level) - place))
