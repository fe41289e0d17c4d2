"""Pauses, sleep and new weights in real fleets and engine cores. The links and the workers are stand-ins."""

import asyncio
import itertools
import random

import pytest

from octavo_api.errors import EngineUnavailableError, InvalidRequestError, PoisonedRequestError
from octavo_api.fleet import fleet, placement
from octavo_api.generation import administration
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import ADAPTER, MAX_UNLOADED, ControlState
from octavo_runtime.model_files import ModelFiles
from tests.support.simulated_fleet import Simulation


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(ModelFiles.open(tiny_llama))


@pytest.fixture(autouse=True)
def no_files_and_no_clock(monkeypatch):
    async def read_on_the_loop(field, read):
        return read()

    monkeypatch.setattr(administration, "_read", read_on_the_loop)
    monkeypatch.setattr(administration.Administration, "_find_weights", lambda _, path, __: pb.Weights(source=path))
    monkeypatch.setattr(fleet, "_ENGINE_POLL_SECONDS", 0)
    monkeypatch.setattr(placement, "_TICK_SECONDS", 0)


def update(llm, weights, aborts=False):
    return llm.update_weights_from_disk(str(weights), None, None, aborts)


async def done(simulation, work):
    task = asyncio.ensure_future(work)
    await simulation.finish([task])
    return task.result()


async def turns(simulation, count):
    for _ in range(count):
        await simulation.turn()


async def with_a_long_call(tokenizer):
    """The call is on the second of two gateways."""
    simulation = Simulation(tokenizer, replicas=2, gateways=2)
    call = asyncio.create_task(simulation.call([[5], [6]], n=2, max_tokens=60, gateway=1))
    await turns(simulation, 8)
    return simulation, call


def test_copies_agree_in_whatever_order_entries_arrive():
    writes = [{ADAPTER + "a": pb.Entry(stamp=1, adapter={"source": "x"})}, {ADAPTER + "a": pb.Entry(stamp=3)}]
    writes += [{ADAPTER + "b": pb.Entry(stamp=stamp, adapter={"source": str(stamp)})} for stamp in (2, 4)]
    for order in itertools.permutations(writes):
        state = ControlState()
        for entries in order:
            state.merge(entries)
        assert state.adapters == {"a": None, "b": pb.Adapter(source="4")}
        assert not any(map(state.merge, writes))


def test_a_long_training_run_leaves_a_state_of_bounded_size():
    state = ControlState()
    state.merge({ADAPTER + "of a flag": pb.Entry(stamp=1, overrides_flag=True)})
    state.merge({f"{ADAPTER}{step}": pb.Entry(stamp=step) for step in range(2, 2 * MAX_UNLOADED)})
    assert list(state.adapters) == ["of a flag", *map(str, range(MAX_UNLOADED, 2 * MAX_UNLOADED))]


@pytest.mark.parametrize(("aborts", "reason"), [(False, "length"), (True, "abort")])
def test_a_call_ends_on_its_own_version_though_every_worker_dies(tokenizer, aborts, reason):
    async def run():
        simulation = Simulation(tokenizer, replicas=2, gateways=2)
        await done(simulation, update(simulation.llms[0], 1))
        old = asyncio.create_task(simulation.call([[5], [6]], n=2, max_tokens=60, gateway=1))
        await turns(simulation, 8)
        updating = asyncio.create_task(update(simulation.llms[0], 2, aborts))
        await turns(simulation, 12)
        new = asyncio.create_task(simulation.call([[5]]))
        for engine in simulation.engines:
            engine.worker.is_alive = False
        await simulation.finish([old, updating, new])
        assert (old.result(), updating.result(), new.result()) == ((1, {reason}), "2", (2, {"length"}))

    asyncio.run(run())


@pytest.mark.parametrize("fault", ["no files", "a replica dies"])
def test_a_failed_update_changes_nothing_and_frees_what_was_staged(tokenizer, fault):
    async def run():
        simulation, call = await with_a_long_call(tokenizer)
        updating = asyncio.create_task(update(simulation.llms[0], "missing" if fault == "no files" else 1))
        await asyncio.sleep(0)
        simulation.engines[1].worker.is_alive = fault == "no files"
        await simulation.finish([call, updating])
        assert type(updating.exception()) is (InvalidRequestError if fault == "no files" else EngineUnavailableError)
        assert call.result() == await done(simulation, simulation.call([[5]])) == (0, {"length"})
        assert [(engine.worker.weights, engine.worker.staged) for engine in simulation.engines] == [(0, None)] * 2

    asyncio.run(run())


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")])
def test_a_pause_deals_with_another_gateways_call_as_its_mode_says(tokenizer, level, mode, reason):
    async def run():
        simulation, call = await with_a_long_call(tokenizer)
        await done(simulation, simulation.llms[0].sleep(level, mode))
        assert all(engine.core.is_idle() and len(engine.worker.asleep) == 2 * level for engine in simulation.engines)
        late = asyncio.create_task(simulation.call([[5]], gateway=1))
        await done(simulation, update(simulation.llms[1], 1))
        await turns(simulation, 80)
        assert (call.done(), late.done()) == (mode != "keep", False)
        assert await done(simulation, simulation.llms[1].wake_up())
        await simulation.finish([call, late])
        assert (call.result(), late.result()) == ((0, {reason}), (1, {"length"}))

    asyncio.run(run())


