"""What continuous batching, paging and prefix caching are worth."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import chat, computed_tokens, run_named, timed, token_ids
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler, Totals
from octavo_proto.steps import Capacity, Sampling, StepResult
from tests.support.servers import SMOL, Server

SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 40}
BLOCK, CONTEXT, RUNNING = 16, 2048, 64


def _transformers_speed(model, batches):
    import torch

    def generate(batch):
        width, longest = (max(sizes) for sizes in zip(*((len(prompt), count) for prompt, count in batch), strict=True))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch])
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest}
        model.generate(ids, attention_mask=ids.ne(0).long(), do_sample=True, pad_token_id=0, **lengths, **SAMPLING)
        return sum(count for _, count in batch)

    generate([([1000], 2)])
    tokens, seconds = timed(lambda: sum(map(generate, batches)))
    return tokens / seconds


def batching():
    import transformers

    transformers.logging.disable_progress_bar()
    chance = random.Random(0)
    requests = [(token_ids(chance, chance.randint(16, 128)), chance.randint(32, 128)) for _ in range(64)]
    with Server("serve", SMOL, "--device", "cpu") as server, ThreadPoolExecutor(32) as pool:
        _, seconds = timed(
            lambda: list(
                pool.map(lambda r: server.complete(r[0], max_tokens=r[1], ignore_eos=True, **SAMPLING), requests)
            )
        )
    ours = sum(count for _, count in requests) / seconds
    print(f"Octavo, 32 clients: {ours:.1f} tokens/s")
    models = {
        dtype: transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype) for dtype in ("float32", "bfloat16")
    }
    for dtype, model in models.items():
        speed = _transformers_speed(model, [[request] for request in requests[:6]])
        print(f"transformers in {dtype}, 6 one at a time: {speed:.1f} tokens/s; Octavo is {ours / speed:.1f} times")
    speed = _transformers_speed(models["float32"], [requests[:32], requests[32:]])
    print(f"transformers in float32, padded batches of 32: {speed:.1f} tokens/s; Octavo is {ours / speed:.1f} times")


def _chat_lengths(count):
    """Log-normal, with the means that vLLM's paper gives for ShareGPT: 161 tokens in and 338 out."""
    chance, lengths = random.Random(0), []
    while len(lengths) < count:
        prompt, output = (1 + int(mean * chance.lognormvariate(-0.5, 1)) for mean in (161, 338))
        if prompt + output <= CONTEXT:
            lengths.append((prompt, output))
    return lengths


def _occupancy(stretch):
    """The real scheduler, in the pool that reserving each request's whole context would take. Tokens are stand-ins."""
    totals = Totals()
    scheduler = Scheduler(Capacity(RUNNING * CONTEXT // BLOCK, BLOCK, CONTEXT * stretch, RUNNING, 8192), False, totals)
    for number, (prompt, output) in enumerate(_chat_lengths(1000)):
        scheduler.add(
            Request(number, [0] * prompt * stretch, prompt * stretch, (prompt + output) * stretch, Sampling())
        )
    used, allocated, pool = [], [], scheduler.cache.pool
    while scheduler.waiting:
        ids = [number for number in scheduler.schedule().counts if scheduler.requests[number].awaited]
        used.append(sum(request.computed for request in scheduler.running))
        allocated.append((pool.size - pool.num_free) * BLOCK)
        scheduler.update(StepResult(ids, [0] * len(ids)))
    return 1 - sum(used) / sum(allocated), max(allocated) / (pool.size * BLOCK), totals.preemptions


def paging():
    for stretch in (1, 3):
        waste, peak, preemptions = _occupancy(stretch)
        print(f"lengths x{stretch}: {waste:.1%} of held slots empty; peak {peak:.0%} of pool; {preemptions} preempted")


def prefix_caching():
    figures = []
    for flag in ("--no-enable-prefix-caching", "--enable-prefix-caching"):
        with Server("serve", SMOL, flag) as server:
            records = chat(server, 0, conversations=8, clients=8, turns=4, system=128, message=48, answer=48)
        figures.append((computed_tokens(records) + 48 * len(records), statistics.mean(record[2] for record in records)))
        print(f"{flag}: {figures[-1][0]} tokens computed, prompts and answers; {figures[-1][1]:.2f} s a turn")
    print(
        "{:.0%} less computation and {:.0%} less latency".format(
            *(1 - on / off for off, on in zip(*figures, strict=True))
        )
    )


if __name__ == "__main__":
    run_named(batching, paging, prefix_caching)
