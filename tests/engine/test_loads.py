"""The engine's account of a worker's images and adapters, and of the adapters' seats."""

import cProfile
from types import SimpleNamespace

import pytest

from octavo_engine.links.loads import Loads
from octavo_engine.scheduling.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import marks_of
from octavo_proto.steps import Capacity, Loaded, Sampling, StepResult


def new_loads(image_tokens):
    seen = SimpleNamespace(sent=[], started=[], failed=[], model_faults=[])

    def fail(request_id, _, is_model_fault):
        seen.model_faults.append(is_model_fault)
        seen.failed.append(request_id)
        loads.release(request_id)

    def add(request_id, names, adapter=None, **fields):
        images = [{"digest": name.encode(), "data": name.encode(), "starts": [0], "run_length": 10} for name in names]
        message = pb.Request(images=images, adapter=adapter)
        loads.add(Request(request_id, [0], 1, 2, Sampling(), marks=marks_of(message), **fields), message)

    loads = Loads(image_tokens, send=seen.sent.append, start=lambda request: seen.started.append(request.id), fail=fail)
    seen.add = add
    seen.answer = lambda error="": loads.loaded(Loaded(seen.sent[-1].id, error, is_model_fault=bool(error)))
    seen.release = loads.release
    return seen


def test_images_are_encoded_once_and_tenants_take_turns():
    loads = new_loads(image_tokens=1000)
    loads.add(1, "abcd", tenant="many")
    loads.add(2, "efa", tenant="many")
    loads.add(3, "g", tenant="one")
    for _ in range(7):
        loads.answer()
    assert b"".join(message.data for message in loads.sent) == b"abgecfd"
    assert loads.started == [3, 2, 1]


def test_requests_wait_for_room_unless_they_were_moved_and_spares_make_way():
    loads = new_loads(image_tokens=20)
    loads.add(1, "ab")
    loads.answer()
    loads.answer()
    loads.add(2, "c")
    loads.add(3, "d", moved=True)
    loads.answer()
    assert loads.started == [1, 3]
    loads.release(1)
    assert (loads.sent[-1].data, loads.sent[-1].forget) == (b"c", [1, 2])


def test_a_failed_image_fails_only_its_requests_and_an_abandoned_one_is_never_sent():
    loads = new_loads(image_tokens=1000)
    for request_id, names in enumerate(["ab", "a", "c", "d"]):
        loads.add(request_id, names)
    loads.release(2)
    loads.answer(error="no")
    loads.answer()
    loads.add(4, "a")
    loads.answer()
    assert ([message.data for message in loads.sent], loads.failed, loads.started) == (
        [b"a", b"d", b"a"],
        [0, 1],
        [3, 4],
    )
    assert loads.model_faults == [True, True]


def test_tenants_take_turns_for_room_and_a_calls_choices_take_one():
    loads = new_loads(image_tokens=10)
    for request_id, name in enumerate("abbcd"):
        loads.add(request_id, name, tenant="many")
    loads.add(9, "z", tenant="one")
    for finished in ([0], [1, 2], [9], [3], [4]):
        loads.answer()
        assert loads.started == finished
        loads.started.clear()
        for request_id in finished:
            loads.release(request_id)


def test_a_request_that_needs_no_room_passes_but_cannot_hold_the_room_for_ever():
    loads = new_loads(image_tokens=10)
    loads.add(1, "a")
    loads.answer()
    loads.add(2, "b")
    loads.add(3, "a")
    loads.release(1)
    loads.add(4, "a")
    assert loads.started == [1, 3]
    loads.release(3)
    loads.answer()
    assert loads.started == [1, 3, 2]


def test_requests_that_wait_for_an_adapter_take_linear_time():
    loads = new_loads(image_tokens=0)
    with cProfile.Profile() as profile:
        for request_id in range(1000):
            loads.add(request_id, "", adapter={"digest": b"a"})
        for request_id in range(999):
            loads.release(request_id)
    assert sum(entry.callcount for entry in profile.getstats()) < 200 * 1000
    loads.answer()
    assert loads.started == [999]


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


def test_a_busy_adapter_gives_up_its_seat_and_the_base_model_never_waits():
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
