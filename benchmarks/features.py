"""What start-up, grammars, adapters and speculation cost or save, on a real model."""

import json
import os
import random
import statistics
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import requests
import transformers

from benchmarks import race
from benchmarks.common import run_named, timed, token_ids
from tests.support.adapters import save_adapter
from tests.support.servers import SMOL, Server

EDITOR = os.environ.get("EDITOR_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
NGRAM = "--speculative-config", '{"method": "ngram"}'
PERSON = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}, "about": {"type": "string"}}
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}
EDITS = [
    """Fix the spelling in this text and return the whole text:

The harbour was quiet when the ferry arrived. A few gulls circled above the empty stalls, and the smell of rope and \
diesel hung over the quay. By the time the last pasenger had walked up the hill, the shops had opened their shutters \
and the first vans were unloading bread, milk and newspapers outside the old customs house.""",
    """Rename the variable `t` to `total` in this code and return the whole function:

def order_price(items, discount):
    t = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("the quantity must be positive")
        t += item["price"] * item["quantity"]
    if discount > 0:
        t -= t * discount
    return round(t, 2)""",
    """Replace Tuesday with Thursday in this notice and return the whole notice:

The library will be closed on Tuesday while the heating is repaired. Books that are due on Tuesday may be returned \
the next day without a fine. The reading group will meet in the town hall instead, at the usual time, and the \
children's story hour is cancelled. We are sorry for the trouble and thank you for your patience.""",
]


LARGE = os.environ.get("LARGE_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
QUESTIONS = [
    "Why is the sky blue? Explain it to a child.",
    "Give me advice for my first week in a new job.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Write a JavaScript class for a stack, with push, pop and peek.",
]


def start_up():
    seconds = []
    for _ in range(3):
        server, took = timed(lambda: Server("serve", SMOL))
        server.stop()
        seconds.append(took)
    print(f"ready after {statistics.median(seconds):.1f} s")


def _speed(server, bodies, clients):
    with ThreadPoolExecutor(clients) as pool:
        replies, seconds = timed(lambda: list(pool.map(lambda body: server.complete(**body), bodies)))
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds


def _median_ratio(rounds, work):
    """Of the second's speed to the first's. They take turns at going first."""
    ratios = []
    for number in range(rounds):
        speeds = {side: work(side, number) for side in ((0, 1), (1, 0))[number % 2]}
        ratios.append(speeds[1] / speeds[0])
    return _summary(ratios)


def _summary(ratios):
    return f"{statistics.median(ratios):.3f} (rounds: {', '.join(f'{ratio:.3f}' for ratio in ratios)})"


def grammar():
    sides = {"ignore_eos": True}, {"structured_outputs": {"json": PEOPLE}}
    with Server("serve", SMOL) as server:
        server.complete("a", **sides[1])

        def work(side, number):
            bodies = [
                {"prompt": "People, as JSON:", "max_tokens": 64, "seed": 32 * number + n, **sides[side]}
                for n in range(32)
            ]
            return _speed(server, bodies, 32)

        print(f"32 clients, with a JSON schema over without: {_median_ratio(5, work)}")


def adapters():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    names = [f"a{number}" for number in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            save_adapter(model, f"{folder}/{name}", seed=seed, size=0.01, r=16)
        flags = ["--enable-lora", "--max-loras", 8, "--lora-modules", *(f"{name}={folder}/{name}" for name in names)]
        with Server("serve", SMOL) as plain, Server("serve", SMOL, *flags) as adapted:
            sides = {"base": (plain, ()), "none in use": (adapted, ()), "8 adapters": (adapted, names)}
            speeds = {side: [] for side in sides}
            for _ in range(3):
                for side, (server, models) in sides.items():
                    speeds[side].append(race.speed(server.url, race.batch(random.Random()), models))
    for side, rounds in speeds.items():
        ratios = [ours / base for ours, base in zip(rounds, speeds["base"], strict=True)]
        print(
            f"batch, {side}: {statistics.median(ratios):.2f}x (rounds: {', '.join(f'{each:.2f}' for each in ratios)})"
        )


def speculation_on_edits():
    with Server("serve", EDITOR) as plain, Server("serve", EDITOR, *NGRAM) as speculating:
        for text in EDITS:
            answers = set()

            def work(side, number, text=text, answers=answers):
                body = {"messages": [{"role": "user", "content": text}], "cache_salt": str(number)}
                body |= {"temperature": 0.2, "seed": 0, "max_tokens": 200}
                reply, seconds = timed(lambda: (plain, speculating)[side].post("/v1/chat/completions", body).json())
                answers.add((reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]))
                return 1 / seconds

            ratio = _median_ratio(3, work)
            ((_, tokens),) = answers
            print(f"{text[:32]}...: the same {tokens} tokens; speed with speculation over without: {ratio}")


def _ask(url, number, temperature):
    """The choices that answer a question, and their tokens a second."""
    body = {
        "messages": [{"role": "user", "content": QUESTIONS[number]}],
        "temperature": temperature,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "seed": number,
        "max_tokens": 96,
        "cache_salt": uuid.uuid4().hex,
    }
    reply, seconds = timed(lambda: requests.post(f"{url}/v1/chat/completions", json=body, timeout=600).json())
    return reply["choices"], reply["usage"]["completion_tokens"] / seconds


def draft_model():
    """DRAFT_PEERS may hold the URLs of other servers that have the same two models."""
    draft = {"model": SMOL} | json.loads(os.environ.get("DRAFT_CONFIG", "{}"))
    peers = os.environ.get("DRAFT_PEERS", "").split()
    flags = "--max-model-len", "2k", "--kv-cache-memory-bytes", "1G"
    with (
        Server("serve", LARGE, *flags) as plain,
        Server("serve", LARGE, *flags, "--speculative-config", json.dumps(draft)) as speculating,
    ):

        def counts():
            return [speculating.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]

        for temperature in (0, 0.7):
            before = counts()
            ratios = {url: [] for url in (plain.url, *peers)}
            for number in range(len(QUESTIONS)):
                answer, speed = _ask(speculating.url, number, temperature)
                for url, rounds in ratios.items():
                    other_answer, other_speed = _ask(url, number, temperature)
                    assert url in peers or other_answer == answer
                    rounds.append(speed / other_speed)
            drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
            print(f"temperature {temperature}: the same tokens; {accepted / drafted:.0%} of draft tokens accepted")
            for url, rounds in ratios.items():
                print(f"  over {url if url in peers else 'no draft'}: {_summary(rounds)}")


def speculation_on_a_batch():
    with Server("serve", SMOL) as plain, Server("serve", SMOL, *NGRAM) as speculating:

        def work(side, number):
            chance, fields = random.Random(number), {"temperature": 0.7, "top_p": 0.95, "top_k": 40, "ignore_eos": True}
            sizes = [(chance.randint(16, 128), chance.randint(32, 128)) for _ in range(64)]
            bodies = [{"prompt": token_ids(chance, n), "max_tokens": count, "seed": n, **fields} for n, count in sizes]
            return _speed((plain, speculating)[side], bodies, 32)

        print(f"32 clients, with speculation over without: {_median_ratio(9, work)}")


if __name__ == "__main__":
    run_named(start_up, grammar, adapters, speculation_on_edits, draft_model, speculation_on_a_batch)
