"""What start-up, grammars and adapters cost, on a real model."""

import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

import transformers

from benchmarks import race
from benchmarks.common import run_named, timed
from tests.support.adapters import save_adapter
from tests.support.servers import SMOL, Server

PERSON = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}, "about": {"type": "string"}}
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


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


if __name__ == "__main__":
    run_named(start_up, grammar, adapters)
