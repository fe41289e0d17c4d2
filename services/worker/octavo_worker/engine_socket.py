"""Rank 0's end of the link to the engine. It needs no torch, so it can answer from the start."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import zmq

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Busy, Loading, ToEngine
from octavo_runtime import loading, zmq_link
from octavo_worker.settings import WorkerSettings

_MORE_AT_ONCE = int(zmq.SNDMORE | zmq.NOBLOCK)
_LOADING_MILLISECONDS = 50  # between two reports, and so also the longest that a loaded worker waits for its socket

_encode = msgspec.msgpack.Encoder().encode
_ATTACH = _encode(Attach(PROTOCOL_VERSION))


class EngineSocket:
    """Talks to one engine at a time."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.SNDHWM, 0)  # nothing may be dropped, and an engine asks for all that it gets
        address = settings.listening(settings.worker_address)
        zmq_link.listen(self.socket, address, settings.link_secret, settings.stall_timeout)
        self.engine = b""  # ZeroMQ's name for the engine that is attached; empty if none is
        self._unanswered: list[bytes] = []  # engines whose Attach came during the start

    def send(self, message: ToEngine, peer: bytes | None = None) -> bool:
        """To the attached engine, unless another peer is named. False if it has gone."""
        try:
            self.socket.send(peer or self.engine, _MORE_AT_ONCE)
        except zmq.ZMQError:
            return False
        self.socket.send(_encode(message))
        return True

    def receive(self, milliseconds: int) -> tuple[bytes, bytes] | None:
        """The sender and its message, or None if none comes in time."""
        if self._unanswered:
            return self._unanswered.pop(0), _ATTACH
        self.socket.rcvtimeo = milliseconds
        try:
            sender, *_, frame = self.socket.recv_multipart()
        except zmq.Again:
            return None
        return sender, frame

    @contextmanager
    def reporting_the_start(self) -> Iterator[None]:
        """Meanwhile a thread has the socket. Engines that attach are told the stage, and `receive` gives them later."""
        is_over = threading.Event()
        engines: list[bytes] = []

        def report() -> None:
            while not is_over.is_set():
                if received := self.receive(_LOADING_MILLISECONDS):
                    sender, frame = received
                    if frame == _ATTACH and sender not in engines:
                        engines.append(sender)
                    else:  # it will try again, and hear the real reason
                        self.send(Busy("it is still loading"), peer=sender)
                engines[:] = [each for each in engines if self.send(Loading(loading.stage()), peer=each)]

        thread = threading.Thread(target=report, name="loading", daemon=True)
        thread.start()
        yield
        is_over.set()
        thread.join()
        self._unanswered = engines
