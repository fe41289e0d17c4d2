"""DFlash and DSpark drafters with random weights."""

import json
import os
from unittest.mock import patch

import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_worker.speculation.pacing import Pacer
from tests.support import dflash, in_process, probes
from tests.support.dflash import BLOCK_SIZE, Reference
from tests.support.ranks import on_two_ranks
from tests.support.tiny_models import edit_config, random_model, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
GREEDY = Sampling(temperature=0)
PROMPT = list(range(3, 43))
# With two tokens to choose from, some draft tokens are accepted and some are not.
COIN_TOSSES = [Sampling(temperature=1, seed=seed, allowed_tokens=[7, 8], logprobs=2) for seed in range(2)]


@pytest.fixture
def drafts(draft_tokens):
    with dflash.recorded() as made:
        yield made


def save_both(folder, family="llama", **options):
    """The target's folder, the reference, and the flags that speculate with it."""
    reference = Reference(folder / "drafter", random_model(family), **options)
    return save_model(folder / "target", family), reference, {"speculative_config": {"model": reference.folder}}


def assert_like_reference(drafts, reference):
    assert drafts
    for draft in drafts:
        torch.testing.assert_close(draft.logits, reference.logits(draft), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "is_dspark", "window", "device"),
    [("llama", False, 9, "cpu"), ("qwen3", True, None, "cpu"), ("qwen3_5_text", False, None, "cpu")]
    + [("llama", False, 9, "cuda"), ("qwen3_5_text", True, None, "cuda")] * ON_GPU,
)
def test_the_logits_are_the_references_and_no_bit_changes(
    tmp_path, drafts, draft_tokens, family, is_dspark, window, device
):
    target, reference, flags = save_both(tmp_path, family, is_dspark=is_dspark, window=window)
    plain = probes.load(target, device=device)
    speculating = probes.load(target, device=device, max_num_batched_tokens=24, **flags)
    requests = [(PROMPT, 14, COIN_TOSSES[0]), (PROMPT[5:8], 16, COIN_TOSSES[1])]
    assert in_process.generate(speculating, requests) == in_process.generate(plain, requests)
    drafted, accepted = draft_tokens()
    assert 0 < accepted < drafted
    assert max(len(draft.tokens) for draft in drafts) == BLOCK_SIZE - (not is_dspark)
    assert_like_reference(drafts, reference)


def test_a_cached_prefix_has_the_drafters_keys_and_none_of_a_block(tmp_path, drafts):
    target, reference, flags = save_both(tmp_path, is_dspark=True)
    plain, speculating = probes.load(target), probes.load(target, **flags)
    # The second turn finds pages in which the first one drafted.
    turns = [probes.two_turns(worker, PROMPT[:12], 24, COIN_TOSSES[0]) for worker in (plain, speculating)]
    assert turns[0] == turns[1]
    assert turns[1]["cached_tokens"] == 32
    assert_like_reference([draft for draft in drafts if len(draft.after) > 36], reference)


@pytest.mark.parametrize("is_dspark", [False, True])
def test_a_short_draft_comes_from_the_whole_block(tmp_path, drafts, is_dspark):
    target, reference, flags = save_both(tmp_path, is_dspark=is_dspark)
    choose = Pacer.choose
    with patch.object(Pacer, "choose", lambda pacer, chances, tokens, room: choose(pacer, chances, tokens, room=2)):
        in_process.generate(probes.load(target, **flags), [(PROMPT[:3], 8, GREEDY), (PROMPT[:5], 8, GREEDY)])
    assert any(len(draft.tokens) < draft.room for draft in drafts)
    assert all(draft.tokens == draft.logits.argmax(dim=1).tolist() for draft in drafts)
    assert_like_reference(drafts, reference)


def test_blocks_stay_within_their_pages_when_the_pool_is_full(tmp_path, drafts):
    target, reference, flags = save_both(tmp_path)
    small = {"num_gpu_blocks_override": 4, "max_model_len": 48}
    requests = [(PROMPT[start : start + 18], 30, sampling) for start, sampling in enumerate(COIN_TOSSES)]
    expected = in_process.generate(probes.load(target, **small), requests)
    assert in_process.generate(probes.load(target, **small, **flags), requests) == expected
    assert_like_reference(drafts[::3], reference)


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, {}, "is a DFlash2DraftModel"),
        ({"speculators_model_type": "dflash2"}, {}, "dflash2, which is not implemented"),
        ({}, {"conv_kernel_size": 2}, "conv_kernel_size is 2"),
        ({}, {"projector_type": "domino"}, "projector_type is 'domino'"),
        ({}, {"attention_value_scale": 0.5}, "attention_value_scale is 0.5"),
        ({}, {"projector_type": "dspark", "markov_rank": 8, "markov_head_type": "rnn"}, "markov_head_type is 'rnn'"),
        ({}, {"mask_token_id": 10**6}, "mask_token_id outside"),
        ({}, {"target_layer_ids": [0, 40]}, "made for another model.* after 41 layers"),
        ({"num_target_layers": 36}, {}, "made for another model.* 36 layers"),
    ],
)
def test_a_drafter_that_cannot_run_is_refused_by_name(tmp_path, changes, options, words):
    target, reference, flags = save_both(tmp_path)
    stored = json.loads((tmp_path / "drafter" / "config.json").read_text())["dflash_config"]
    edit_config(reference.folder, **changes, dflash_config=stored | options)
    with pytest.raises(StartupError, match=words):
        probes.load(target, **flags)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_dspark", [False, True])
def test_in_triton(tmp_path, drafts, is_dspark):
    target, reference, flags = save_both(tmp_path, is_dspark=is_dspark)
    worker = probes.load(target, device="cuda" if ON_GPU else "interpreter", max_num_batched_tokens=8, **flags)
    in_process.generate(worker, [(PROMPT[:3], 7, GREEDY)])
    assert len(drafts) > 1
    assert_like_reference(drafts, reference)


@pytest.mark.exhaustive
def test_on_two_ranks(tmp_path):
    target, reference, flags = save_both(tmp_path, "qwen3", is_dspark=True)
    job = {"call": "tests.support.dflash:tokens_and_drafts", "model": target, "prompt": PROMPT}
    found = on_two_ranks({"plain": job | {"flags": {}}, "speculating": job | {"flags": flags}}, tmp_path, timeout=280)
    assert found["speculating"]["trace"] == found["plain"]["trace"]
    drafts = [dflash.Draft(*fields, torch.tensor(logits)) for *fields, logits in found["speculating"]["drafts"]]
    assert_like_reference(drafts, reference)
