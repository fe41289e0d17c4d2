"""A stand-in for an engine, which sends a real worker's process commands and steps."""

import contextlib
import itertools

import msgspec
import zmq

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Command, Loading, NewRequest, Presence, Sampling, Step, ToEngine
from octavo_runtime import zmq_link
from tests.support.services import Service


class StandInEngine:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)

    def send(self, message):
        self._socket.send(msgspec.msgpack.encode(message))

    def receive(self):
        while isinstance(message := msgspec.msgpack.decode(self._socket.recv(), type=ToEngine), Presence | Loading):
            pass
        return message

    def ask(self, message):
        self.send(message)
        return self.receive()

    def attach(self):
        return self.ask(Attach(PROTOCOL_VERSION))

    def command(self, action):
        return self.ask(Command(next(self._ids), action))

    def next_logprobs(self, prompt):
        """The likeliest tokens after a prompt that fits one block."""
        new = NewRequest(next(self._ids), prompt, len(prompt), computed=0, blocks=[[1]], sampling=Sampling(logprobs=5))
        found = self.ask(Step(new=[new], counts={new.id: len(prompt)})).logprobs[0]
        self.ask(Step(released=[new.id]))
        return found


@contextlib.contextmanager
def worker_and_engine(model, folder, *flags, **options):
    address = f"unix:{folder}/worker"
    with (
        Service("worker", model, "--worker-address", address, *flags, **options) as worker,
        zmq.Context.instance().socket(zmq.DEALER) as socket,
    ):
        socket.rcvtimeo = 240_000
        socket.linger = 0
        zmq_link.connect(socket, address, secret=None, stall_timeout=60)
        try:
            yield worker, StandInEngine(socket)
        except Exception:
            print(worker.log())
            raise
