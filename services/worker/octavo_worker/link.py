import logging
from typing import NoReturn

import msgspec
import zmq

from octavo_proto.steps import Attach, ToWorker, WorkerInfo
from octavo_runtime import zmq_link
from octavo_worker.runner import ModelRunner

log = logging.getLogger(__name__)


def serve_engines(address: str, secret: str | None, runner: ModelRunner, info: WorkerInfo) -> NoReturn:
    """Run steps for whichever engine attached last."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    zmq_link.listen(socket, address, secret)
    encoder, decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(ToWorker)
    engine = None
    while True:
        sender, *frames = socket.recv_multipart()
        try:
            message = decoder.decode(frames[-1])
        except msgspec.DecodeError as error:
            log.warning("ignoring a malformed message: %s", error)
            continue
        if isinstance(message, Attach):
            engine = sender
            runner.reset()
            socket.send_multipart([engine, encoder.encode(info)])
        elif sender == engine:
            socket.send_multipart([engine, encoder.encode(runner.execute(message))])
