"""The stage that this process's start has reached. Anyone may read it at `/health`, so it names no model or path."""

from collections.abc import Iterator
from contextlib import contextmanager

_stage = "starting the worker"


def stage() -> str:
    return _stage


def begin(name: str) -> None:
    global _stage
    _stage = name


@contextmanager
def interlude(name: str) -> Iterator[None]:
    """A stage that may come within any other."""
    outer = stage()
    begin(name)
    try:
        yield
    finally:
        begin(outer)
