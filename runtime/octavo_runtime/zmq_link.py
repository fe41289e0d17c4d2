"""The two ends of the ZeroMQ link between an engine and its worker."""

import hashlib
from functools import cache
from typing import Any

import zmq
from zmq.utils import z85

from octavo_runtime.addresses import socket_path

_HEARTBEAT_MS = 500
_CONNECT_MS = 2000


def _endpoint(socket: "zmq.Socket[Any]", address: str, stall_timeout: float) -> str:
    socket.linger = 0
    # ZeroMQ's own thread answers these, so they tell a stopped or cut-off peer from a busy one.
    socket.heartbeat_ivl = _HEARTBEAT_MS
    socket.heartbeat_timeout = int(stall_timeout * 1000)
    socket.connect_timeout = _CONNECT_MS  # a pod's old address may never answer
    socket.ipv6 = address.startswith("[")
    path = socket_path(address)
    return f"ipc://{path}" if path else f"tcp://{address}"


@cache
def _server_key(secret: str) -> bytes:
    key: bytes = z85.encode(hashlib.pbkdf2_hmac("sha256", secret.encode(), b"octavo worker link", 50_000))
    return key


def listen(socket: "zmq.Socket[Any]", address: str, secret: str | None, stall_timeout: float) -> None:
    # CURVE never sends the server's public key, and a client cannot say hello without it.
    # Deriving that key from the secret therefore authenticates both sides.
    if secret:
        socket.curve_secretkey = _server_key(secret)
        socket.curve_server = True
    socket.bind(_endpoint(socket, address, stall_timeout).replace("//localhost:", "//127.0.0.1:"))


def connect(
    socket: "zmq.Socket[Any]", address: str, secret: str | None, stall_timeout: float, dual_stack: bool = False
) -> None:
    if secret:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = zmq.curve_public(_server_key(secret))
    endpoint = _endpoint(socket, address, stall_timeout)
    if dual_stack and not address.startswith("localhost:"):  # which `listen` takes for IPv4
        socket.ipv6 = True
    socket.connect(endpoint)
