"""Restarts, with a few lines of Python as a stand-in for a service."""

import os
import sys

import pytest

from octavo import _keeper
from octavo_runtime.process import Children
from tests.support.services import wait_until

SERVICE = """
import sys, time
from octavo_runtime.status import serve_status
serve_status("unix:" + sys.argv[1], lambda: True, lambda: True)
print(file=open(sys.argv[1] + ".starts", "a"), flush=True)
time.sleep(0.35)
sys.exit(3)
"""


@pytest.mark.parametrize("is_ready_again", [False, True])
def test_only_a_child_that_no_longer_becomes_ready_is_given_up(monkeypatch, is_ready_again):
    monkeypatch.setattr(_keeper, "MAX_RESTARTS", 1)
    is_ready = f"{is_ready_again} or '_OCTAVO_RESTART' not in __import__('os').environ"
    service = SERVICE.replace("lambda: True)", f"lambda: {is_ready})")
    children = Children()
    path, starts = str(children.folder / "s"), children.folder / "s.starts"
    keeper = _keeper.Keeper(children, "test", [sys.executable, "-c", service, path], os.environ, path, 10)
    try:
        wait_until(lambda: keeper.gave_up_because or (starts.exists() and len(starts.read_text()) > 3))
        given_up = "the test process exited with status 3; giving up after 1 restarts"
        assert keeper.gave_up_because == (None if is_ready_again else given_up)
    finally:
        keeper.terminate()
        children.kill()


def test_a_child_is_told_that_its_predecessor_was_ready():
    children = Children()
    path, starts = str(children.folder / "s"), children.folder / "s.starts"
    service = SERVICE.replace("print(", "import os; print(os.environ.get('_OCTAVO_RESTART'), ")
    service = service.replace("time.sleep(0.35)\nsys.exit(3)", "time.sleep(60)")
    keeper = _keeper.Keeper(children, "test", [sys.executable, "-c", service, path], os.environ, path, 10)
    try:
        wait_until(lambda: keeper.was_ready and starts.exists() and starts.read_text())
        keeper._process.kill()
        wait_until(lambda: len(starts.read_text().split()) == 2)
        assert starts.read_text().split() == ["None", "1"]
    finally:
        keeper.terminate()
        children.kill()
