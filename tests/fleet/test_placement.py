"""The fleet's choices among many replicas. No engine runs: the test plays their part."""

import asyncio
import time

import pytest

from octavo_api.errors import EngineUnavailableError, ModelError, OverloadedError, PoisonedRequestError
from octavo_api.fleet.fleet import Fleet, fixed
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.job import Job, JobState, Siblings
from octavo_api.fleet.replica import Replica
from octavo_api.fleet.routing import by_cache
from octavo_api.requests.choice import Choice
from octavo_api.requests.prepared import ADAPTERS, IMAGES, PreparedRequest
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import FleetSettings
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import extend_hashes, short_hash, snapshot_hash
from octavo_runtime.model_files import ModelFiles

INFO = {"protocol": PROTOCOL_VERSION, "block_size": 16, "max_model_len": 9000, "max_requests": 64, "max_running": 32}


def make_fleet(size, settings=None, is_on_kubernetes=False, **info):
    fleet = Fleet(settings or FleetSettings(), ModelIdentity("m", False, "", ""), is_on_kubernetes=is_on_kubernetes)
    for address in map(str, range(size)):
        fleet.replicas[address] = Replica(address, FleetSettings(), fleet, fleet.metrics)
        fleet.replicas[address].greeted(pb.Replica(**INFO | info))
    return fleet


def crash(replica):
    """With all its jobs in a step."""
    replica.received(pb.EngineMessage(started_ids=replica.jobs))
    replica.disconnected("it crashed")


@pytest.fixture(scope="module")
def submit(tiny_llama):
    tokenizer = Tokenizer(ModelFiles.open(tiny_llama))

    def submit(fleet, prompt, n=1, max_tokens=9, needs=(), **params):
        message, siblings = pb.Request(prompt_tokens=prompt, max_tokens=max_tokens), Siblings()
        request = PreparedRequest(None, prompt, SamplingParams(n=n, **params), message, [0] * n, frozenset(), 0)
        request.needs |= frozenset(needs)
        jobs = [Job("id", Choice(index, request, tokenizer, lambda: None), siblings) for index in range(n)]
        fleet.placement.submit(jobs)
        return jobs

    return submit


def test_a_poisoned_request_with_many_choices_costs_three_replicas(submit):
    fleet = make_fleet(8)
    jobs = submit(fleet, [5], n=8)
    while struck := {job.address for job in jobs} - {""}:
        for address in struck:
            crash(fleet.replicas[address])
    assert fleet.num_ready == 5
    assert any(isinstance(job.choice.error, PoisonedRequestError) for job in jobs)


def test_withheld_tokens_reach_their_choice_up_to_its_stop_string(submit, tiny_llama):
    a, b, c = (Tokenizer(ModelFiles.open(tiny_llama)).encode(text, add_special_tokens=False)[0] for text in "abc")
    fleet = make_fleet(3)
    (job,) = submit(fleet, [5], max_tokens=99, stop=["c"])

    def send(*tokens):
        fleet.replicas[job.address].received(pb.EngineMessage(ids=[job.wire_id] * len(tokens), tokens=tokens))

    for _ in range(2):
        send(a, a, a)
        crash(fleet.replicas[job.address])
    send(b, c, b, b, b)
    assert job.choice.tokens == [a] * 6
    send(b)
    assert (job.choice.tokens, job.choice.finish_reason, job.state) == ([a] * 6 + [b, c], "stop", JobState.ENDED)


@pytest.mark.parametrize(("needs", "tries"), [([ADAPTERS], 3), ([IMAGES], 3), ([], 1)])
def test_what_one_replica_cannot_load_is_tried_on_each_other_once(submit, needs, tries):
    fleet, tried = make_fleet(3, max_loras=1, image_settings="any"), []
    (job,) = submit(fleet, [5], needs=needs)
    while job.is_on_replica:
        tried.append(job.address)
        fault = pb.EngineMessage(failed={job.wire_id: "it failed"}, model_faults=[job.wire_id])
        fleet.replicas[job.address].received(fault)
    assert len(tried) == len(set(tried)) == tries
    assert isinstance(job.choice.error, ModelError)


def test_a_long_shared_prefix_does_not_keep_a_replica_idle(submit):
    fleet, prompt, hashes = make_fleet(2), [5] * 4000, []
    extend_hashes(hashes, 250, prompt, 16, b"")
    fleet.replicas["1"].received(pb.EngineMessage(status={"cached_blocks": map(short_hash, hashes)}))
    places = [submit(fleet, [*prompt, 6])[0].address for _ in range(24)]
    assert places[:4] == ["1"] * 4
    assert places.count("0") >= 6


