"""Whose fingerprint a reply gets. No engine runs: the test plays their part."""

import pytest

from octavo_api.fleet.job import Job, JobState, Siblings
from octavo_api.requests.choice import Choice
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb
from octavo_runtime.model_files import ModelFiles
from tests.fleet.test_placement import INFO, crash, make_fleet

DIFFERENCES = [
    {"weights_hash": "new"},
    {"dtype": "bfloat16 products"},
    {"quantization": "int8"},
    {"logprobs_mode": "processed_logprobs"},
    {"build": "two ranks"},
]


@pytest.fixture(scope="module")
def submit(tiny_llama):
    tokenizer = Tokenizer(ModelFiles.open(tiny_llama))

    def submit(fleet, prompt=(5,), siblings=None, experts_shape=()):
        message = pb.Request(prompt_tokens=prompt, max_tokens=9)
        request = PreparedRequest(None, list(prompt), SamplingParams(), message, [0], frozenset(), 0)
        request.experts_shape = experts_shape
        job = Job("id", Choice(0, request, tokenizer, lambda: None), siblings or Siblings())
        fleet.placement.submit([job])
        return job

    return submit


def test_it_follows_what_decides_the_bits_and_not_the_capacity(submit):
    def fingerprint(**info):
        return submit(make_fleet(1, **info)).choice.fingerprint

    assert fingerprint(max_model_len=99, block_size=64, image_arithmetic="other") == fingerprint()
    assert len({fingerprint(**info) for info in [{}, *DIFFERENCES]}) == 1 + len(DIFFERENCES)


@pytest.mark.parametrize("difference", DIFFERENCES, ids=str)
@pytest.mark.parametrize("has_begun", [False, True])
def test_it_is_of_the_replica_that_made_the_tokens(submit, difference, has_begun):
    fleet = make_fleet(1)
    (replica,) = fleet.replicas.values()
    job = submit(fleet)
    first = job.choice.fingerprint
    if has_begun:
        replica.received(pb.EngineMessage(ids=[job.wire_id], tokens=[7]))
    crash(replica)
    replica.greeted(pb.Replica(**INFO | difference))
    if not has_begun:
        assert job.choice.fingerprint == submit(make_fleet(1, **difference)).choice.fingerprint
    elif "build" in difference:
        assert (job.state, job.choice.fingerprint) == (JobState.SUBMITTED, "mixed")
    else:
        assert (job.state, job.choice.fingerprint) == (JobState.HELD, first)


def test_a_calls_prompts_spread_only_over_replicas_that_compute_alike(submit):
    fleet = make_fleet(4)
    for address in "23":
        fleet.replicas[address].greeted(pb.Replica(**INFO, build="two ranks"))
    siblings = Siblings()
    jobs = [submit(fleet, [token], siblings) for token in range(20)]
    assert {job.address for job in jobs} in ({"0", "1"}, {"2", "3"})


def test_a_request_for_routed_experts_waits_for_a_replica_that_reports_them(submit):
    fleet = make_fleet(1, experts_shape=(2, 2, 1))
    (replica,) = fleet.replicas.values()
    job = submit(fleet, experts_shape=(2, 2, 1))
    assert job.state is JobState.SUBMITTED
    crash(replica)
    replica.greeted(pb.Replica(**INFO))
    assert job.state is JobState.HELD
