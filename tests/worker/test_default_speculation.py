"""What a worker does with no `--speculative-config`, and drafts under a guide."""

import json
from unittest.mock import patch

import pytest

from octavo_proto.steps import Sampling, ThinkingBudget
from octavo_runtime.errors import StartupError
from octavo_worker.readouts import guides
from octavo_worker.readouts.grammars import Parser
from octavo_worker.speculation import ngram, readout
from octavo_worker.speculation.chain import ChainSpeculator
from octavo_worker.speculation.ngram import NgramSpeculator
from tests.support import in_process, probes
from tests.support.guided import END, Run, erratic_masks, masks_in_time
from tests.support.mtp import Reference
from tests.support.tiny_models import edit_tensors, save_model

REQUESTS = [([7, 8, 7], 60, Sampling(temperature=2, seed=seed, allowed_tokens=[7, 8], logprobs=1)) for seed in range(2)]
SCHEMA = {"type": "array", "minItems": 12, "maxItems": 14, "items": {"enum": [{"name": "ab"}, {"name": "cd"}]}}


def kinds(worker):
    return [type(speculator) for speculator in worker[0].readout._speculators]


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("head"), "glm4_moe").folder


def test_a_head_and_a_lookup_that_are_paced_by_real_timings_change_no_bit(with_head):
    worker = probes.load(with_head, speculative_config=None)
    assert kinds(worker) == [ChainSpeculator, NgramSpeculator]
    plain = probes.load(with_head)
    assert plain[1].capacity.max_draft_tokens == 0
    assert in_process.generate(worker, REQUESTS) == in_process.generate(plain, REQUESTS)


def test_a_model_may_name_itself_for_its_head_and_keys_may_have_hyphens(with_head):
    worker = probes.load(
        with_head, speculative_config={"method": "mtp", "model": with_head, "num-speculative-tokens": 2}
    )
    assert (kinds(worker), worker[1].capacity.max_draft_tokens) == ([ChainSpeculator], 2)


def test_a_step_searches_only_so_many_tokens_and_every_request_has_its_turn(tiny_llama, monkeypatch):
    monkeypatch.setattr(ngram, "_TOKENS_A_STEP", 30)
    monkeypatch.setattr(ngram, "_LEAST_TOKENS_A_SEARCH", 1)
    monkeypatch.setattr(readout, "_ROWS_A_REST", 99)
    run = Run(probes.load(tiny_llama, max_num_seqs=7, speculative_config=None), tiny_llama)
    for index in range(7):
        run.add(index, 60, prompt=range(3, 33), temperature=9)
    with patch.object(ngram.NgramRow, "search", autospec=True, side_effect=ngram.NgramRow.search) as search:
        run.step()
        while run.scheduler.requests:
            before = search.call_count
            run.step()
            assert search.call_count - before <= 1
    assert len({call.args[0].index for call in search.call_args_list}) == 7


def test_a_checkpoint_with_no_head_has_the_lookup_and_no_warning(tmp_path, caplog):
    assert kinds(probes.load(save_model(tmp_path, "glm4_moe"), speculative_config=None)) == [NgramSpeculator]
    assert "MTP" not in caplog.text


def test_a_damaged_head_is_left_out_with_one_line_unless_it_is_asked_for(tmp_path, caplog):
    model = Reference(tmp_path, "glm4_moe", num_hidden_layers=2).folder
    edit_tensors(model, {"model.layers.2.hnorm.weight": None})
    assert kinds(probes.load(model, speculative_config=None)) == [NgramSpeculator]
    (line,) = [message for message in caplog.messages if "MTP" in message]
    assert "layers.2.hnorm" in line
    with pytest.raises(StartupError, match=r"layers\.2\.hnorm"):
        probes.load(model, speculative_config={"method": "mtp"})


def test_a_head_gives_way_to_a_context_that_fits_only_without_it(with_head, caplog):
    flags = {"kv_cache_memory_bytes": "64K"}
    longest = probes.load(with_head, **flags)[1].capacity.max_model_len
    worker = probes.load(with_head, speculative_config=None, max_model_len=longest, **flags)
    assert kinds(worker) == [NgramSpeculator]
    assert "not speculating with the MTP head, since the KV pool holds" in caplog.text
    assert in_process.generate(worker, REQUESTS) == in_process.generate(probes.load(with_head), REQUESTS)


def guided_requests(worker, model):
    run = Run(worker, model)
    run.add(0, 90, f"start: %json {json.dumps(SCHEMA)}")
    run.add(1, 60, "start: /(ab|cd)+/", bad_words=[[291], [292, 293]], min_tokens=50)
    budget = ThinkingBudget(25, [7], [8, 9], starts_open=True)
    run.add(2, 60, allowed_tokens=[7, 8, END], bad_words=[[7, 7, 7]], thinking=budget, frequency_penalty=0.01)
    return run.finish()


@pytest.mark.parametrize("method", ["ngram", "mtp"])
@pytest.mark.parametrize("trouble", ["none", "late masks", "no time for drafts", "no way back"])
def test_drafts_under_guides_change_no_bit(with_head, draft_tokens, monkeypatch, method, trouble):
    with masks_in_time():
        expected = guided_requests(probes.load(with_head), with_head)
    worker = probes.load(with_head, speculative_config={"method": method})
    if trouble == "no way back":
        monkeypatch.setattr(Parser, "take_back", lambda parser, count: False)
    with (
        patch.object(Parser, "next_mask", erratic_masks(0, every=40)) if trouble == "late masks" else masks_in_time(),
        patch.object(guides, "_DRAFT_SECONDS", -1 if trouble == "no time for drafts" else 60),
    ):
        found = guided_requests(worker, with_head)
    assert (found.tokens, found.logprobs, found.failed) == (expected.tokens, expected.logprobs, {})
    drafted, accepted = draft_tokens()
    assert drafted > accepted
    if (trouble, method) == ("none", "ngram"):
        assert accepted > 40
    assert bool(found.postponed) == (trouble == "late masks")
