"""Stand-ins that make speculation the same in every run, and let a CPU's worker run ahead as a GPU's does.

`python -m tests.support.drafts LENGTH worker FLAGS` is a worker that drafts at any cost, and dies once a request is
that many tokens long.
"""

import contextlib
import os
import random
import sys
from unittest.mock import patch

import numpy as np

from octavo_worker.speculation import readout
from octavo_worker.speculation.pacing import Choice, Pacer
from octavo_worker.step.parts import PendingResult
from octavo_worker.step.runner import Runner
from tests.support.guided import masks_in_time


def _take_every_offer(pacer, chances, num_tokens, room):
    """Of the first speculator that makes one."""
    offers = np.count_nonzero(chances, axis=2)
    speculators = (offers > 0).argmax(axis=0).tolist()
    lengths = []
    for request, speculator in enumerate(speculators):
        lengths.append(min(int(offers[speculator, request]), room - sum(lengths)))
    return Choice(speculators, lengths, passes=0)


def at_any_cost():
    """Meanwhile every draft is as long as it can be. A tiny random model's would seldom pay."""
    return patch.object(Pacer, "choose", _take_every_offer)


def at_random():
    """Meanwhile each draft is any speculator's, and has any length, or none, as uneven timings might have it."""
    chance = random.Random(0)

    def choose(pacer, chances, num_tokens, room):
        kept = np.zeros_like(chances)
        for request in range(chances.shape[1]):
            speculator = chance.randrange(len(chances))
            length = chance.choice([0, 1, 2, 3, None])
            kept[speculator, request, :length] = chances[speculator, request, :length]
        return _take_every_offer(pacer, kept, num_tokens, room)

    return patch.object(Pacer, "choose", choose)


def a_step_ahead(is_ahead=True):
    """For workers that are loaded meanwhile."""
    return patch.dict(readout.UNREAD_STEPS, cpu=int(is_ahead))


@contextlib.contextmanager
def counted():
    """Gives a function that says how many draft tokens were proposed so far, and how many accepted."""
    results, wait = {}, PendingResult.wait

    def counting(pending):
        result = wait(pending)
        results[id(result)] = result
        return result

    with patch.object(PendingResult, "wait", counting):
        yield lambda: [sum(getattr(result, name) for result in results.values()) for name in ("drafted", "accepted")]


def _run_worker(fatal_length):
    from octavo._cli import main

    def launch(runner, step, launch=Runner.launch):
        if any(row.length >= fatal_length for row in runner.context.rows.by_id.values()):
            os._exit(71)
        return launch(runner, step)

    with at_any_cost(), masks_in_time(), patch.object(Runner, "launch", launch):
        main()


if __name__ == "__main__":
    _run_worker(fatal_length=int(sys.argv.pop(1)))
