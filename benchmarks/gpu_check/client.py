"""A server on loopback, through the standard library alone."""

import json
import sys
import threading
import time
import traceback
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from benchmarks.gpu_check.record import report_failure
from tests.support.services import Service, free_port, wait_until

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS = 3600  # the check's own limit comes first


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]


@contextmanager
def logged(service: Service) -> Iterator[Service]:
    """Its log goes into the check's as it grows, since a stage that hangs is killed."""
    has_stopped = threading.Event()

    def follow() -> None:
        shown = 0
        while True:
            is_last = has_stopped.wait(0.5)
            whole_lines = service.log().split("\n")[:-1]
            sys.stdout.write("".join(f"{line}\n" for line in whole_lines[shown:]))
            shown = len(whole_lines)
            if is_last:
                return

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        with service:
            try:
                yield service
            except Exception:  # now, since a server that hangs takes long to stop
                report_failure(traceback.format_exc())
                raise
    finally:
        has_stopped.set()
        follower.join()


class Client:
    def __init__(self) -> None:
        self.port = free_port()

    def wait_for(self, *services: Service) -> None:
        def is_healthy() -> bool:
            assert all(service.process.poll() is None for service in services), "a server has exited"
            try:
                with self._open("/health", timeout=5):
                    return True
            except OSError:
                time.sleep(0.2)
                return False

        wait_until(is_healthy, _START_SECONDS)

    def post(self, path: str, **body: object) -> Any:
        with self._open(path, body) as reply:
            return json.load(reply)

    def stream(self, **body: object) -> Iterator[Any]:
        with self._open("/v1/completions", body | {"stream": True}) as reply:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {"))

    def metric(self, name: str) -> float:
        with self._open("/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))

    def _open(self, path: str, body: object = None, timeout: float | None = None) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json"},
        )
        return _OPENER.open(request, timeout=timeout)
