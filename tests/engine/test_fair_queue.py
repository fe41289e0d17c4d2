"""Who is admitted next, and who gives way."""

import itertools

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Capacity, Sampling, StepResult


class Engine:
    def __init__(self, max_num_seqs, blocks=1000, budget=100):
        self.scheduler = Scheduler(Capacity(blocks, 4, 400, max_num_seqs, budget), prefix_caching=False)
        self.ids, self.names = itertools.count(), {}

    def add(self, name, count=1, prompt=2, max_tokens=1, **fields):
        for request_id in itertools.islice(self.ids, count):
            self.names[request_id] = name
            self.scheduler.add(Request(request_id, [1] * prompt, prompt, prompt + max_tokens, Sampling(), **fields))

    def step(self):
        """The names of the requests that got a token."""
        step = self.scheduler.schedule()
        ids = [request_id for request_id in step.counts if self.scheduler.requests[request_id].awaited]
        self.scheduler.update(StepResult(ids, [1] * len(ids)))
        return "".join(sorted(self.names[request_id] for request_id in ids))


def test_single_requests_of_one_tenant_are_first_come_first_served():
    engine = Engine(max_num_seqs=1)
    for name in "abcd":
        engine.add(name)
    assert [engine.step() for _ in range(4)] == list("abcd")


def test_calls_take_turns():
    engine = Engine(max_num_seqs=1)
    engine.add("a", count=3, call="a")
    engine.add("b", count=3, call="b")
    engine.add("c")
    assert "".join(engine.step() for _ in range(7)) == "abcabab"


def test_tenants_take_turns_however_many_calls_each_has():
    engine = Engine(max_num_seqs=1)
    engine.add("a", count=4, tenant="a")
    engine.add("b", count=2, tenant="b")
    assert "".join(engine.step() for _ in range(6)) == "ababaa"


def test_a_run_of_new_tenants_does_not_starve_one_that_has_had_a_turn():
    engine = Engine(max_num_seqs=1)
    engine.add("a", count=3, tenant="a")
    order = engine.step()
    for name in "bcdefg":
        engine.add(name, tenant=name)
        order += engine.step()
    assert order == "abacdae"


def test_a_call_that_fills_the_batch_gives_up_places_down_to_an_equal_share():
    engine = Engine(max_num_seqs=6)
    engine.add("a", count=9, max_tokens=50, call="a")
    assert engine.step() == "aaaaaa"
    engine.add("b", count=9, max_tokens=50, call="b")
    assert [engine.step() for _ in range(5)] == ["aaaaab", "aaaabb", "aaabbb", "aaabbb", "aaabbb"]


def test_a_call_that_fills_the_cache_gives_up_blocks():
    engine = Engine(max_num_seqs=9, blocks=8)
    engine.add("a", count=4, prompt=5, max_tokens=3, call="a")
    assert engine.step() == "aaaa"
    engine.add("b", prompt=15)
    assert engine.step() == "aab"


def test_no_stream_is_stopped_for_another_tenant():
    engine = Engine(max_num_seqs=3)
    engine.add("a", count=3, max_tokens=50, tenant="a")
    engine.step()
    engine.add("b", tenant="b")
    assert engine.step() == "aaa"


def test_when_blocks_run_out_a_call_with_many_choices_pays_before_a_later_client():
    engine = Engine(max_num_seqs=9, blocks=8)
    engine.add("a", count=5, max_tokens=12, call="a")
    engine.step()
    engine.add("b", max_tokens=12)
    assert all("b" in engine.step() for _ in range(12))


def test_the_long_prompts_of_an_earlier_call_do_not_pause_a_stream():
    engine = Engine(max_num_seqs=9, budget=10)
    engine.add("a", count=5, prompt=25, call="a")
    engine.add("b", max_tokens=9)
    tokens = "".join("b" if "b" in engine.step() else "-" for _ in range(11))
    assert tokens == "--bbbbbbbbb"


def test_a_step_describes_only_so_many_numbers():
    scheduler = Scheduler(Capacity(100, 4, 400, 50, 100), prefix_caching=False)
    for request_id in range(50):
        scheduler.add(Request(request_id, [1], 1, 9, Sampling(allowed_tokens=list(range(100_000)))))
    assert len(scheduler.schedule().new) == 3
