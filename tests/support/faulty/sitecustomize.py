"""Stand-ins for bugs, in whatever service starts with this folder on its PYTHONPATH. A prompt sets each one off."""

import os
import sys
import time

CRASHES_AN_ENGINE, CRASHES_A_WORKER, HANGS_A_STEP_ONCE = [66] * 5, [67] * 5, [77] * 5

if "engine" in sys.orig_argv:
    from octavo_engine.scheduling.scheduler import Scheduler

    def add(self, request, add=Scheduler.add):
        if request.tokens == CRASHES_AN_ENGINE:
            os._exit(70)
        add(self, request)

    Scheduler.add = add

if "worker" in sys.orig_argv:
    from octavo_worker.step.rows import RequestRows

    def add(self, request, add=RequestRows.add):
        if request.tokens == CRASHES_A_WORKER:
            os._exit(71)
        if request.tokens == HANGS_A_STEP_ONCE and not os.path.exists(mark := os.environ["HUNG_MARK"]):
            os.mkdir(mark)
            time.sleep(3600)
        return add(self, request)

    RequestRows.add = add
