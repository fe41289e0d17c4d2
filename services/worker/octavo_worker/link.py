"""The loops that feed the runner: rank 0's from the engine, and every other rank's from rank 0."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

import msgspec
import zmq

from octavo_proto.steps import Attach, Busy, Compile, Presence, ToEngine, ToWorker, WorkerInfo
from octavo_runtime import zmq_link
from octavo_runtime.settings import Service
from octavo_worker.step.results import PendingResult
from octavo_worker.step.runner import ModelRunner
from octavo_worker.vitals import Vitals

log = logging.getLogger(__name__)

_POLL_SECONDS = 5e-5
_IDLE_MILLISECONDS, _COMPILING_MILLISECONDS = 200, 2
_MORE_AT_ONCE = int(zmq.SNDMORE | zmq.NOBLOCK)

_decode = msgspec.msgpack.Decoder(ToWorker).decode
_encode = msgspec.msgpack.Encoder().encode


class _EngineSocket:
    """Talks to one engine at a time."""

    def __init__(self, address: str, secret: str | None, stall_timeout: float) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.SNDHWM, 0)  # nothing may be dropped, and an engine asks for all that it gets
        zmq_link.listen(self.socket, address, secret, stall_timeout)
        self.engine = b""

    def send(self, message: ToEngine, peer: bytes | None = None) -> bool:
        """False if the peer has gone."""
        try:
            self.socket.send(peer or self.engine, _MORE_AT_ONCE)
        except zmq.ZMQError:
            return False
        self.socket.send(_encode(message))
        return True

    def receive(self, milliseconds: int) -> tuple[bytes, bytes] | None:
        self.socket.rcvtimeo = milliseconds
        try:
            sender, *_, frame = self.socket.recv_multipart()
        except zmq.Again:
            return None
        return sender, frame


def serve_engines(
    address: str,
    secret: str | None,
    runner: ModelRunner,
    info: WorkerInfo,
    relay: Callable[[bytes], None],
    vitals: Vitals | None = None,
) -> None:
    """Run an engine's steps until drained. A step is launched while the one before it is still running."""
    vitals = vitals or Vitals(Service.model_construct())
    link, pending = _EngineSocket(address, secret, vitals.settings.stall_timeout), deque[PendingResult]()
    received = None
    while True:
        while pending and pending[0].is_ready():
            link.send(pending.popleft().wait())
            vitals.turns += 1
        if not pending:
            vitals.turns += 1
        # A busy device may always have a step pending, so this goes out with every step.
        if vitals.draining and (not pending or received) and not link.send(Presence(draining=True)):
            return
        for answer in runner.grammars.take_compiled():
            link.send(answer)
        patience = _COMPILING_MILLISECONDS if runner.grammars.unreported else _IDLE_MILLISECONDS
        if (received := link.receive(0 if pending else patience)) is None:
            if pending:  # no one call can wait for both the device and the socket
                time.sleep(_POLL_SECONDS)
            continue
        sender, frame = received
        try:
            message = _decode(frame)
        except msgspec.DecodeError as error:
            log.warning("detaching the sender of a malformed message: %s", error)
            link.send(Busy(f"it could not read a message ({error})"), sender)
            link.engine = b"" if sender == link.engine else link.engine
            continue
        if not isinstance(message, Attach):
            if sender == link.engine:
                relay(frame)
                if isinstance(message, Compile):
                    runner.grammars.compile(message)
                else:
                    pending.append(runner.launch(message))
        elif vitals.draining or (sender != link.engine and link.send(Presence())):
            link.send(Busy("it is draining" if vitals.draining else "another engine is attached to it"), sender)
        else:
            link.engine = sender
            relay(frame)
            pending.clear()
            runner.reset()
            link.send(info)


def follow(frames: Iterable[bytes], runner: ModelRunner) -> None:
    """Every rank has all the logits and samples the same tokens, so only rank 0 need report them."""
    for message in map(_decode, frames):
        if isinstance(message, Attach):
            runner.reset()
        elif isinstance(message, Compile):
            runner.grammars.take_compiled()  # which drops those that failed
            runner.grammars.compile(message)
        else:
            runner.launch(message)
