"""Which engines a worker lets attach."""

import threading

import msgspec
import zmq

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Busy, ToEngine
from octavo_runtime import zmq_link
from octavo_worker.link import EngineLoop
from octavo_worker.settings import WorkerSettings
from octavo_worker.vitals import Vitals
from tests.support import probes


def test_an_engine_of_another_protocol_is_told_why_it_is_refused(tiny_llama, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('link')}/worker"
    settings = WorkerSettings(model=str(tiny_llama), worker_address=address)
    executor = probes.load_executor(tiny_llama)
    vitals = Vitals(settings)
    relayed = []
    loop = threading.Thread(target=EngineLoop(settings, executor, relayed.append, vitals).run, daemon=True)
    loop.start()

    with zmq.Context.instance().socket(zmq.DEALER) as engine:
        engine.rcvtimeo = 60_000
        zmq_link.connect(engine, address, secret=None, stall_timeout=60)

        def answer_to(protocol):
            engine.send(msgspec.msgpack.encode(Attach(protocol)))
            return msgspec.msgpack.decode(engine.recv(), type=ToEngine)

        versions = f"it speaks protocol {PROTOCOL_VERSION}, and this engine speaks 1"
        assert answer_to(1) == Busy(f"{versions}: run the same release of Octavo in both")
        assert not relayed
        assert answer_to(PROTOCOL_VERSION) == executor.info
    vitals.drain()
    loop.join(60)
    assert not loop.is_alive()
