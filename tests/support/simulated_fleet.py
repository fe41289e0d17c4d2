"""Real fleets and engine cores in one process. The links and the workers are stand-ins, which a test moves by hand."""

import asyncio
from collections import Counter, deque
from types import SimpleNamespace

from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.fleet.replica import Replica
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams
from octavo_api.settings import FleetSettings
from octavo_engine.core import EngineCore
from octavo_engine.metrics import EngineMetrics
from octavo_engine.settings import EngineSettings
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import (
    Capacity,
    Command,
    Done,
    DropWeights,
    Sleep,
    StageWeights,
    StepResult,
    SwapWeights,
    WakeUp,
    WorkerInfo,
)

# A prompt that begins with one of these is poisoned.
CRASHES_AN_ENGINE, CRASHES_A_WORKER, CRASHES_A_SIXTH_STEP = 66, 67, 68


class Crash(Exception):
    pass


def next_token(tokens, seed, weights):
    return hash((seed, weights, *tokens)) % 50 + 5


def expected_tokens(prompt, seed, count, weights=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, seed, weights))
    return tokens[len(prompt) :]


class StandInWorker:
    """Its weights are a number, which is also their source and their hash. Any other source cannot be read."""

    def __init__(self, max_num_seqs):
        self.steps, self.is_alive = deque(), True
        self.send = self.steps.append
        self.capacity = Capacity(4000, 16, 512, max_num_seqs, 2048)
        self.weights, self.staged, self.asleep, self.can_sleep = 0, None, [], True

    def reset(self):
        self.steps.clear()
        self.rows, self.num_steps = {}, Counter()
        state = {"weights_hash": str(self.weights), "asleep": self.asleep}
        return WorkerInfo(PROTOCOL_VERSION, "m", "", "", "float32", 100, self.capacity, **state)

    def run_command(self):
        command = self.steps.popleft()
        match command.action:
            case StageWeights(source) if not source.isdecimal():
                return Done(command.id, error="there are no such weights")
            case StageWeights(source):
                self.staged = int(source)
                return Done(command.id, weights_hash=source)
            case DropWeights():
                self.staged = None
                return Done(command.id)
            case SwapWeights():
                assert self.staged is not None
                self.weights, self.staged = self.staged, None
            case Sleep() if not self.can_sleep:
                return Done(command.id, error="it cannot sleep")
            case Sleep():
                self.asleep = ["weights", "kv_cache"]
            case WakeUp(tags):
                self.asleep = [tag for tag in self.asleep if tag not in tags]
        assert not self.steps
        return Done(command.id, worker=self.reset())

    def run_step(self):
        assert not self.asleep
        step, result = self.steps.popleft(), StepResult()
        self.rows |= {new.id: new for new in step.new}
        for request_id, count in step.counts.items():
            row = self.rows[request_id]
            self.num_steps[request_id] += 1
            if row.tokens[0] == CRASHES_A_WORKER:
                raise Crash
            if row.tokens[0] == CRASHES_A_SIXTH_STEP and self.num_steps[request_id] == 6:
                raise Crash
            row.computed += count
            if row.computed == len(row.tokens):
                row.tokens.append(next_token(row.tokens, row.sampling.seed, self.weights))
                result.ids.append(request_id)
                result.tokens.append(row.tokens[-1])
        return result


class Engine:
    """One life of a replica."""

    def __init__(self, worker):
        self.is_alive, self.was_poisoned, self.worker = True, False, worker
        self.core = EngineCore(EngineSettings(), EngineMetrics("m"))
        self.core._connection = self.worker
        self.core._note_progress = lambda: None  # its timer would make a run depend on the clock
        self.core.worker_attached(worker.reset())
        self.scheduler = self.core._scheduler
        add = self.scheduler.add

        def add_or_crash(request):
            if request.tokens[0] == CRASHES_AN_ENGINE:
                raise Crash
            add(request)

        self.scheduler.add = add_or_crash

    @property
    def is_whole(self):
        return self.is_alive and self.worker.is_alive

    def run(self, action, *arguments):
        try:
            if self.is_alive:
                action(*arguments)
        except Crash:
            self.is_alive, self.was_poisoned = False, True

    def step(self):
        if self.is_whole and self.worker.steps and isinstance(self.worker.steps[0], Command):
            self.run(self.core.command_done, self.worker.run_command())
        elif self.is_whole and self.worker.steps:
            try:
                result = self.worker.run_step()
            except Crash:
                self.worker.is_alive, self.was_poisoned = False, True
            else:
                self.run(self.core.step_done, result)

    def heartbeat(self):
        self.run(self.core._beat)

    def notice_lost_worker(self):
        if not self.worker.is_alive:
            self.run(self.core.dismiss_gateways, "it lost its worker")


