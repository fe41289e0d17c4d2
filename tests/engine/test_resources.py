"""Which grammars, adapters and images the engine has its worker load and keep. The worker is a stand-in."""

import cProfile
import random
from collections import deque

import pytest

from octavo_engine.admission.resources import Resources
from octavo_engine.links import wire
from octavo_engine.request import Request
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import AdapterSource, GrammarSource, Image, ImageSource, Loaded, Sampling

MIB = 1 << 20
VOCABULARY = wire.read_vocabulary(pb.Vocabulary(tokenizer=b"tokenizer", end_tokens=[2]))


class Engine:
    """Drives Resources as EngineCore does. Each letter of `images` is an image of 10 tokens."""

    def __init__(self, image_tokens=0):
        self.resources = Resources(image_tokens)
        self.sent, self.started, self.failed = [], [], []
        self.unanswered = deque()

    def add(self, request_id, images="", grammar="", adapter=None, is_on_trial=False, **fields):
        files = [{"digest": name.encode(), "data": name.encode(), "starts": [0], "run_length": 10} for name in images]
        message = pb.Request(images=files, grammar=grammar, adapter=adapter and {"digest": adapter.encode()})
        request = Request(request_id, [0], 1, 2, Sampling(), images=[Image(0, [0], 10, 0) for _ in images], **fields)
        self.resources.acquire(request, wire.read_needs(message, VOCABULARY), is_on_trial)
        self.advance()
        return request

    def release(self, *request_ids):
        for request_id in request_ids:
            self.resources.release(request_id)
        self.advance()

    def answer(self, error=""):
        failed = self.resources.loaded(Loaded(self.unanswered.popleft().id, error))
        self.failed += failed
        self.release(*failed)

    def answer_all(self):
        """The ids of the requests that it starts."""
        self.started = []
        while self.unanswered:
            self.answer()
        return self.started

    def advance(self):
        self.started += [request.id for request in self.resources.take_ready()]
        loads = list(self.resources.take_loads())
        self.sent += loads
        self.unanswered += loads

    @property
    def grammars(self):
        return [load.resource.grammar.strip() for load in self.sent]

    @property
    def images(self):
        return b"".join(load.resource.data for load in self.sent).decode()


@pytest.fixture
def crowded():
    """One tenant has asked for 40 large grammars, each named after its request."""
    engine = Engine()
    for request_id in range(1, 41):
        engine.add(request_id, grammar=str(request_id).ljust(MIB))
    return engine


def test_large_grammars_keep_no_small_one_and_no_other_tenant_waiting(crowded):
    crowded.add(41, grammar="small")
    crowded.add(42, grammar="large".ljust(MIB), tenant="other")
    crowded.add(43, grammar="40".ljust(MIB), tenant="other")
    assert crowded.grammars == ["1", "2", "small", "large", "40"]


def test_a_trial_does_not_wait_for_the_room_of_the_requests_that_it_keeps_from_starting(crowded):
    assert crowded.answer_all() == [1, 2, 3, 4]
    crowded.add(41, grammar="40".ljust(MIB), is_on_trial=True)
    assert 41 in crowded.answer_all()


def test_a_grammar_whose_requests_have_left_is_not_compiled(crowded):
    crowded.release(*range(1, 40))
    assert crowded.answer_all() == [40]
    assert crowded.grammars == ["1", "2", "40"]


def test_the_worker_holds_only_so_many_grammars_and_every_request_gets_its_turn(crowded):
    served = []
    while running := crowded.answer_all():
        assert len(running) <= 4
        assert len(crowded.sent) - sum(len(load.forget) for load in crowded.sent) <= 6
        served += running
        crowded.release(*running)
    assert served == list(range(1, 41))


def test_a_grammar_that_fails_frees_its_room(crowded):
    while crowded.unanswered:
        crowded.answer(error="wrong")
    assert (crowded.failed, crowded.started) == (list(range(1, 41)), [])


def test_a_spare_grammar_is_used_again_and_kept_while_it_is(crowded):
    crowded.answer_all()
    crowded.release(1)
    again = crowded.add(41, grammar="1".ljust(MIB))
    assert (crowded.started[-1], again.grammar) == (41, crowded.sent[0].id)
    crowded.release(2, 3, 4)
    while running := crowded.answer_all():
        crowded.release(*running)
    assert len(crowded.sent) == 40
    assert not any(again.grammar in load.forget for load in crowded.sent)


def test_a_vocabulary_is_sent_once(crowded):
    vocabularies = [(load.resource.tokenizer, load.resource.end_tokens) for load in crowded.sent]
    assert vocabularies == [(b"tokenizer", [2]), (b"", [])]


@pytest.mark.parametrize(("kind", "kept"), [("grammar", 32), ("adapter", 16)])
def test_only_so_many_spares_are_kept(kind, kept):
    engine = Engine()
    for request_id in range(kept + 2):
        engine.add(request_id, **{kind: str(request_id)})
        engine.release(*engine.answer_all())
    assert [load.forget for load in engine.sent] == [[]] * (kept + 1) + [[engine.sent[0].id]]


