"""The two ends of the ZeroMQ link between an engine and its worker."""

import hashlib
from typing import Any

import zmq
from zmq.utils import z85

from octavo_runtime.addresses import socket_path


def _endpoint(socket: "zmq.Socket[Any]", address: str) -> str:
    socket.linger = 0
    socket.ipv6 = address.startswith("[")
    path = socket_path(address)
    return f"ipc://{path}" if path else f"tcp://{address}"


def _server_key(secret: str) -> bytes:
    key: bytes = z85.encode(hashlib.pbkdf2_hmac("sha256", secret.encode(), b"octavo worker link", 50_000))
    return key


def listen(socket: "zmq.Socket[Any]", address: str, secret: str | None) -> None:
    # CURVE never sends the server's public key, and a client cannot say hello without it.
    # Deriving that key from the secret therefore authenticates both sides.
    if secret:
        socket.curve_secretkey = _server_key(secret)
        socket.curve_server = True
    socket.bind(_endpoint(socket, address).replace("//localhost:", "//127.0.0.1:"))


def connect(socket: "zmq.Socket[Any]", address: str, secret: str | None) -> None:
    if secret:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(_server_key(secret))
    socket.connect(_endpoint(socket, address))
