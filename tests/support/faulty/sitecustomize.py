"""Stand-ins for bugs, in whatever service starts with this folder on its PYTHONPATH. A prompt sets each one off."""

import os
import sys
import time
from collections import Counter

CRASHES_AN_ENGINE, CRASHES_A_WORKER, HANGS_A_STEP_ONCE = [66] * 5, [67] * 5, [77] * 5
CRASHES_A_SIXTH_STEP = [68] * 5

if "engine" in sys.orig_argv:
    from octavo_engine.scheduling.scheduler import Scheduler

    def add(self, request, add=Scheduler.add):
        if request.tokens == CRASHES_AN_ENGINE:
            os._exit(70)
        add(self, request)

    def update(self, result, update=Scheduler.update, steps=Counter()):  # noqa: B006
        for request_id in result.ids:
            steps[request_id] += 1
            request = self.requests.get(request_id)
            if request and steps[request_id] == 6 and request.tokens[:5] == CRASHES_A_SIXTH_STEP:
                os._exit(72)
        return update(self, result)

    Scheduler.add = add
    Scheduler.update = update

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
