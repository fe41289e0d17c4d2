"""Grammars, bad words and thinking budgets in the runner, and what a slow mask does to the others."""

import itertools
import mmap
import threading
from types import SimpleNamespace

import pytest

from octavo_proto.steps import Step, StepResult, ThinkingBudget
from octavo_worker.readouts import guides, masking
from octavo_worker.readouts.grammars import Parser
from octavo_worker.readouts.mask_threads import MaskQueue
from tests.support import drafts, probes
from tests.support.guided import AMBIGUOUS, END, WORDS, Run, erratic_masks, masks_in_time, mixed_requests

DIGITS = "start: /[0-9]{300}/"
A, B, C = 260, 261, 262


@pytest.fixture(scope="module")
def worker(tiny_llama):
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "disable_by_batch_size": 64}
    return probes.load(tiny_llama, max_num_seqs=64, max_model_len=512, speculative_config=speculation)


@pytest.fixture
def start(worker, tiny_llama):
    return lambda **options: Run(worker, tiny_llama, **options)


@pytest.fixture
def release(monkeypatch):
    """A stand-in for an endless mask: those of the first grammar that is compiled wait for this event."""
    event = threading.Event()
    stuck = []

    def next_mask(parser, next_mask=Parser.next_mask):
        if parser._grammar is stuck[0]:
            event.wait(60)
        return next_mask(parser)

    def note(parser, grammar, vocab_size, note=Parser.__init__):
        stuck.append(grammar)
        note(parser, grammar, vocab_size)

    monkeypatch.setattr(Parser, "__init__", note)
    monkeypatch.setattr(Parser, "next_mask", next_mask)
    yield event
    event.set()


def test_an_empty_step_has_an_empty_result(start):
    assert start().runner.launch(Step()).wait() == StepResult()


@pytest.mark.parametrize("capacity", [{}, {"num_blocks": 5}, {"max_num_batched_tokens": 3}], ids=str)
def test_late_masks_change_no_token_or_logprob(start, monkeypatch, capacity):
    with masks_in_time():
        in_time = mixed_requests(start()).finish()
    monkeypatch.setattr(Parser, "next_mask", erratic_masks(offset=0))
    late = mixed_requests(start(**capacity)).finish()
    assert late.postponed[0]
    assert not in_time.postponed
    assert (late.tokens, late.logprobs) == (in_time.tokens, in_time.logprobs)


def test_others_finish_while_the_masks_of_many_choices_are_stuck(start, release):
    run = start()
    for request_id in range(20):
        run.add(request_id, 3, WORDS, call="one")
    run.add(20, 30, DIGITS).add(21, 30).finish(20, 21)
    assert [len(run.tokens[request_id]) for request_id in (0, 19, 20, 21)] == [0, 0, 30, 30]
    release.set()
    assert {len(run.finish().tokens[request_id]) for request_id in range(20)} == {3}


def test_a_tenants_stuck_calls_leave_another_tenant_a_thread(start, release):
    run = start()
    for request_id in range(1, 21):
        run.add(request_id, 3, WORDS, tenant="heavy")
    assert len(run.add(21, 30, DIGITS, tenant="light").finish(21).tokens[21]) == 30


def served(stand_ins, turns):
    """Each guide comes back for its next mask at once."""
    queue = MaskQueue(max_threads=1)
    for guide in stand_ins:
        queue.put(guide)
    names = []
    for _ in range(turns):
        guide = queue.take()
        queue.put(guide)
        queue.end_turn(guide)
        names.append(guide.request_id)
    return names


def stand_in_guide(request_id, call, tenant="", usual_seconds=1):
    return SimpleNamespace(request_id=request_id, call=call, tenant=tenant, usual_seconds=usual_seconds)


def test_calls_share_the_masks_time_whatever_their_n():
    siblings = [stand_in_guide(request_id, call=1) for request_id in range(64)]
    assert served([*siblings, stand_in_guide(64, call=2)], turns=4) == [0, 64, 0, 64]
    costly = stand_in_guide(0, call=1, usual_seconds=9)
    assert served([costly, stand_in_guide(1, call=2)], turns=100).count(1) == 90


def test_tenants_take_turns_at_masks_however_many_calls_each_has():
    many = [stand_in_guide(request_id, call=request_id) for request_id in range(48)]
    assert served([*many, stand_in_guide(48, call=48, tenant="b")], turns=6) == [0, 48, 1, 48, 2, 48]


def test_a_tenants_parsers_share_a_limit_on_memory(start, monkeypatch):
    counter = itertools.count(step=5 << 20)  # a stand-in, by which every mask takes 5 MiB
    monkeypatch.setattr(guides, "touched_bytes", lambda: next(counter))
    monkeypatch.setattr(guides, "MAX_BYTES_A_TENANT", 200 << 20)
    run = start().add(1, 100, WORDS, tenant="heavy").add(2, 5, DIGITS, tenant="light").finish()
    assert run.failed == {1: guides.TOO_LARGE}


