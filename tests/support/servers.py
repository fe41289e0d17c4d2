"""Octavo processes that speak HTTP."""

import contextlib
import json

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import Service, free_port, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For tests that need SmolLM2's widths, vocabulary and weights, and not the sense of its text.
FEW_LAYERS = {"num_hidden_layers": 4}
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"


def samples(url):
    page = requests.get(f"{url}/metrics", timeout=30).text
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def metric(url, name, **labels):
    """The sum of the series that have these labels."""
    found = [s.value for s in samples(url) if s.name == name and labels.items() <= s.labels.items()]
    return sum(found) if found else None


def events(reply):
    """The JSON of a streamed reply, with None for each comment."""
    assert reply.status_code == 200, reply.text
    for line in reply.iter_lines(chunk_size=None):
        if line == b"data: [DONE]":
            return
        if line:
            yield None if line.startswith(b":") else json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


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

    def wait_until_healthy(self, seconds=240):
        def is_healthy():
            with contextlib.suppress(requests.Timeout):  # the port is bound before the gateway has loaded
                return self.status() == 200

        wait_until(is_healthy, seconds)

    def metric(self, name, **labels):
        return metric(self.url, name, **labels)

    def wait_for_replicas(self, count):
        wait_until(lambda: self.metric("octavo_replicas_ready") == count, 240)

    def wait_until_idle(self):
        """No request is left, and no block is held."""
        gauges = "octavo_requests_in_flight", "vllm:kv_cache_usage_perc"
        wait_until(lambda: all(self.metric(gauge) == 0 for gauge in gauges), seconds=90)

    def child(self, role, replica):
        (found,) = [
            child for child in self.children(role) if any(w.endswith(f"/worker{replica}") for w in child.cmdline())
        ]
        return found

    def stream(self, prompt, headers=None, **fields):
        return events(
            self.post("/v1/completions", {"prompt": prompt, "stream": True, **fields}, stream=True, headers=headers)
        )

    def post(self, path, body, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def complete(self, prompt, **fields):
        reply = self.post("/v1/completions", {"prompt": prompt, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()