@pytest.mark.parametrize(("load", "place"), [({"other_requests": 1}, "1"), ({"other_backlog": 2000}, "0")])
def test_a_short_conversation_stays_until_the_load_outweighs_the_saving(submit, load, place):
    fleet, prompt, hashes = make_fleet(2), [5] * 64, []
    extend_hashes(hashes, 4, prompt, 16, b"")
    fleet.replicas["1"].received(pb.EngineMessage(status={"cached_blocks": map(short_hash, hashes), **load}))
    assert submit(fleet, [*prompt, 6])[0].address == place


def test_gateways_agree_on_a_new_prompt_and_see_each_others_load(submit):
    places = [[submit(make_fleet(4), [token] * 9)[0].address for token in range(20)] for _ in range(2)]
    assert places[0] == places[1]
    assert len(set(places[0])) > 1
    fleet = make_fleet(4)
    fleet.replicas[places[0][0]].received(pb.EngineMessage(status={"other_requests": 1}))
    assert submit(fleet, [0] * 9)[0].address != places[0][0]


def test_a_replica_that_comes_back_with_a_shorter_context_still_takes_its_requests(submit):
    fleet = make_fleet(1)
    (job,), replica = submit(fleet, [5], max_tokens=8999), fleet.replicas["0"]
    replica.disconnected("it crashed")
    replica.greeted(pb.Replica(**INFO | {"max_model_len": 8984}))
    assert (job.address, replica.connection.next_message().requests[-1].max_tokens) == ("0", 8983)


def test_requests_that_are_being_tokenized_count_against_the_queue():
    fleet = make_fleet(1, max_requests=1)
    with fleet.admission(), pytest.raises(OverloadedError), fleet.admission():
        pass


def test_a_jobs_state_follows_it_through_a_crash_a_slow_reader_and_its_end(submit):
    fleet = make_fleet(1)
    replica = fleet.replicas["0"]
    (job,) = submit(fleet, [5, 6])
    assert (job.state, replica.backlog) == (JobState.SUBMITTED, 2)

    replica.received(pb.EngineMessage(ids=[job.wire_id], tokens=[7]))
    assert (job.state, replica.backlog) == (JobState.STREAMING, 0)

    replica.disconnected("it crashed")
    assert job.state is JobState.HELD
    replica.greeted(pb.Replica(**INFO))
    assert (job.state, replica.backlog, job.crashes) == (JobState.SUBMITTED, 3, 1)

    job.max_unread = 1
    job.behind_since = time.monotonic() - 1
    replica.received(pb.EngineMessage(ids=[job.wire_id], tokens=[8]))
    assert (job.state, replica.jobs, job.crashes) == (JobState.PAUSED, {}, 0)

    fleet.placement.submit([job])
    replica.received(pb.EngineMessage(ids=[job.wire_id], tokens=[9], finished={job.wire_id: pb.FINISH_REASON_LENGTH}))
    assert (job.state, job.choice.tokens, replica.jobs, replica.backlog) == (JobState.ENDED, [7, 8, 9], {}, 0)


def test_a_reader_is_not_paused_for_what_one_message_brings(submit):
    fleet = make_fleet(1)
    (job,) = submit(fleet, [5], max_tokens=8000)
    job.max_unread = 2048
    fleet.replicas["0"].received(pb.EngineMessage(ids=[job.wire_id] * 5000, tokens=[7] * 5000))
    assert (job.state, len(job.choice.tokens)) == (JobState.STREAMING, 5000)


def test_the_hold_timeout_counts_only_time_with_no_replica(submit):
    fleet = make_fleet(1, settings=FleetSettings(hold_timeout=20))
    replica = fleet.replicas["0"]
    replica.disconnected("it crashed")
    (job,) = submit(fleet, [5])
    replica.greeted(pb.Replica(**INFO))
    job.held_since -= 27  # it then waits in the engine's queue for that long
    replica.disconnected("it crashed")

    async def run_for_a_tick():
        running = asyncio.create_task(fleet.run(fixed(fleet.replicas)))
        await asyncio.sleep(0.6)
        running.cancel()

    fleet.replicas.clear()
    asyncio.run(run_for_a_tick())
    assert (job.state, job.choice.error) == (JobState.HELD, None)


