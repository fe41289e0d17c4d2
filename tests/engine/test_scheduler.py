from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.block_hashes import extend_hashes, snapshot_hash
from octavo_proto.steps import Capacity, Sampling, StepResult


def make_scheduler(blocks=100, budget=100):
    return Scheduler(Capacity(blocks, 4, 64, 8, budget), prefix_caching=True)


def add(scheduler, request_id, prompt, max_tokens=1, salt=b""):
    scheduler.add(Request(request_id, list(prompt), len(prompt), len(prompt) + max_tokens, Sampling(), salt))


def run_alone(scheduler, prompt, salt=b""):
    """Returns the request as the worker saw it."""
    add(scheduler, 0, prompt, salt=salt)
    (new,) = scheduler.schedule().new
    scheduler.update(StepResult([0], [0]))
    return new


def test_the_next_step_is_planned_before_the_last_result_but_not_past_max_tokens():
    scheduler = make_scheduler()
    add(scheduler, 1, range(5), max_tokens=2)
    assert [scheduler.schedule().counts for _ in range(2)] == [{1: 5}, {1: 1}]
    assert scheduler.schedule() is None


def test_a_long_prompt_is_chunked_beside_a_decode():
    scheduler = make_scheduler(budget=8)
    add(scheduler, 1, [9, 9], max_tokens=9)
    add(scheduler, 2, range(16))
    assert [scheduler.schedule().counts for _ in range(3)] == [{1: 2, 2: 6}, {1: 1, 2: 7}, {1: 1, 2: 3}]


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = make_scheduler()
    for request_id in range(3):
        add(scheduler, request_id, [*range(12), 50 + request_id])
    assert scheduler.schedule().counts == {0: 13, 1: 1, 2: 1}


def test_a_preempted_request_resumes_with_the_token_that_was_in_flight():
    scheduler = make_scheduler(blocks=2)
    add(scheduler, 1, [1] * 4, max_tokens=2)
    add(scheduler, 2, [2] * 4, max_tokens=2)
    scheduler.schedule()
    assert scheduler.schedule().released == [2]
    scheduler.update(StepResult([1, 2], [7, 8]))
    scheduler.update(StepResult([1], [7]))
    (resumed,) = scheduler.schedule().new
    assert (resumed.tokens, resumed.prompt_length) == ([2, 2, 2, 2, 8], 4)


def test_no_request_is_preempted_to_make_room_for_drafts():
    scheduler = Scheduler(Capacity(2, 4, 64, 8, 100, max_draft_tokens=16), prefix_caching=True)
    add(scheduler, 1, [1], max_tokens=9)
    add(scheduler, 2, [2], max_tokens=9)
    assert [scheduler.schedule().counts for _ in range(2)] == [{1: 1, 2: 1}] * 2


def test_the_least_recently_used_prefix_is_evicted_tail_first():
    scheduler = make_scheduler(blocks=5)
    first, second = [1] * 9, [2] * 9
    for prompt in (first, second, first, [3] * 5):
        run_alone(scheduler, prompt)
    assert [run_alone(scheduler, prompt).computed for prompt in (first, second)] == [8, 4]


def test_used_blocks_are_handed_out_before_untouched_ones():
    scheduler = make_scheduler()
    assert {block for token in range(20) for block in run_alone(scheduler, [token] * 3).blocks[0]} == {0}


def test_a_block_is_shared_only_after_the_same_prefix_and_salt():
    scheduler = make_scheduler()
    run_alone(scheduler, [1] * 4 + [2] * 5)
    assert run_alone(scheduler, [2] * 9).computed == 0
    assert run_alone(scheduler, [1] * 4 + [2] * 5, salt=b"other").computed == 0
    assert run_alone(scheduler, [1] * 4 + [2] * 4).computed == 4


def test_priority_then_moved_requests_go_first_and_are_preempted_last():
    scheduler = make_scheduler(blocks=3)
    for request_id, fields in enumerate([{}, {"moved": True}, {"priority": -1}, {"priority": 1}]):
        scheduler.add(Request(request_id, [request_id] * 4, 4, 9, Sampling(), **fields))
    assert list(scheduler.schedule().counts) == [2, 1, 0]
    assert scheduler.schedule().released == [0, 1]


def test_a_vector_ends_its_request_with_no_token_and_leaves_all_its_blocks_cached():
    scheduler = make_scheduler()
    add(scheduler, 1, range(8), max_tokens=0)
    add(scheduler, 2, [9], max_tokens=0)
    assert scheduler.schedule().counts == {1: 8, 2: 1}
    assert scheduler.schedule() is None
    scheduler.abort(2)
    outputs = scheduler.update(StepResult(vectors={1: b"one", 2: b"two"}))
    assert (outputs.tokens, outputs.vectors, outputs.finished) == ([], {1: b"one"}, {1: "length"})
    assert not scheduler.requests
    assert run_alone(scheduler, range(9)).computed == 8


def test_gateways_hear_of_a_snapshot_and_of_its_eviction():
    scheduler = Scheduler(Capacity(24, 4, 64, 8, 100, state_blocks=3), prefix_caching=True)
    scheduler.cache.watch()
    hashes = []
    extend_hashes(hashes, 12, [1] * 50, 4, b"")
    run_alone(scheduler, [1] * 50)
    changes = scheduler.cache.take_changes()
    assert changes[snapshot_hash(hashes[9])]
    assert all(changes[block_hash] for block_hash in hashes)
    run_alone(scheduler, [2] * 50)
    assert not scheduler.cache.take_changes()[snapshot_hash(hashes[9])]
