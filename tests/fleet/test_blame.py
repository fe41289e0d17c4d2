"""The fleet's and the engines' state machines together, under seeded random schedules and a few chosen ones."""

import asyncio
import random
from contextlib import ExitStack

import pytest

from octavo_api.errors import OverloadedError, PoisonedRequestError
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.simulated_fleet import CRASHES_A_SIXTH_STEP, CRASHES_A_WORKER, CRASHES_AN_ENGINE, Simulation


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(ModelFiles.open(tiny_llama))


def is_trying_one_call(simulation, engine):
    """A fault from outside at such a moment cannot be told from that call's own."""
    is_probing = any(engine.core._steps_in_flight)
    trials = {link.replica.trial for link in simulation.links if link.engine is engine} - {None}
    return bool(engine.scheduler.waiting.only) and not is_probing and any(trial.num_calls == 1 for trial in trials)


async def run_schedule(tokenizer, chance):
    simulation = Simulation(tokenizer, replicas=chance.randint(1, 4), gateways=chance.randint(1, 2))
    innocent, poisoned = [], []

    def call():
        prompts = [[chance.randrange(5, 50)] * chance.randint(1, 40) for _ in range(chance.choice((1, 1, 1, 6)))]
        is_poisoned = chance.random() < 0.08
        if is_poisoned:
            chance.choice(prompts)[0] = chance.choice((CRASHES_AN_ENGINE, CRASHES_A_WORKER))
        running = simulation.call(
            prompts,
            n=chance.choice((1, 1, 2, 12)),
            max_tokens=chance.randint(1, 9),
            gateway=chance.randrange(len(simulation.llms)),
            tenant=chance.choice("ab"),
        )
        (poisoned if is_poisoned else innocent).append(asyncio.create_task(running))

    def outage():
        for engine in chance.sample(simulation.engines, chance.randint(1, len(simulation.engines))):
            if not is_trying_one_call(simulation, engine):
                chance.choice((engine, engine.worker)).is_alive = False

    def hang_up():
        if tasks := innocent + poisoned:
            chance.choice(tasks).cancel()

    actions = {
        call: 3,
        outage: chance.choice((0.3, 1, 4)),
        hang_up: 0.3,
        lambda: chance.choice(simulation.links).to_engine(): 30,
        lambda: chance.choice(simulation.links).to_gateway(): 60,
        lambda: chance.choice(simulation.links).notice_dead_engine(): 8,
        lambda: simulation.connect(chance.choice(simulation.links)): 12,
        lambda: chance.choice(simulation.engines).step(): 20,
        lambda: chance.choice(simulation.engines).heartbeat(): 3,
        lambda: chance.choice(simulation.engines).notice_lost_worker(): 3,
        lambda: simulation.restart(chance.randrange(len(simulation.engines))): 6,
    }
    for action in chance.choices(list(actions), list(actions.values()), k=1500):
        if asyncio.iscoroutine(result := action()):
            await result
        await asyncio.sleep(0)
    await simulation.finish(innocent + poisoned)
    for _ in range(3):
        await simulation.turn()

    assert [task.exception() for task in innocent if not task.cancelled() and task.exception()] == []
    assert all(task.cancelled() or isinstance(task.exception(), PoisonedRequestError) for task in poisoned)
    for llm in simulation.llms:
        assert (llm.fleet.calls.total, llm.fleet.placement.held) == (0, {})
    for link in simulation.links:
        assert (link.replica.jobs, link.replica.backlog, link.replica.trial) == ({}, 0, None)
    for engine in simulation.engines:
        assert (engine.scheduler.requests, engine.scheduler.waiting.only) == ({}, set())
        assert engine.scheduler.cache.pool.num_free == engine.scheduler.cache.pool.size


def test_only_poisoned_calls_fail_whatever_dies_in_whatever_order(tokenizer):
    for seed in range(30):
        try:
            asyncio.run(run_schedule(tokenizer, random.Random(seed)))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


def start(simulation, count, **options):
    return [asyncio.create_task(simulation.call([[5 + index % 40, 6]], **options)) for index in range(count)]


