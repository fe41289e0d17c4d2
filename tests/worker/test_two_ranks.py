"""Images, adapters, late masks and new weights on two ranks. One pair of processes runs them all."""

import pytest

from tests.support.commands import retrained
from tests.support.ranks import on_two_ranks
from tests.worker.test_images_and_adapters import CASES, check

NAMES = ["images of gemma4-small", "images of qwen3_vl", "adapter on qwen3_5"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {name: CASES[name][0](CASES[name][1], tmp_path_factory.mktemp("model")) for name in NAMES}


@pytest.fixture(scope="module")
def found(cases, tiny_llama, tmp_path_factory):
    jobs = {name: job | {"every_way": True} for name, (job, _) in cases.items()}
    jobs["masks"] = {"call": "tests.support.guided:with_late_masks", "model": tiny_llama}
    weights = {"model": tiny_llama, "other": retrained(tiny_llama, tmp_path_factory.mktemp("new") / "model")}
    jobs["swap"] = {"call": "tests.support.commands:swap_and_sleep", **weights}
    jobs["refusal"] = {"call": "tests.support.commands:with_one_rank_refusing", **weights}
    return on_two_ranks(jobs, tmp_path_factory.mktemp("ranks"), timeout=280)


def test_images_and_adapters_match_their_references(cases, found):
    for name, (_, expected) in cases.items():
        check(found[name], expected)


def test_ranks_agree_although_their_masks_are_late_at_different_times(found):
    assert found["masks"]["postponed"]
    assert found["masks"]["late"] == found["masks"]["in time"]


def test_new_weights_reach_both_ranks_or_neither(found):
    assert found["swap"]["logprobs"]  # the job compares them with a fresh start's
    staging, swapping = found["refusal"]
    assert staging.endswith("is not a folder (on rank 1)")
    assert swapping == "no weights are staged"