def test_a_gateway_that_refuses_every_engine_is_not_ready_and_says_why():
    fleet = make_fleet(2, config_hash="another")
    assert not fleet.is_accepting
    with pytest.raises(EngineUnavailableError, match=r"another config\.json"), fleet.admission():
        pass
    fleet.replicas["0"].greeted(pb.Replica(**INFO))
    fleet.replicas["0"].disconnected("it crashed")
    assert fleet.is_accepting  # that one may come back


def test_a_gateway_refuses_an_engine_of_another_protocol():
    fleet = make_fleet(1, protocol=PROTOCOL_VERSION - 1)
    with pytest.raises(EngineUnavailableError, match=f"it speaks protocol {PROTOCOL_VERSION - 1}"):
        fleet.check_accepting()


def test_on_kubernetes_a_gateway_waits_for_such_an_engine_to_be_upgraded():
    fleet = make_fleet(1, is_on_kubernetes=True, protocol=PROTOCOL_VERSION - 1)
    assert (fleet.is_accepting, fleet.num_ready) == (True, 0)
    assert not make_fleet(1, is_on_kubernetes=True, config_hash="another").is_accepting


def test_a_new_request_that_no_ready_replica_takes_is_refused_by_name():
    fleet = make_fleet(2, max_loras=1)
    fleet.check_needs(frozenset({ADAPTERS}))
    with pytest.raises(EngineUnavailableError, match="no ready replica takes images: the workers have other flags"):
        fleet.check_needs(frozenset({ADAPTERS, IMAGES}))


def test_a_vector_ends_its_job_with_no_token_and_clears_it_of_suspicion(submit):
    fleet = make_fleet(2, vector_size=1)
    (job,) = submit(fleet, [5, 6], max_tokens=0)
    fleet.replicas[job.address].disconnected("it crashed")
    replica = fleet.replicas[job.address]
    finished = {job.wire_id: pb.FINISH_REASON_LENGTH}
    replica.received(
        pb.EngineMessage(vectors={job.wire_id: b"four"}, finished=finished, cached_tokens={job.wire_id: 1})
    )
    assert (job.state, job.is_suspect, replica.jobs, replica.backlog) == (JobState.ENDED, False, {}, 0)
    assert (job.choice.vector, job.choice.tokens, job.choice.cached_tokens) == (b"four", [], 1)


def test_a_held_job_that_is_withdrawn_does_not_go_to_the_next_replica(submit):
    fleet = make_fleet(1)
    replica = fleet.replicas["0"]
    replica.disconnected("it crashed")
    (job,) = submit(fleet, [5])
    fleet.placement.withdraw(job)
    replica.greeted(pb.Replica(**INFO))
    assert (job.state, replica.jobs) == (JobState.ENDED, {})


def test_a_job_fails_over_only_to_a_replica_that_takes_adapters_and_times_out_naming_them(submit):
    fleet = make_fleet(4, settings=FleetSettings(hold_timeout=0))
    for address in ("1", "3"):
        fleet.replicas[address].greeted(pb.Replica(**INFO, max_loras=1))
    (job,) = submit(fleet, [5], needs=[ADAPTERS])
    places = set()
    while job.is_on_replica:
        places.add(job.address)
        fleet.replicas[job.address].disconnected("it crashed")
    assert (places, job.state) == ({"1", "3"}, JobState.HELD)

    async def run_until_it_ends():
        running = asyncio.create_task(fleet.run(fixed([])))
        while job.state is JobState.HELD:
            await asyncio.sleep(0.05)
        running.cancel()

    asyncio.run(run_until_it_ends())
    assert "no ready replica takes LoRA adapters" in str(job.choice.error)


@pytest.mark.parametrize(("snapshots", "uncached"), [([], 1001), ([9, 39], 361)])
def test_a_prefix_counts_only_as_far_as_it_can_be_resumed(snapshots, uncached):
    fleet, prompt, hashes = make_fleet(1, resumes_at_snapshots=True), [5] * 1000, []
    extend_hashes(hashes, 62, prompt, 16, b"")
    cached = hashes + [snapshot_hash(hashes[index]) for index in snapshots]
    fleet.replicas["0"].received(pb.EngineMessage(status={"cached_blocks": map(short_hash, cached)}))
    assert by_cache(list(fleet.replicas.values()), pb.Request(prompt_tokens=[*prompt, 6]))[1] == uncached
