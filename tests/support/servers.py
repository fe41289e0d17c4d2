"""Real Octavo processes for tests."""

import socket
import subprocess
import sys
import tempfile
import time

import openai
import psutil
import requests

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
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
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in family if role is None or (not is_gone(child) and role in child.cmdline())]

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class Server(Service):
    """A command that speaks HTTP: `serve` or `api`."""

    def __init__(self, *arguments, wait=True, **options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=120)
        super().__init__(*arguments, "--port", self.port, **options)
        if wait:
            try:
                self.wait_until_healthy()
            except BaseException:
                self.stop()
                raise

    def status(self, path="/health"):
        assert self.process.poll() is None, self.log()
        try:
            return requests.get(self.url + path, timeout=30).status_code
        except requests.ConnectionError:
            return None

    def wait_until_healthy(self):
        wait_until(lambda: self.status() == 200, 240)

    def post(self, path, body, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def complete(self, prompt, **fields):
        reply = self.post("/v1/completions", {"prompt": prompt, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()
