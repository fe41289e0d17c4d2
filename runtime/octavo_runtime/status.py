"""`--status-address`: probes and metrics from a thread of their own, so that a busy service still answers."""

import asyncio
import contextlib
import signal
import socket
import socketserver
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from http.server import BaseHTTPRequestHandler
from typing import Any, NoReturn
from urllib.parse import parse_qs

from octavo_runtime.addresses import listen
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


def stop_event() -> asyncio.Event:
    """Set by SIGINT and SIGTERM."""
    event = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, event.set)
    return event


@contextlib.asynccontextmanager
async def running(*jobs: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """They run until the block ends, and the failure of one ends it."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield tasks
        for task in tasks:
            task.cancel()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, address: str, handler: type[BaseHTTPRequestHandler]) -> None:
        socketserver.BaseServer.__init__(self, ("", 0), handler)
        self.socket = listen(address)

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:  # out of descriptors: the library would try again at once, and spin
            time.sleep(0.1)
            raise


def serve_status(
    address: str | None,
    is_live: Callable[[], bool],
    is_ready: Callable[[], bool],
    metrics: Callable[[], bytes] = bytes,
    named_metrics: Callable[[list[str]], bytes] | None = None,
) -> None:
    """`named_metrics` answers `/metrics?name[]=A&name[]=B`, for a page that is long and of which a part is polled."""
    if address is None:
        return
    checks = {"/livez": is_live, "/readyz": is_ready}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            body = b""
            if path == "/metrics":
                names = parse_qs(query).get("name[]")
                body = named_metrics(names) if names and named_metrics else metrics() + process_page()
                self.send_response(200)
            elif path in checks:
                self.send_response(200 if checks[path]() else 503)
            else:
                self.send_response(404)
            self.send_header("content-type", METRICS_TYPE)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with contextlib.suppress(OSError):  # the client has hung up
                super().handle()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = _Server(address, Handler)
    # Nothing shuts it down, so it need not wake up to see whether it should end.
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": None}, name="status", daemon=True).start()


def probe(path: str, route: str, timeout: float) -> bool:
    """Whether the service at a Unix socket answers 200 in time."""
    with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(OSError):
        client.settimeout(timeout)
        client.connect(path)
        client.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
        return b" 200 " in client.recv(64)
    return False