class Link:
    """One gateway's stream to one replica."""

    def __init__(self, replica):
        self.replica, self.engine, self.gateway = replica, None, None

    async def connect(self, engine):
        if self.engine is None and engine.is_whole:
            self.engine, self.gateway = engine, engine.core.connect()
            greeting = await self.gateway.outbox.get()
            assert self.replica.greeted(greeting.replica, greeting.control) is None

    def to_engine(self):
        if self.engine and (unsent := self.replica.connection._unsent):
            self.engine.run(self.engine.core.receive, self.gateway, unsent.popleft())
            return True

    async def to_gateway(self):
        if self.engine and self.gateway.outbox._items:
            item = await self.gateway.outbox.get()
            if isinstance(item, Exception):
                self.close()
            else:
                self.replica.received(item)
            return True

    def notice_dead_engine(self):
        """Whatever it had not yet sent is lost."""
        if self.engine and not self.engine.is_alive:
            self.close()

    def close(self):
        self.engine = None
        self.replica.connection._unsent.clear()
        self.replica.stream_ended()
        self.replica.disconnected("it crashed")


class Simulation:
    def __init__(self, tokenizer, replicas, gateways=1, max_num_seqs=8):
        self.max_num_seqs, self.llms, self.links, self.num_poisoned_replicas = max_num_seqs, [], [], 0
        self.engines = [Engine(StandInWorker(max_num_seqs)) for _ in range(replicas)]
        for _ in range(gateways):
            fleet = Fleet(FleetSettings(), ModelIdentity("m", False, "", ""))
            self.llms.append(AsyncLLM(SimpleNamespace(tokenizer=tokenizer, follow=lambda state: None), fleet))
            for address in map(str, range(replicas)):
                fleet.replicas[address] = Replica(address, FleetSettings(), fleet, fleet.metrics)
                self.links.append(Link(fleet.replicas[address]))

    async def call(self, prompts, n=1, max_tokens=4, gateway=0, tenant=""):
        """Returns once every choice has ended with the right tokens, or with some of them if it was aborted."""
        params = SamplingParams(n=n, max_tokens=max_tokens, output_kind=RequestOutputKind.FINAL_ONLY)
        messages = [pb.Request(prompt_tokens=prompt, max_tokens=max_tokens) for prompt in prompts]
        requests = [
            ("id", PreparedRequest(None, prompt, params, message, list(range(n)), frozenset(), 0))
            for prompt, message in zip(prompts, messages, strict=True)
        ]
        with self.llms[gateway].stream(requests, tenant) as outputs:
            results = {item[0]: item[1].outputs async for item in outputs if item}
        weights = int(outputs.siblings.weights.source or 0)
        for place, prompt in enumerate(prompts):
            counts = [len(each.token_ids) if each.finish_reason == "abort" else max_tokens for each in results[place]]
            expected = [expected_tokens(prompt, seed, counts[seed], weights) for seed in range(n)]
            assert [choice.token_ids for choice in results[place]] == expected
        return weights, {choice.finish_reason for choices in results.values() for choice in choices}

    def restart(self, index):
        old = self.engines[index]
        if not old.is_whole:
            old.notice_lost_worker()
            self.num_poisoned_replicas += old.was_poisoned
            self.engines[index] = Engine(old.worker if old.worker.is_alive else StandInWorker(self.max_num_seqs))

    async def connect(self, link):
        await link.connect(self.engines[int(link.replica.address)])

    async def turn(self):
        """Everything moves on by one step, and whatever is broken is noticed and restarted."""
        await asyncio.sleep(0)
        for link in self.links:
            link.notice_dead_engine()
            await self.connect(link)
            while link.to_engine():
                pass
        for index, engine in enumerate(self.engines):
            engine.step()
            engine.heartbeat()
            self.restart(index)
        for link in self.links:
            link.notice_dead_engine()
            while await link.to_gateway():
                pass
        for llm in self.llms:
            llm.fleet.control.report()

    async def finish(self, tasks, max_turns=3000):
        """Returns how many turns it took."""
        for turns in range(max_turns):
            if all(task.done() for task in tasks):
                return turns
            await self.turn()
        raise AssertionError("some calls never ended")
