"""`octavo serve` as a user runs it, with a chat, a grammar, speculation and a killed worker."""

import json
import re
import sys

from benchmarks.gpu_check.client import Client, as_arguments, logged
from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.workload import WORKLOADS
from tests.support.services import Service

_END_TOKEN = 0  # a shape has none, and a grammar needs one
_SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def token_ids(client: Client, **body: object) -> list[int]:
    return list(client.post("/v1/completions", return_token_ids=True, **body)["choices"][0]["token_ids"])


def check_chat(client: Client) -> None:
    reply = client.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2, ignore_eos=True
    )
    assert reply["usage"]["completion_tokens"] == 2, reply


def check_grammar(client: Client) -> None:
    pattern = "[a-f]-[0-9]"
    reply = client.post("/v1/completions", prompt="a", structured_outputs={"regex": pattern})
    assert re.fullmatch(pattern, reply["choices"][0]["text"]), reply


def check_speculation(client: Client, count: int) -> None:
    """A request for one token gets no draft, and a token's noise depends only on the seed and its position."""
    prompt, body = [1, 2, 1, 1, 2, 2] * 2, {"allowed_token_ids": [1, 2], "seed": 1}
    drafted_before = client.metric("vllm:spec_decode_num_draft_tokens_total")
    speculated = token_ids(client, prompt=prompt, max_tokens=count, **body)
    assert client.metric("vllm:spec_decode_num_draft_tokens_total") > drafted_before
    for length, token in enumerate(speculated):
        assert token_ids(client, prompt=prompt + speculated[:length], max_tokens=1, **body) == [token]


def check_killed_worker(client: Client, server: Service, count: int) -> None:
    body = {"prompt": [5, 6], "seed": 2, "max_tokens": count, "ignore_eos": True}
    undisturbed = token_ids(client, **body)
    (worker,) = server.children("worker")
    chunks = client.stream(**body, return_token_ids=True)
    first = next(chunks)
    worker.kill()
    assert [token for chunk in (first, *chunks) for token in chunk["choices"][0]["token_ids"]] == undisturbed
    assert client.metric("octavo_requests_moved_total"), "the stream had ended before the kill"


def main(device: str) -> None:
    workload = WORKLOADS[device]
    client = Client()
    flags = workload.flags | {
        "port": client.port,
        "dtype": workload.dtype,
        "max_model_len": 2 * workload.served_tokens + 32,
        "kv_cache_memory_bytes": "1G",
        "hf_overrides": json.dumps({"eos_token_id": _END_TOKEN}),
        "speculative_config": json.dumps(_SPECULATION),
    }
    with logged(Service("serve", workload.served_model, *as_arguments(flags))) as server:
        client.wait_for(server)
        check_chat(client)
        report(chat=True)
        check_grammar(client)
        report(grammar=True)
        check_speculation(client, count=min(workload.served_tokens, 100))
        report(speculation=True)
        check_killed_worker(client, server, count=workload.served_tokens)
        report(killed_worker=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
