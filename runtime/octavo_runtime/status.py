"""`--status-address`: probes and metrics from a thread of their own, so that a busy service still answers."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, NoReturn

from octavo_runtime.addresses import bind, check_free, host_and_port, socket_path
from octavo_runtime.metrics import process_page

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Pulse:
    """Shows another thread that an event loop is turning."""

    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._last: float | None = None

    def is_live(self) -> bool:
        return self._last is None or time.monotonic() - self._last < self._stall_timeout

    async def run(self) -> NoReturn:
        while True:
            self._last = time.monotonic()
            await asyncio.sleep(self._stall_timeout / 4)


def _listen(address: str) -> socket.socket:
    if (path := socket_path(address)) is None:
        return bind(*host_and_port(address))
    check_free(address)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return socket.create_server(path, family=socket.AF_UNIX)


def serve_status(
    address: str | None, is_live: Callable[[], bool], is_ready: Callable[[], bool], metrics: Callable[[], bytes] = bytes
) -> None:
    if address is None:
        return
    probes = {"/livez": is_live, "/readyz": is_ready}
    listener = _listen(address)

    def reply_to(path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, metrics() + process_page()
        if path not in probes:
            return 404, b""
        return 200 if probes[path]() else 503, b""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = reply_to(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("content-type", METRICS_TYPE)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    def answer(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            Handler(client, ("", 0), None)  # type: ignore[arg-type]

    def accept() -> NoReturn:
        while True:
            try:
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()
            except OSError:  # out of descriptors
                time.sleep(0.1)

    threading.Thread(target=accept, name="status", daemon=True).start()


def probe(path: str, route: str, timeout: float) -> bool:
    """Whether the service at a Unix socket answers 200 in time."""
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(OSError):
        client.settimeout(timeout)
        client.connect(path)
        client.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
        return b" 200 " in client.recv(64)
    return False
