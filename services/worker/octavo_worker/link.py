"""The loops that feed the runner: rank 0's from the engine, and every other rank's from rank 0."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future

import msgspec
import zmq

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Busy, Command, Done, Load, Presence, Step, StepResult, ToEngine, ToWorker
from octavo_runtime import zmq_link
from octavo_worker.commands.executor import Executor, is_exclusive
from octavo_worker.settings import WorkerSettings
from octavo_worker.step.parts import PendingResult
from octavo_worker.vitals import Vitals

log = logging.getLogger(__name__)

_POLL_SECONDS = 5e-5  # between looks at the device, while a step runs there
# How long to wait for a message while no step runs. A load or a command is answered only once the wait ends.
_IDLE_MILLISECONDS = 200
_LOADING_MILLISECONDS = 2
_SECONDS_BETWEEN_COMPLAINTS = 60  # a broken model fails every request
_MORE_AT_ONCE = int(zmq.SNDMORE | zmq.NOBLOCK)

_decode = msgspec.msgpack.Decoder(ToWorker).decode
_encode = msgspec.msgpack.Encoder().encode


class _EngineSocket:
    """Talks to one engine at a time."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.SNDHWM, 0)  # nothing may be dropped, and an engine asks for all that it gets
        address = settings.listening(settings.worker_address)
        zmq_link.listen(self.socket, address, settings.link_secret, settings.stall_timeout)
        self.engine = b""  # ZeroMQ's name for the engine that is attached; empty if none is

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
        self.socket.rcvtimeo = milliseconds
        try:
            sender, *_, frame = self.socket.recv_multipart()
        except zmq.Again:
            return None
        return sender, frame


class EngineLoop:
    """Serves one engine after another. A step is launched while the one before it is still running."""

    def __init__(
        self, settings: WorkerSettings, executor: Executor, relay: Callable[[bytes], None], vitals: Vitals
    ) -> None:
        """`relay` passes each message on to the other ranks."""
        self._link = _EngineSocket(settings)
        self._executor = executor
        self._runner = executor.runner
        self._relay = relay
        self._vitals = vitals
        self._pending: deque[PendingResult] = deque()  # steps that have been launched, oldest first
        self._commands: deque[Future[Done]] = deque()  # that the engine waits for, oldest first
        self._next_complaint = 0.0  # by time.monotonic

    def run(self) -> None:
        """Returns once the worker is draining and its engine has left."""
        received = None
        while True:
            self._send_results()
            # A busy device may always have a step pending, so this goes out with every step.
            if self._vitals.draining and (received or not self._pending):
                is_engine_there = self._link.send(Presence(draining=True))
                if not is_engine_there:
                    return
            for answer in self._runner.resources.take_loaded():
                self._link.send(answer)
            self._answer_commands()
            received = self._link.receive(self._patience())
            if received:
                self._handle(*received)
            elif self._pending:  # no one call can wait for both the device and the socket
                time.sleep(_POLL_SECONDS)

    def _send_results(self) -> None:
        """A step that ends is a sign of life, and so is having none to wait for."""
        pending = self._pending
        while pending and pending[0].is_ready():
            result = pending.popleft().wait()
            self._link.send(result)
            if result.model_faults:
                self._complain(result)
            self._vitals.turns += 1
        if not pending:
            self._vitals.turns += 1

    def _answer_commands(self) -> None:
        while self._commands and self._commands[0].done():
            self._link.send(self._executor.end(self._commands.popleft().result()))

    def _finish_commands(self) -> None:
        """Takes no message meanwhile. Reading weights may take longer than any step may, so waiting counts as life."""
        while self._pending or not self._commands[-1].done():
            self._send_results()
            futures.wait([self._commands[-1]], timeout=_POLL_SECONDS if self._pending else _IDLE_MILLISECONDS / 1000)
        self._answer_commands()

    def _complain(self, result: StepResult) -> None:
        if time.monotonic() >= self._next_complaint:
            self._next_complaint = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
            log.error("failing requests, since %s", result.failed[result.model_faults[0]])

    def _patience(self) -> int:
        """In milliseconds."""
        if self._pending:
            return 0
        return _LOADING_MILLISECONDS if self._runner.resources.unreported or self._commands else _IDLE_MILLISECONDS

    def _handle(self, sender: bytes, frame: bytes) -> None:
        link = self._link
        try:
            message = _decode(frame)
        except msgspec.DecodeError as error:
            log.warning("detaching the sender of a malformed message: %s", error)
            link.send(Busy(f"it could not read a message ({error})"), peer=sender)
            if sender == link.engine:
                link.engine = b""
            return
        if isinstance(message, Attach):
            if reason := self._reason_to_refuse(sender, message):
                link.send(Busy(reason), peer=sender)
            else:
                self._attach(sender, frame)
        elif sender == link.engine:
            self._relay(frame)
            if isinstance(message, Step):
                self._pending.append(self._runner.launch(message))
            elif isinstance(message, Command):
                self._commands.append(self._executor.submit(message))
                if is_exclusive(message):
                    self._finish_commands()
            else:
                self._runner.resources.load(message)

    def _reason_to_refuse(self, sender: bytes, attach: Attach) -> str | None:
        if attach.protocol != PROTOCOL_VERSION:
            versions = f"it speaks protocol {PROTOCOL_VERSION}, and this engine speaks {attach.protocol}"
            return f"{versions}: run the same release of Octavo in both"
        if self._vitals.draining:
            return "it is draining"
        if sender != self._link.engine and self._link.send(Presence()):
            return "another engine is attached to it"
        return None

    def _attach(self, engine: bytes, frame: bytes) -> None:
        self._link.engine = engine
        self._relay(frame)
        self._pending.clear()
        self._commands.clear()
        self._executor.attach()
        self._link.send(self._executor.describe())


def follow(frames: Iterable[bytes], executor: Executor) -> None:
    """Every rank has all the logits and samples the same tokens, so only rank 0 need report them."""
    runner = executor.runner
    for message in map(_decode, frames):
        if isinstance(message, Attach):
            executor.attach()
        elif isinstance(message, Command):
            outcome = executor.submit(message)
            if is_exclusive(message):
                executor.end(outcome.result())
        elif isinstance(message, Load):
            runner.resources.take_loaded()  # which drops those that failed
            runner.resources.load(message)
        else:
            runner.launch(message)