def test_a_sleep_that_one_replica_refuses_is_undone(tokenizer):
    async def run():
        simulation, call = await with_a_long_call(tokenizer)
        simulation.engines[1].worker.can_sleep = False
        with pytest.raises(InvalidRequestError, match="it cannot sleep"):
            await done(simulation, simulation.llms[0].sleep(mode="keep"))
        assert await done(simulation, call) == (0, {"length"})
        assert all(engine.core.is_ready() and not engine.worker.asleep for engine in simulation.engines)

    asyncio.run(run())


async def run_schedule(tokenizer, chance):
    """With `has_partitions` a gateway may stay away for long, and then find that no replica has a call's version."""
    simulation = Simulation(tokenizer, replicas=chance.randint(1, 3), gateways=chance.randint(1, 3))
    has_partitions = chance.random() < 0.3
    calls, changes, versions = [], [], itertools.count(1)

    def call():
        prompts = [[chance.randrange(5, 50)] * chance.randint(1, 40) for _ in range(chance.choice((1, 1, 6)))]
        options = {"n": chance.choice((1, 2, 12)), "gateway": chance.randrange(len(simulation.llms))}
        calls.append(asyncio.create_task(simulation.call(prompts, max_tokens=chance.randint(1, 9), **options)))

    def change():
        llm = chance.choice(simulation.llms)
        kinds = [
            *[lambda: update(llm, next(versions), aborts=chance.random() < 0.2)] * 4,
            lambda: update(llm, chance.choice((0, "missing"))),
            lambda: llm.sleep(chance.randint(0, 2), chance.choice(("abort", "wait", "keep"))),
            lambda: llm.wake_up(["weights"]),
            *[llm.wake_up] * 2,
        ]
        changes.append(asyncio.create_task(chance.choice(kinds)()))

    def kill():
        engine = chance.choice(simulation.engines)
        chance.choice((engine, engine.worker)).is_alive = False

    def cut():
        link = chance.choice(simulation.links)
        if link.engine:
            link.engine.run(link.engine.core.disconnect, link.gateway)
            link.close()

    async def heartbeat():
        index = chance.randrange(len(simulation.engines))
        for link in () if has_partitions else simulation.links[index :: len(simulation.engines)]:
            if link.engine and link.engine is not simulation.engines[index]:
                link.close()
            await simulation.connect(link)
        simulation.engines[index].heartbeat()

    actions = {
        call: 2,
        change: 1,
        kill: chance.choice((0, 0.2, 0.6)),
        cut: chance.choice((0, 0.3)),
        heartbeat: 12,
        lambda: chance.choice(simulation.links).to_engine(): 40,
        lambda: chance.choice(simulation.links).to_gateway(): 120,
        lambda: chance.choice(simulation.links).notice_dead_engine(): 8,
        lambda: simulation.connect(chance.choice(simulation.links)): 4,
        lambda: chance.choice(simulation.engines).step(): 30,
        lambda: chance.choice(simulation.llms).fleet.control.report(): 10,
        lambda: simulation.restart(chance.randrange(len(simulation.engines))): 6,
    }
    for action in chance.choices(list(actions), list(actions.values()), k=3000):
        if asyncio.iscoroutine(result := action()):
            await result
        await asyncio.sleep(0)
    await turns(simulation, 100)
    await done(simulation, simulation.llms[0].wake_up())
    await turns(simulation, 100 * has_partitions)
    for task in calls if has_partitions else ():
        task.cancel()
    await simulation.finish(calls + changes)
    await turns(simulation, 20)

    for task in calls:  # outages can make an innocent call look poisoned
        assert task.cancelled() or isinstance(task.exception(), PoisonedRequestError | None), task.exception()
    for task in changes:
        assert isinstance(task.exception(), InvalidRequestError | EngineUnavailableError | None), task.exception()
    newest = simulation.llms[0].fleet.control.state.weights
    for gateway in range(len(simulation.llms)):
        assert await done(simulation, simulation.call([[5]], gateway=gateway)) == (int(newest.source or 0), {"length"})
    for engine in simulation.engines:
        assert (engine.worker.weights, engine.worker.asleep) == (int(newest.source or 0), [])


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 300), marks=pytest.mark.exhaustive)])
def test_every_call_gets_one_version_whatever_changes_and_dies_in_whatever_order(tokenizer, seeds):
    for seed in seeds:
        try:
            asyncio.run(run_schedule(tokenizer, random.Random(seed)))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
