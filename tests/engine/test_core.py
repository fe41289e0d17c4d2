"""What gateways hear from an engine. Its worker is a stand-in, which the test speaks for over a real socket."""

import asyncio
import contextlib
import tempfile

import msgspec
import pytest
import zmq
import zmq.asyncio

from octavo_engine import core as core_module
from octavo_engine.core import EngineCore
from octavo_engine.metrics import EngineMetrics
from octavo_engine.settings import EngineSettings
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Attach, Busy, Capacity, Loaded, Logprobs, StepResult, ToWorker, WorkerInfo


def worker_info(**sizes):
    return WorkerInfo(PROTOCOL_VERSION, "m", "", "", "float32", 100, Capacity(99, 4, 64, 8, 64, **sizes))


class StandInWorker:
    def __init__(self, socket):
        self.socket = socket

    async def receive(self):
        self.engine, frame = await self.socket.recv_multipart()
        return msgspec.msgpack.decode(frame, type=ToWorker)

    async def answer(self, reply):
        """Returns the message that it answers."""
        message = await self.receive()
        await self.send(reply)
        return message

    async def send(self, message):
        await self.socket.send_multipart([self.engine, msgspec.msgpack.encode(message)])


def run(scenario):
    async def main(path):
        with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
            socket.linger = 0
            socket.bind(f"ipc://{path}")
            core = EngineCore(EngineSettings(worker_address=f"unix:{path}"), EngineMetrics("m"))
            keeper = asyncio.create_task(core.keep_worker())
            try:
                await asyncio.wait_for(scenario(core, StandInWorker(socket)), timeout=30)
            finally:
                keeper.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await keeper

    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        asyncio.run(main(f"{folder}/worker"))


async def connect(core):
    await core.until(core.is_ready)
    return core.connect()


async def next_news(gateway):
    while (message := await gateway.outbox.get()).HasField("status") or message.HasField("replica"):
        pass
    return message


def test_a_worker_of_another_protocol_is_named_once_and_tried_until_it_is_replaced(caplog, monkeypatch):
    monkeypatch.setattr(core_module, "_RETRY_SECONDS", 0)
    other = {"type": "WorkerInfo", "protocol": PROTOCOL_VERSION + 1, "capacity": "of a shape that is unknown here"}

    async def scenario(core, worker):
        for reply in [other, Busy("another engine is attached to it")] * 3:
            assert await worker.answer(reply) == Attach(PROTOCOL_VERSION)
            assert not core.is_ready()
        await worker.answer(worker_info())
        await core.until(core.is_ready)

    run(scenario)
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records if record.levelname != "INFO"] == [
        f"it speaks protocol {PROTOCOL_VERSION + 1}, and this engine {PROTOCOL_VERSION}",
        "another engine is attached to it",
    ]


def test_a_vector_comes_with_all_else_that_is_said_of_its_request():
    async def scenario(core, worker):
        await worker.answer(worker_info(vector_size=1))
        gateway = await connect(core)
        requests = [{"id": gateway_id, "prompt_tokens": range(9)} for gateway_id in (7, 8)]
        core.receive(gateway, pb.GatewayMessage(requests=requests, report_timings=True))
        await worker.answer(StepResult(vectors={0: b"zero", 1: b"one!"}))
        message = await next_news(gateway)
        assert (message.vectors, message.cached_tokens, message.ids) == ({7: b"zero", 8: b"one!"}, {8: 8}, [])
        assert set(message.finished) == set(message.prompt_seconds) == {7, 8}
        await core.drain()

    run(scenario)


@pytest.mark.parametrize("num_gateways", [1, 2])
def test_a_gateway_that_is_behind_gets_its_tokens_of_several_steps_in_one_message(num_gateways):
    async def scenario(core, worker):
        await worker.answer(worker_info())
        gateways = [await connect(core) for _ in range(num_gateways)]
        for gateway in gateways:
            core.receive(gateway, pb.GatewayMessage(requests=[{"id": 7, "prompt_tokens": [1], "max_tokens": 3}]))
        core._report = lambda: None  # a status on its timer would come between the tokens
        if core._next_report:
            core._next_report.cancel()
        outputs = [[] for _ in gateways]
        while sum(map(len, outputs)) < 3 * num_gateways:
            result = StepResult()
            for request_id in (await worker.receive()).counts:
                token = 10 * request_id + len(outputs[request_id])
                outputs[request_id].append(token)
                result.logprobs[len(result.ids)] = Logprobs(logprob=0, rank=token, top_tokens=[], top_logprobs=[])
                result.ids.append(request_id)
                result.tokens.append(token)
            await worker.send(result)
        await core.drain()
        for gateway, tokens in zip(gateways, outputs, strict=True):
            message = await next_news(gateway)
            assert (message.ids, message.tokens, message.finished) == ([7] * 3, tokens, {7: pb.FINISH_REASON_LENGTH})
            assert [message.logprobs[index].rank for index in range(3)] == tokens

    run(scenario)


@pytest.mark.parametrize("is_model_fault", [False, True])
def test_a_load_that_fails_ends_its_request_and_says_whose_fault_it_is(is_model_fault):
    async def scenario(core, worker):
        await worker.answer(worker_info(max_adapters=1))
        gateway = await connect(core)
        request = {"id": 7, "prompt_tokens": [1], "max_tokens": 1, "adapter": {"digest": bytes(32)}}
        core.receive(gateway, pb.GatewayMessage(requests=[request]))
        load = await worker.receive()
        await worker.send(Loaded(load.id, error="no", is_model_fault=is_model_fault))
        message = await next_news(gateway)
        assert (message.failed, message.model_faults) == ({7: "no"}, [7] * is_model_fault)
        await core.drain()

    run(scenario)
