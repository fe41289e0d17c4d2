import asyncio
import logging
from typing import Protocol, cast

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from octavo_engine.settings import EngineSettings
from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Busy, Done, Loaded, Presence, StepResult, ToEngine, ToWorker, WorkerInfo
from octavo_runtime import zmq_link

log = logging.getLogger(__name__)

# Plain integers, since arithmetic on ZeroMQ's enums is slow and these are used in every step.
_POLLIN = int(zmq.POLLIN)
_NOBLOCK = int(zmq.NOBLOCK)
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class _Version(msgspec.Struct):
    """All that can be read of the WorkerInfo of another protocol. The other answer to Attach, Busy, has no version."""

    protocol: int = PROTOCOL_VERSION


class Listener(Protocol):
    def worker_attached(self, worker: WorkerInfo) -> None: ...

    def step_done(self, result: StepResult) -> None: ...

    def loaded(self, answer: Loaded) -> None: ...

    def command_done(self, done: Done) -> None: ...

    def worker_draining(self) -> None: ...


class WorkerConnection:
    """One connection to a worker, from the handshake until it is lost. The listener runs on the event loop.

    A socket is never reused after a loss, so a step meant for one worker cannot reach its successor.
    """

    def __init__(self, settings: EngineSettings, listener: Listener) -> None:
        self._listener = listener
        self._is_attached = False
        self._is_receive_scheduled = False
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[str] = self._loop.create_future()  # its result says why
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(ToEngine)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # a burst of grammars must not cost the link
        self._monitor: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | _REFUSALS)
        zmq_link.connect(
            self._socket, settings.worker_address, settings.link_secret, settings.stall_timeout, settings.dual_stack
        )
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._loop.add_reader(self._monitor.fileno(), self._check_monitor)
        self._check_monitor()  # an edge-triggered descriptor fires only once its socket has been polled
        self.send(Attach(protocol=PROTOCOL_VERSION))

    def send(self, message: ToWorker) -> None:
        if self.lost.done():  # the engine may act before it hears of the loss
            return
        self._socket.send(self._encoder.encode(message), _NOBLOCK)
        # The descriptor is edge-triggered, and sending can swallow the edge of a message that has just arrived.
        self._schedule_receive()

    def give_up(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    def close(self) -> None:
        self.give_up("the engine has closed the link")
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close(linger=0)

    def _schedule_receive(self) -> None:
        if not self._is_receive_scheduled:
            self._is_receive_scheduled = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        self._is_receive_scheduled = False
        try:
            if not self.lost.done() and _is_readable(self._socket):
                self._handle(self._socket.recv())
                self._schedule_receive()  # not in a loop: a quick worker would keep the gateways waiting for ever
        except Exception as error:  # the loop would only log it, and every request would hang
            log.exception("could not handle the worker's message")
            self.give_up(f"its message could not be handled ({error})")

    def _handle(self, frame: bytes) -> None:
        if not self._is_attached:
            protocol = msgspec.msgpack.decode(frame, type=_Version).protocol
            if protocol != PROTOCOL_VERSION:
                self.give_up(f"it speaks protocol {protocol}, and this engine {PROTOCOL_VERSION}")
                return
        message = self._decoder.decode(frame)
        if isinstance(message, StepResult):
            self._listener.step_done(message)
        elif isinstance(message, Loaded):
            self._listener.loaded(message)
        elif isinstance(message, Done):
            self._listener.command_done(message)
        elif isinstance(message, Presence):
            if message.draining:
                self._listener.worker_draining()
        elif isinstance(message, Busy):
            self.give_up(message.reason)
        else:
            self._is_attached = True
            self._listener.worker_attached(message)

    def _check_monitor(self) -> None:
        """Every event that the monitor reports is the end of the connection."""
        if not _is_readable(self._monitor):
            return
        if recv_monitor_message(self._monitor)["event"] & _REFUSALS:
            self.give_up("the handshake failed; is its link secret the same?")
        else:
            self.give_up("it closed or went silent")


def _is_readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(cast(int, socket.getsockopt(zmq.EVENTS)) & _POLLIN)
