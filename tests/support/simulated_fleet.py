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
from octavo_proto.steps import Capacity, StepResult, WorkerInfo

# A prompt that begins with one of these is poisoned.
CRASHES_AN_ENGINE, CRASHES_A_WORKER, CRASHES_A_SIXTH_STEP = 66, 67, 68


class Crash(Exception):
    pass


def next_token(tokens, seed):
    return hash((seed, *tokens)) % 50 + 5


def expected_tokens(prompt, seed, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, seed))
    return tokens[len(prompt) :]


class StandInWorker:
    def __init__(self):
        self.steps, self.rows, self.is_alive = deque(), {}, True
        self.num_steps = Counter()
        self.send = self.steps.append

    def run_step(self):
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
                row.tokens.append(next_token(row.tokens, row.sampling.seed))
                result.ids.append(request_id)
                result.tokens.append(row.tokens[-1])
        return result


class Engine:
    """One life of a replica."""

    def __init__(self, max_num_seqs):
        self.is_alive, self.was_poisoned, self.worker = True, False, StandInWorker()
        self.core = EngineCore(EngineSettings(), EngineMetrics("m"))
        self.core._connection = self.worker
        self.core._note_progress = lambda: None  # its timer would make a run depend on the clock
        self.core.worker_attached(
            WorkerInfo(PROTOCOL_VERSION, "m", "", "", "float32", 100, Capacity(4000, 16, 512, max_num_seqs, 2048))
        )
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
        if self.is_whole and self.worker.steps:
            try:
                result = self.worker.run_step()
            except Crash:
                self.worker.is_alive, self.was_poisoned = False, True
            else:
                self.run(self.core.step_done, result)

    def heartbeat(self):
        self.run(self.core._report)

    def notice_lost_worker(self):
        if not self.worker.is_alive:
            self.run(self.core.dismiss_gateways, "it lost its worker")


class Link:
    """One gateway's stream to one replica."""

    def __init__(self, replica):
        self.replica, self.engine, self.gateway = replica, None, None

    async def connect(self, engine):
        if self.engine is None and engine.is_whole:
            self.engine, self.gateway = engine, await engine.core.connect()
            assert self.replica.greeted((await self.gateway.outbox.get()).replica) is None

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
        self.replica.disconnected("it crashed")


class Simulation:
    def __init__(self, tokenizer, replicas, gateways=1, max_num_seqs=8):
        self.max_num_seqs, self.llms, self.links, self.num_poisoned_replicas = max_num_seqs, [], [], 0
        self.engines = [Engine(max_num_seqs) for _ in range(replicas)]
        for _ in range(gateways):
            fleet = Fleet(FleetSettings(), ModelIdentity("m", False, "", ""))
            self.llms.append(AsyncLLM(SimpleNamespace(tokenizer=tokenizer), fleet))
            for address in map(str, range(replicas)):
                fleet.replicas[address] = Replica(address, FleetSettings(), fleet, fleet.metrics)
                self.links.append(Link(fleet.replicas[address]))

    async def call(self, prompts, n=1, max_tokens=4, gateway=0, tenant=""):
        """Returns once every choice has ended with the right tokens."""
        params = SamplingParams(n=n, max_tokens=max_tokens, output_kind=RequestOutputKind.FINAL_ONLY)
        messages = [pb.Request(prompt_tokens=prompt, max_tokens=max_tokens) for prompt in prompts]
        requests = [
            ("id", PreparedRequest(None, prompt, params, message, list(range(n)), frozenset(), 0))
            for prompt, message in zip(prompts, messages, strict=True)
        ]
        with self.llms[gateway].stream(requests, tenant) as outputs:
            results = {item[0]: [choice.token_ids for choice in item[1].outputs] async for item in outputs if item}
        for place, prompt in enumerate(prompts):
            assert results[place] == [expected_tokens(prompt, seed, max_tokens) for seed in range(n)]

    def restart(self, index):
        old = self.engines[index]
        if not old.is_whole:
            old.notice_lost_worker()
            self.num_poisoned_replicas += old.was_poisoned
            self.engines[index] = Engine(self.max_num_seqs)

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

    async def finish(self, tasks, max_turns=3000):
        """Returns how many turns it took."""
        for turns in range(max_turns):
            if all(task.done() for task in tasks):
                return turns
            await self.turn()
        raise AssertionError("some calls never ended")
