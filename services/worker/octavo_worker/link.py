"""The loops that feed the runner: rank 0's from the engine, and every other rank's from rank 0."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NoReturn

import msgspec
import zmq

from octavo_proto.steps import Attach, ToWorker, WorkerInfo
from octavo_runtime import zmq_link
from octavo_worker.runner import ModelRunner, PendingResult

log = logging.getLogger(__name__)

_POLL_SECONDS = 5e-5

_decode = msgspec.msgpack.Decoder(ToWorker).decode
_encode = msgspec.msgpack.Encoder().encode


def serve_engines(
    address: str, secret: str | None, runner: ModelRunner, info: WorkerInfo, relay: Callable[[bytes], None]
) -> NoReturn:
    """Run steps for whichever engine attached last. A step is launched while the one before it is still running."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    zmq_link.listen(socket, address, secret)
    engine, pending = b"", deque[PendingResult]()
    while True:
        while pending and pending[0].is_ready():
            socket.send(engine, zmq.SNDMORE)
            socket.send(_encode(pending.popleft().wait()))
        if pending and not socket.poll(0):  # no one call can wait for both the device and the socket
            time.sleep(_POLL_SECONDS)
            continue
        sender, *_, frame = socket.recv_multipart()
        try:
            message = _decode(frame)
        except msgspec.DecodeError as error:
            log.warning("ignoring a malformed message: %s", error)
            continue
        if isinstance(message, Attach):
            engine = sender
            relay(frame)
            pending.clear()
            runner.reset()
            socket.send_multipart([engine, _encode(info)])
        elif sender == engine:
            relay(frame)
            pending.append(runner.launch(message))


def follow(frames: Iterable[bytes], runner: ModelRunner) -> None:
    """Every rank has all the logits and samples the same tokens, so only rank 0 need report them."""
    for message in map(_decode, frames):
        if isinstance(message, Attach):
            runner.reset()
        else:
            runner.launch(message)