def test_a_threads_new_memory_is_counted():
    before = guides.touched_bytes()
    with mmap.mmap(-1, 8 << 20) as memory:
        memory.write(bytes(8 << 20))
    assert guides.touched_bytes() - before >= 8 << 20


def test_the_blocks_of_a_postponed_request_can_be_shared(start, release):
    prompt = list(range(100, 132))  # its last token fills a block
    run = start().add(0, 3, WORDS, prompt=prompt)
    run.step()
    run.add(1, 5, prompt=[*prompt, 7])
    sharer = run.scheduler.requests[1]
    run.finish(1)
    assert (sharer.cached_tokens, run.tokens[0]) == (32, [])
    start().add(2, 1, prompt=[9] * 40).finish()  # over the same blocks
    assert run.logprobs[1] == start().add(1, 5, prompt=[*prompt, 7]).finish().logprobs[1]


def test_a_step_that_has_only_postponed_requests_waits_for_a_mask(start, release, monkeypatch):
    run = start().add(0, 1, WORDS)
    run.step()
    monkeypatch.setattr(masking, "_IDLE_SECONDS", 60)
    threading.Timer(0.1, release.set).start()
    run.step()
    assert (run.postponed[0], len(run.tokens[0])) == (1, 1)


@pytest.mark.parametrize("n", [1, 60])
def test_an_ambiguous_grammar_fails_past_its_budget_and_alone(start, monkeypatch, n):
    monkeypatch.setattr(guides, "SECONDS_A_TOKEN", 0.0002)  # since a tiny vocabulary makes every mask quick
    monkeypatch.setattr(guides, "SECONDS_SAVED", 0.02)
    alone = start().add(n, 50).add(n + 1, 20, DIGITS).finish()
    run = start().add(n, 50).add(n + 1, 20, DIGITS)
    for request_id in range(n):
        run.add(request_id, 400, AMBIGUOUS, min_tokens=400, call="one")
    while not run.failed:
        run.step()
    run.finish(n, n + 1)
    assert set(run.failed.values()) == {guides.OVER_BUDGET}
    assert max(run.failed) < n
    assert [run.tokens[n], run.tokens[n + 1]] == [alone.tokens[n], alone.tokens[n + 1]]


def test_a_long_output_is_read_again_in_slices(start, monkeypatch):
    whole = start().add(0, 60, WORDS).finish().tokens[0]
    monkeypatch.setattr(guides, "_SLICE_SECONDS", 0)
    assert start().add(0, 60, WORDS, output=whole[:50]).finish().tokens[0] == whole


@drafts.at_any_cost()
def test_bad_words_never_appear_and_all_else_does(start):
    fields = {"allowed_tokens": [A, B, C, 7], "bad_words": [[7], [A, B], [C, C, C]], "prompt": [1, A]}
    fields["temperature"] = 100.0  # so that every pair is about as likely
    run = start().add(0, 300, **fields).add(1, 300, allowed_tokens=[A], prompt=[A] * 9).finish()
    tokens = run.tokens[0]
    assert run.accepted  # the other request's drafts shared its steps
    assert set(itertools.pairwise(tokens)) == set(itertools.product([A, B, C], repeat=2)) - {(A, B)}
    assert [C, C, C] not in [tokens[index : index + 3] for index in range(300)]
    for length in range(1, 12):
        assert start().add(0, 14, output=tokens[:length], **fields).finish().tokens[0] == tokens[:14]


def test_the_prompt_begins_no_bad_word(start):
    run = start().add(0, 1, prompt=[1, A], allowed_tokens=[B], bad_words=[[A, B]])
    assert run.finish().tokens[0] == [B]


def test_bad_words_that_leave_nothing_fail_the_request_or_override_min_tokens(start):
    run = start().add(0, 9, allowed_tokens=[A], bad_words=[[A, A]])
    run.add(1, 9, allowed_tokens=[A, END], bad_words=[[A, A]], stop_tokens=[END], min_tokens=5).finish()
    assert run.failed == {0: "no token that is allowed can continue the output"}
    assert run.tokens[1] == [A, END]


@pytest.mark.parametrize(
    ("budget", "before", "expected"),
    [
        (ThinkingBudget(2, [7], [8, 9], True), [], [A, A, 8, 9, A, A, A, A]),
        (ThinkingBudget(0, [7], [8], True), [], [8, *[A] * 7]),
        (ThinkingBudget(2, [7], [8], False), [], [A] * 8),
        (ThinkingBudget(2, [6, 7], [8], False), [7, 6, 7], [7, 6, 7, A, A, 8, A, A]),
        (ThinkingBudget(2, [7], [8, 9], True), [A, 8], [A, 8, 9, *[A] * 5]),
        (ThinkingBudget(2, [7], [8], True), [8, 7], [8, 7, *[A] * 6]),
    ],
    ids=["begun", "none", "never begun", "begun later", "half closed", "over in time"],
)
def test_a_thought_is_closed_at_its_budget_wherever_it_resumes(start, budget, before, expected):
    for length in range(len(before), 8):
        run = start().add(0, 8, output=expected[:length], thinking=budget, allowed_tokens=[A])
        assert run.finish().tokens[0] == expected
