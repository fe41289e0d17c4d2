"""Which adapters' requests run, when the worker has too few LoRA slots for all."""

import pytest

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Capacity, Sampling, StepResult


@pytest.mark.parametrize(("short_limit", "expected"), [(5, {3: 7, 1: 3}), (1000, {3: 10, 1: 10})])
def test_a_long_stream_beside_short_ones_starves_no_adapter(short_limit, expected):
    """Adapter 2's requests end after four tokens, whether or not their limit shows it."""
    scheduler = Scheduler(Capacity(100, 16, 64, 8, 1024, max_adapters=2), prefix_caching=False)
    scheduler.add(Request(0, [0], 1, 900, Sampling(), adapter=1))
    started = {}
    for now in range(20):
        scheduler.add(Request(10 * now + 1, [0], 1, short_limit, Sampling(stop_tokens=[1]), adapter=2))
        if now == 3:
            scheduler.add(Request(32, [0], 1, 2, Sampling(), adapter=3))
            scheduler.add(Request(33, [0], 1, 2, Sampling(), adapter=1))
        step = scheduler.schedule()
        started |= {request.adapter: now for request in step.new if request.id in (32, 33)}
        tokens = [int(len(scheduler.requests[each].tokens) == 4) for each in step.counts]
        scheduler.update(StepResult(ids=list(step.counts), tokens=tokens))
    assert started == expected


def test_a_busy_adapter_gives_up_its_slot_and_the_base_model_never_waits():
    scheduler = Scheduler(Capacity(100, 16, 64, 8, 64, max_adapters=1), prefix_caching=False)
    started = []
    for step_number in range(12):
        for adapter in [1, 2, 0] if step_number == 1 else [1]:
            number = len(started) + len(scheduler.waiting)
            scheduler.add(Request(number, [0], 1, 4, Sampling(), adapter=adapter))
        step = scheduler.schedule()
        started += [(request.adapter, step_number) for request in step.new]
        scheduler.update(StepResult(ids=list(step.counts), tokens=[0] * len(step.counts)))
    assert started[:5] == [(1, 0), (1, 1), (0, 1), (2, 4), (1, 7)]
