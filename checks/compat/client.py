"""An HTTP client that reads each float as its exact bits."""

import json
from collections.abc import Iterator

import requests
from prometheus_client.parser import text_string_to_metric_families

from checks.compat.trees import PATIENCE


def exact_json(text: str | bytes):
    """Floats become hexadecimal strings, so that even 0.0 and -0.0 differ."""
    return json.loads(text, parse_float=lambda digits: float(digits).hex())


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    def request(self, method: str, path: str, **options: object) -> requests.Response:
        return requests.request(method, f"http://127.0.0.1:{self.port}{path}", timeout=PATIENCE, **options)

    def is_healthy(self, path: str = "/health") -> bool:
        try:
            return requests.get(f"http://127.0.0.1:{self.port}{path}", timeout=5).ok
        except (requests.ConnectionError, requests.Timeout):  # the port is bound before the gateway has loaded
            return False

    def choices(self, body: dict) -> list[dict]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = self.request("POST", path, json=body)
        assert reply.ok, reply.text
        return exact_json(reply.content)["choices"]

    def stream(self, body: dict) -> Iterator[dict]:
        """The one choice of each chunk."""
        with self.request("POST", "/v1/completions", json=body | {"stream": True}, stream=True) as reply:
            assert reply.ok, reply.text
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    chunk = exact_json(line.removeprefix(b"data: "))
                    assert "choices" in chunk, chunk
                    yield chunk["choices"][0]

    def metric_families(self) -> list:
        return list(text_string_to_metric_families(self.request("GET", "/metrics").text))

    def metric(self, name: str) -> float:
        samples = [sample for family in self.metric_families() for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == name)
