"""Many offloaded prompts that return at once, each too long for one step's copies. The worker is a stand-in."""

import itertools

import pytest

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Capacity, Sampling, StepResult

LENGTH = 801


class Replica:
    def __init__(self, max_num_seqs=64):
        sizes = {"num_blocks": 210, "block_size": 16, "max_model_len": 999, "host_blocks": 9999, "fetched_blocks": 4}
        capacity = Capacity(max_num_seqs=max_num_seqs, max_num_batched_tokens=512, **sizes)
        self.scheduler = Scheduler(capacity, prefix_caching=True)
        self.ids = itertools.count()

    def add(self, token, length=LENGTH, **fields):
        request = Request(next(self.ids), [token] * length, length, length + 20, Sampling(), **fields)
        self.scheduler.add(request)
        return request

    def run(self, steps=10**5):
        for _ in range(steps):
            if not (step := self.scheduler.schedule()):
                return
            sampled = [each for each in step.counts if self.scheduler.requests[each].awaited]
            self.scheduler.update(StepResult(ids=sampled, tokens=[0] * len(sampled)))


@pytest.mark.parametrize("max_num_seqs", [2, 64])
def test_they_do_not_evict_each_other(max_num_seqs):
    replica = Replica(max_num_seqs)
    for _ in range(2):
        requests = [replica.add(token) for token in range(1, 30)]
        replica.run()
    assert [request.cached_tokens for request in requests] == [LENGTH - 1] * len(requests)


def test_a_short_one_does_not_wait_for_long_ones():
    replica = Replica()
    replica.add(99, length=33)
    for token in range(1, 12):
        replica.add(token)
    replica.run()
    for token in range(1, 4):
        replica.add(token)
    replica.run(steps=1)
    short = replica.add(99, length=33)
    replica.run(steps=2)
    assert short.cached_tokens == 32
