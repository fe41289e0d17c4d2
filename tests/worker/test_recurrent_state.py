"""A delta net's state gives the same bits however its request is cut, resumed, postponed or speculated on."""

from types import SimpleNamespace

import numpy as np
import pytest

from octavo_runtime.errors import StartupError
from octavo_worker.readouts.grammars import Parser
from tests.support import drafts, probes
from tests.support.guided import Run, erratic_masks, masks_in_time, mixed_requests
from tests.support.tiny_models import save_model

INTERPRETED = {"device": "interpreter", "enforce_eager": True, "max_num_batched_tokens": 64}
NGRAM = {"method": "ngram", "disable_by_batch_size": 9}
REPETITIVE = {"temperature": 0, "allowed_tokens": [7, 8, 9], "frequency_penalty": 0.05}


def prompt(seed, length=150):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe_text")
    worker = probes.load(model)
    alone = [Run(worker, model).add(index, 60, prompt=prompt(index)).finish() for index in range(3)]
    return SimpleNamespace(
        model=model,
        worker=worker,
        state_blocks=worker[1].capacity.state_blocks,
        tokens=[run.tokens[index] for index, run in enumerate(alone)],
        logprobs=[run.logprobs[index] for index, run in enumerate(alone)],
    )


def three_requests(run):
    for index in range(3):
        run.add(index, 60, prompt=prompt(index))
    return run


@pytest.mark.parametrize("budget", [1, 2, 3, 5, 16, 17, 149, 512])
def test_cut_anywhere(served, budget):
    run = three_requests(Run(served.worker, served.model, max_num_batched_tokens=budget)).finish()
    assert [run.logprobs[index] for index in range(3)] == served.logprobs


def test_live_states_limit_how_many_run_and_a_preempted_one_starts_again(served):
    run = three_requests(Run(served.worker, served.model, num_blocks=2 * (served.state_blocks + 10) + 3))
    run.step()
    assert len(run.scheduler.running) == 2
    run.finish()
    assert run.scheduler._totals.preemptions
    assert [run.logprobs[index] for index in range(3)] == served.logprobs
    assert run.scheduler.cache.pool.num_free == run.scheduler.cache.pool.size


def test_choices_and_a_resumed_request_start_from_the_snapshot_before_the_prompts_end(served):
    run = Run(served.worker, served.model).add(0, 60, prompt=prompt(0)).add(1, 60, prompt=prompt(0), seed=0).finish()
    run.add(2, 60, prompt=prompt(0), output=served.tokens[0][:40], seed=0).finish()
    assert run.scheduler._totals.prefix_cache_hits == 2 * 128
    assert (run.logprobs[0], run.logprobs[1], run.logprobs[2]) == (*served.logprobs[:1] * 2, served.logprobs[0][40:])


def test_a_shared_opening_gets_a_snapshot_where_two_prompts_part(served):
    run = Run(served.worker, served.model)
    hits = []
    for index, tail in enumerate((prompt(8), prompt(9), prompt(0)[70:])):
        run.add(index, 60, prompt=prompt(0)[:70] + tail, seed=0).finish()
        hits.append(run.scheduler._totals.prefix_cache_hits)
    assert hits == [0, 0, 64]
    assert run.logprobs[2] == served.logprobs[0]


def test_a_token_that_is_tried_again_enters_the_state_once(served, monkeypatch):
    with masks_in_time():
        in_time = mixed_requests(Run(served.worker, served.model)).finish()
    monkeypatch.setattr(Parser, "next_mask", erratic_masks(offset=0))
    late = mixed_requests(Run(served.worker, served.model)).finish()
    assert late.postponed
    assert late.logprobs == in_time.logprobs


@pytest.mark.parametrize("budget", [7, 512])
@drafts.at_any_cost()
def test_a_rejected_draft_leaves_no_trace(served, budget):
    def run(worker):
        run = Run(worker, served.model).add(0, 150, **REPETITIVE).add(1, 90, prompt=[5, 6], **REPETITIVE)
        while len(run.tokens[0]) < 40:
            run.step()
        return run.add(2, 5, prompt=prompt(2)).finish()  # a step that is full, after one with accepted draft tokens

    speculating = run(probes.load(served.model, speculative_config=NGRAM, max_num_batched_tokens=budget))
    assert 0 < speculating.accepted < speculating.scheduler._totals.draft_tokens
    assert speculating.logprobs == run(served.worker).logprobs


@pytest.mark.exhaustive
@drafts.at_any_cost()
def test_snapshots_and_drafts_in_triton(tmp_path):
    model = save_model(
        tmp_path, "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )
    request = {"prompt": [7, 8, 9, 7, 7, 8, 8, 9] * 5, "seed": 0, **REPETITIVE}
    plain = Run(probes.load(model, **INTERPRETED), model).add(0, 8, **request).finish().add(1, 8, **request).finish()
    assert plain.scheduler._totals.prefix_cache_hits == 32
    speculating = Run(probes.load(model, **INTERPRETED, speculative_config=NGRAM), model).add(0, 8, **request).finish()
    assert speculating.scheduler._totals.draft_tokens
    assert plain.logprobs[0] == plain.logprobs[1] == speculating.logprobs[0]


def test_a_pool_too_small_for_a_state_is_refused(served):
    with pytest.raises(StartupError, match=r"the KV pool holds 0 tokens, too few .* raise --num-gpu-blocks-override"):
        probes.load(served.model, num_gpu_blocks_override=served.state_blocks)