@pytest.mark.parametrize("poison", [CRASHES_AN_ENGINE, CRASHES_A_WORKER])
@pytest.mark.parametrize(("neighbours", "restarts"), [(0, 3), (7, 3), (255, 6)])
def test_a_poisoned_call_is_found_by_halves(tokenizer, poison, neighbours, restarts):
    async def run():
        simulation = Simulation(tokenizer, replicas=1, max_num_seqs=256)
        await simulation.turn()
        tasks = [asyncio.create_task(simulation.call([[poison]])), *start(simulation, neighbours)]
        await simulation.finish(tasks)
        assert [type(task.exception()) for task in tasks] == [PoisonedRequestError] + [type(None)] * neighbours
        assert simulation.num_poisoned_replicas <= restarts

    asyncio.run(run())


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(("neighbours", "restarts"), [(0, 4), (7, 5), (255, 8)])
def test_a_call_that_gains_tokens_between_its_crashes_is_found(tokenizer, replicas, neighbours, restarts):
    async def run():
        simulation = Simulation(tokenizer, replicas=replicas, max_num_seqs=256)
        tasks = start(simulation, neighbours, max_tokens=100)
        for _ in range(20):
            await simulation.turn()
        tasks.append(asyncio.create_task(simulation.call([[CRASHES_A_SIXTH_STEP]], max_tokens=400)))
        await simulation.finish(tasks)
        assert [type(task.exception()) for task in tasks] == [type(None)] * neighbours + [PoisonedRequestError]
        assert simulation.num_poisoned_replicas <= restarts

    asyncio.run(run())


def test_a_stream_survives_a_kill_after_every_tenth_token_that_its_reader_gets(tokenizer):
    async def run():
        simulation = Simulation(tokenizer, replicas=1)
        tasks, kills = start(simulation, 1, max_tokens=200), 0
        while not tasks[0].done():
            await simulation.turn()
            if any(len(job.choice.tokens) - job.resumed_at >= 10 for job in simulation.links[0].replica.jobs.values()):
                simulation.engines[0].is_alive = False
                kills += 1
        tasks[0].result()
        assert kills > 10

    asyncio.run(run())


def test_a_deep_queue_is_not_suspected_and_loses_only_a_few_steps_to_each_crash(tokenizer):
    async def run(kills):
        simulation = Simulation(tokenizer, replicas=1, max_num_seqs=32)
        tasks, turns = start(simulation, 2000), 0
        for _ in range(kills):
            for turns in range(turns + 1, turns + 8):  # noqa: B007, B020
                await simulation.turn()
            jobs = list(simulation.links[0].replica.jobs.values())
            simulation.engines[0].is_alive = False
            simulation.links[0].notice_dead_engine()
            assert len(jobs) > 1800
            assert sum(job.is_suspect for job in jobs) <= 32
        turns += await simulation.finish(tasks)
        assert not any(task.exception() for task in tasks)
        return turns

    assert asyncio.run(run(kills=3)) <= asyncio.run(run(kills=0)) + 3 * 6


def test_an_outage_of_all_replicas_counts_once(tokenizer):
    async def run():
        simulation = Simulation(tokenizer, replicas=5)
        tasks = start(simulation, 1, max_tokens=200)
        for turns in (8, 20, 8, 14):
            for _ in range(turns):
                await simulation.turn()
            (job,) = [job for link in simulation.links for job in link.replica.jobs.values()]
            for engine in simulation.engines:
                engine.is_alive = False
            while job.is_on_replica:
                simulation.links[int(job.address)].notice_dead_engine()
            assert job.crashes == 1
        await simulation.finish(tasks)
        tasks[0].result()

    asyncio.run(run())


@pytest.mark.parametrize(("prompts", "n"), [(1, 1024), (3000, 1)])
def test_a_large_call_flows_in_a_window_and_the_next_client_is_served_at_once(tokenizer, prompts, n):
    async def run():
        simulation = Simulation(tokenizer, replicas=1, max_num_seqs=32)
        await simulation.turn()
        large = asyncio.create_task(simulation.call([[5, 6]] * prompts, n=n, max_tokens=12))
        for _ in range(4):
            await simulation.turn()
        assert len(simulation.engines[0].scheduler.requests) == 64
        with simulation.llms[0].fleet.admission():
            small = start(simulation, 1, max_tokens=1)
        assert await simulation.finish(small) <= 4
        await simulation.finish([large])
        large.result()

    asyncio.run(run())


def test_a_tenant_that_fills_the_queue_does_not_shut_out_another(tokenizer):
    fleet = Simulation(tokenizer, replicas=1).llms[0].fleet

    def admit_all(tenant):
        for count in range(5000):
            try:
                places.enter_context(fleet.admission(tenant))
            except OverloadedError:
                return count

    with ExitStack() as places:
        assert [admit_all(tenant) for tenant in "abab"] == [1024, 512, 0, 0]
