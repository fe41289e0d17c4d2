import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def run_named(*benchmarks):
    """Those that the command line names, or all."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        raise SystemExit(f"{min(unknown)} is not one of {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        print(f"== {name}", flush=True)
        by_name[name]()


def token_ids(chance, count):
    return chance.choices(range(1000, 30000), k=count)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def in_turn(urls, measure):
    """Measures each server alone. vLLM's worker spins for a second after its last step, which would slow the next."""
    found = {}
    for server, url in urls.items():
        found[server] = measure(url)
        time.sleep(1.2)
    return found


def chat(server, seed, conversations, clients, turns, system, message, answer):
    """Each turn resends the conversation, answers included. Gives (prompt tokens, cached tokens, seconds) for each."""
    chance = random.Random(seed)
    opening = token_ids(chance, system)
    histories, records = [opening.copy() for _ in range(conversations)], []

    def take_turn(history, words):
        history += words
        fields = {"max_tokens": answer, "ignore_eos": True, "seed": 0, "return_token_ids": True}
        reply, seconds = timed(lambda: server.complete(history, **fields))
        history += reply["choices"][0]["token_ids"]
        return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], seconds

    with ThreadPoolExecutor(clients) as pool:
        for _ in range(turns):
            chance.shuffle(histories)  # people do not answer in a fixed order
            records += pool.map(take_turn, histories, [token_ids(chance, message) for _ in histories])
    return records


def computed_tokens(records):
    return sum(prompt - cached for prompt, cached, _ in records)
