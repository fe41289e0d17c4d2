"""Stand-ins that make speculation the same in every run, and let a CPU's worker run ahead as a GPU's does."""

import contextlib
from unittest.mock import patch

import numpy as np

from octavo_worker.speculation import readout
from octavo_worker.speculation.pacing import Choice, Pacer
from octavo_worker.step.parts import PendingResult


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
