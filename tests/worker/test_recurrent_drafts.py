"""Drafts change no bit of a recurrent model, which computes no token twice and lets the host run ahead."""

import os
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest

from octavo_worker.kernels.transfers import Event
from octavo_worker.readouts import guides
from octavo_worker.readouts.grammars import Parser
from tests.support import probes
from tests.support.guided import Run, erratic_masks, masks_in_time
from tests.support.tiny_models import save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
FAMILIES = {"delta net": "qwen3_5_text", "kda": "glm5_next", "mamba": "nemotron_h"}
FLAGS = {"max_model_len": 512, "kv_cache_memory_bytes": "32M"}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 32}
PROMPT = [7, 8, 8, 7, 7, 7, 8, 9, 8, 7, 9] * 4
# The first soon repeats itself, so whole drafts are accepted. The others get about half of theirs.
STYLES = [{"temperature": 0, "allowed_tokens": [7, 8]}, *[{"temperature": 9, "allowed_tokens": [7, 8]}] * 2]


@pytest.fixture(scope="module", params=FAMILIES)
def plain(request, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), FAMILIES[request.param])
    worker = probes.load(model, **FLAGS)

    @cache
    def logprobs(requests):
        with masks_in_time():
            return requests(Run(worker, model)).logprobs

    return SimpleNamespace(model=model, logprobs=logprobs)


@pytest.fixture
def worker(plain, draft_tokens):
    return probes.load(plain.model, **FLAGS, speculative_config=NGRAM)


def three_requests(run, length=120):
    for index, style in enumerate(STYLES):
        run.add(index, length, prompt=PROMPT[index:], **style)
    return run.finish()


def continued(run):
    """Later turns of one chat. The second leaves a snapshot within what the first generated, which the third finds."""
    three_requests(run)
    chat = [*PROMPT[1:], *run.tokens[1]]
    run.add(3, 30, prompt=chat, **STYLES[1]).add(4, 60, **STYLES[2]).finish(3)
    return run.add(5, 30, prompt=[*chat, *run.tokens[3][:3]], **STYLES[1]).finish()


def guided(run):
    return run.add(0, 40, "start: /[ab]{300}/").add(1, 40, "start: /(ab|cd){150}/").add(2, 60, **STYLES[1]).finish()


def test_no_sure_token_is_computed_twice(plain, worker, draft_tokens, monkeypatch):
    inputs = worker[0].context.inputs
    computed = Counter()

    def counting(plan, stage=inputs.stage):
        computed.update({row.request_id: count for row, count in zip(plan.rows, plan.counts, strict=True)})
        stage(plan)

    monkeypatch.setattr(inputs, "stage", counting)
    assert three_requests(Run(worker, plain.model)).logprobs == plain.logprobs(three_requests)
    drafted, accepted = draft_tokens()
    assert drafted > accepted > 100
    needed = sum(len(PROMPT[index:]) + 120 - 1 for index in range(3))  # the last token is only sampled
    assert computed.total() == needed + drafted - accepted


def test_preemption_and_snapshots_of_generated_text(plain, worker):
    run = continued(Run(worker, plain.model))
    assert run.logprobs == plain.logprobs(continued)
    assert run.scheduler._totals.prefix_cache_hits >= 144

    capacity = worker[1].capacity
    of_two = 2 * (capacity.state_blocks + sum(each.most_blocks(120, capacity.block_size) for each in capacity.groups))
    crowded = three_requests(Run(worker, plain.model, num_blocks=-(-of_two // len(capacity.groups))))
    assert crowded.logprobs == plain.logprobs(three_requests)
    assert crowded.scheduler._totals.preemptions
    assert crowded.accepted

    worker[0].reset()
    states = worker[0].parts[0]
    assert sorted(states._free_slots) == list(range(len(states._runs.slots)))


def test_late_masks(plain, worker, monkeypatch):
    expected = plain.logprobs(guided)
    monkeypatch.setattr(guides, "_DRAFT_SECONDS", 60)
    monkeypatch.setattr(Parser, "next_mask", erratic_masks(offset=0, every=25))
    late = guided(Run(worker, plain.model))
    assert late.postponed and late.accepted
    assert late.logprobs == expected


@pytest.mark.parametrize("draft_tokens", ["ahead"], indirect=True)
def test_a_step_is_launched_before_the_drafts_of_the_last_are_read(plain, worker, monkeypatch):
    """An event that is never done stands in for a slow device."""
    expected = plain.logprobs(three_requests)
    launched, waited, launch = [], [], worker[0].launch

    def watching(step):
        launched.append(launch(step))
        if len(launched) > 1 and launched[-2].result.drafted:
            waited.append(not launched[-2].readers)
        return launched[-1]

    monkeypatch.setattr(Event, "is_done", lambda _: False)
    monkeypatch.setattr(worker[0], "launch", watching)
    assert three_requests(Run(worker, plain.model)).logprobs == expected
    assert len(waited) > 20
    assert not any(waited)


@pytest.mark.exhaustive
@pytest.mark.parametrize("draft_tokens", ["ahead"], indirect=True)
def test_in_triton(plain, draft_tokens):
    flags = FLAGS | {"device": "cuda" if ON_GPU else "interpreter", "dtype": "bfloat16", "max_num_batched_tokens": 64}

    def logprobs(speculation):
        worker = probes.load(plain.model, **flags, enforce_eager=not ON_GPU, speculative_config=speculation)
        run = Run(worker, plain.model)
        if ON_GPU:
            return continued(run).logprobs
        return run.add(0, 9, prompt=PROMPT[:13], **STYLES[1]).finish().logprobs

    assert logprobs(NGRAM) == logprobs("none")
    drafted, accepted = draft_tokens()
    assert drafted > accepted > 0
