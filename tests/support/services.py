"""Real Octavo processes."""

import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from tests.support.fork_server import descendants

OCTAVO = [sys.executable, "-m", "octavo"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _command(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def run_octavo(*arguments, **options):
    return subprocess.run([*OCTAVO, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


class Service:
    def __init__(self, *arguments, command=OCTAVO, **options):
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen([*command, *map(str, arguments)], stdout=self._log, stderr=self._log, **options)

    def log(self):
        with open(self._log.name) as log:
            return log.read()

    def children(self, role=None):
        return [child for child in descendants(self.process.pid) if role is None or role in _command(child)]

    @contextlib.contextmanager
    def suspended(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def assert_one_line_error(result, *words):
    lines = [line for line in result.stderr.splitlines() if " INFO [" not in line]
    assert (result.returncode, len(lines)) == (1, 1), result.stderr
    assert all(word in lines[0] for word in words), lines
