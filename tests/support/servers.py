"""Octavo processes that speak HTTP."""

import openai
import requests

from tests.support.services import Service, free_port, wait_until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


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
