import os
import sys

from octavo._keeper import Keeper
from octavo_runtime.process import Children
from tests.support.services import wait_until


def test_a_child_that_crashes_before_its_readiness_is_polled_is_restarted(caplog):
    crash = "from octavo_runtime.process import report_loaded; report_loaded(); raise SystemExit(1)"
    children = Children()
    keeper = Keeper(children, "stand-in", [sys.executable, "-c", crash], os.environ, str(children.folder / "none"), 1)
    try:
        wait_until(lambda: keeper.gave_up_because or "restarting it" in caplog.text)
        assert (keeper.was_ready, keeper.gave_up_because) == (True, None)
    finally:
        keeper.terminate()
        children.kill()
