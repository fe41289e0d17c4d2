"""Restarts, with a few lines of Python as a stand-in for a service."""

import contextlib
import os
import sys

import pytest

from octavo import _keeper
from octavo_runtime.process import Children
from tests.support.services import wait_until

SERVICE = """
import os, sys, time
from octavo_runtime.process import RESTART_VARIABLE, report_ready
restart = os.environ.get(RESTART_VARIABLE)
if {is_ready}:
    report_ready()
print(restart, file=open(sys.argv[1], "a"), flush=True)
time.sleep({seconds})
os._exit(3)
"""


@contextlib.contextmanager
def kept(is_ready="True", seconds=0):
    """Gives the keeper, and a function that lists what each start was told of a restart."""
    children = Children()
    starts = children.folder / "starts"
    starts.touch()
    command = [sys.executable, "-c", SERVICE.format(is_ready=is_ready, seconds=seconds), str(starts)]
    keeper = _keeper.Keeper(children, "test", command, os.environ, str(children.folder / "status"), 60)
    try:
        yield keeper, lambda: starts.read_text().split()
    finally:
        keeper.terminate()
        children.kill()


def test_a_child_that_crashes_as_soon_as_it_is_ready_is_never_given_up(monkeypatch):
    monkeypatch.setattr(_keeper, "MAX_RESTARTS", 1)
    with kept() as (keeper, starts):
        wait_until(lambda: keeper.gave_up_because or len(starts()) > 3)
        assert keeper.gave_up_because is None


@pytest.mark.parametrize(
    ("is_ready", "num_starts", "ending"), [("False", 1, ""), ("not restart", 3, "; giving up after 1 restarts")]
)
def test_a_child_that_does_not_become_ready_is_given_up(monkeypatch, is_ready, num_starts, ending):
    monkeypatch.setattr(_keeper, "MAX_RESTARTS", 1)
    with kept(is_ready) as (keeper, starts):
        wait_until(lambda: keeper.gave_up_because)
        assert keeper.gave_up_because == f"the test process exited with status 3{ending}"
        assert len(starts()) == num_starts


def test_a_child_is_told_that_its_predecessor_was_ready():
    with kept(seconds=60) as (keeper, starts):
        wait_until(starts)
        keeper._process.kill()
        wait_until(lambda: len(starts()) == 2)
        assert starts() == ["None", "1"]