def test_a_request_starts_once_it_has_everything_and_knows_their_ids():
    engine = Engine(image_tokens=20)
    request = engine.add(1, images="aba", grammar="g", adapter="x")
    for _ in range(3):
        engine.answer()
    assert engine.started == []
    assert engine.answer_all() == [1]
    assert [type(load.resource) for load in engine.sent] == [GrammarSource, AdapterSource, ImageSource, ImageSource]
    grammar, adapter, a, b = (load.id for load in engine.sent)
    assert (request.grammar, request.adapter, [image.id for image in request.images]) == (grammar, adapter, [a, b, a])
    assert len({0, grammar, adapter, a, b}) == 5


def test_images_are_encoded_once_and_one_at_a_time_and_tenants_take_turns():
    engine = Engine(image_tokens=1000)
    engine.add(1, "abcd", tenant="many")
    engine.add(2, "efa", tenant="many")
    engine.add(3, "gh", tenant="one")
    assert engine.images == "a"
    assert engine.answer_all() == [3, 2, 1]
    assert engine.images == "agbhecfd"


def test_requests_wait_for_room_unless_they_were_moved_and_spares_make_way():
    engine = Engine(image_tokens=20)
    engine.add(1, "ab")
    engine.add(2, "c")
    assert engine.answer_all() == [1]
    engine.add(3, "d", moved=True)
    assert engine.answer_all() == [3]
    engine.release(1)
    assert (engine.images, engine.sent[-1].forget) == ("abdc", [1, 2])


def test_a_failed_image_fails_only_its_requests_and_an_abandoned_one_is_never_sent():
    engine = Engine(image_tokens=1000)
    for request_id, images in enumerate(["ab", "a", "c", "d"]):
        engine.add(request_id, images)
    engine.release(2)
    engine.answer(error="no")
    engine.add(4, "a")
    assert engine.answer_all() == [3, 4]
    assert (engine.images, engine.failed) == ("ada", [0, 1])


def test_tenants_take_turns_for_room_and_a_calls_choices_take_one():
    engine = Engine(image_tokens=10)
    for request_id, name in enumerate("abbcd"):
        engine.add(request_id, name, tenant="many")
    engine.add(8, "y", tenant="few")
    engine.add(9, "z", tenant="few")
    for running in ([0], [1, 2], [8], [3], [9], [4]):
        assert engine.answer_all() == running
        engine.release(*running)


def test_a_request_that_needs_no_room_passes_but_cannot_hold_the_room_for_ever():
    engine = Engine(image_tokens=10)
    engine.add(1, "a")
    engine.answer()
    engine.add(2, "b")
    engine.add(3, "a")
    engine.release(1)
    engine.add(4, "a")
    assert engine.started == [1, 3]
    engine.release(3)
    assert engine.answer_all() == [2]


def test_requests_that_wait_for_an_adapter_take_linear_time():
    engine = Engine()
    with cProfile.Profile() as profile:
        for request_id in range(1000):
            engine.add(request_id, adapter="a")
        for request_id in range(999):
            engine.release(request_id)
    assert sum(entry.callcount for entry in profile.getstats()) < 200 * 1000
    assert engine.answer_all() == [999]


@pytest.mark.parametrize("seed", range(20))
def test_under_random_arrivals_aborts_and_failures_no_request_is_stuck_or_loses_a_resource(seed):
    draw = random.Random(seed)
    engine = Engine(image_tokens=30)
    live = {}
    for request_id in range(200):
        live[request_id] = engine.add(
            request_id,
            images=draw.choices("abcdefgh", k=draw.randrange(4)),
            grammar=draw.choice(["", str(draw.randrange(50))]),
            adapter=draw.choice([None, str(draw.randrange(30))]),
            tenant=draw.choice("xyz"),
            moved=draw.random() < 0.1,
        )
        while engine.unanswered and draw.random() < 0.7:
            engine.answer(error=draw.choices(["", "no"], weights=[9, 1])[0])
        loaded = {load.id for load in engine.sent} - {load.id for load in engine.unanswered}
        loaded -= {forgotten for load in engine.sent for forgotten in load.forget}
        running = [live[each] for each in engine.started if each in live]
        for request in running:
            assert {request.grammar, request.adapter, *(image.id for image in request.images)} - {0} <= loaded
        for ending in [*(request.id for request in running if draw.random() < 0.3), draw.randrange(200)]:
            engine.release(ending)
            live.pop(ending, None)
    running = engine.started
    while running or engine.unanswered:
        live = {request_id: request for request_id, request in live.items() if request_id not in running}
        engine.started = []
        engine.release(*running)
        running = engine.started + engine.answer_all()
    assert set(live) <= set(engine.failed)
