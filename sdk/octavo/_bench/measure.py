"""Sends one load, and sums it up under the keys of `vllm bench serve`."""

import asyncio
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo._bench.prompts import Request
from octavo._client import Client, ServerError, Timing

Result = dict[str, Any]

RANKS = (50, 90, 99)


def arrivals(count: int, rate: float, burstiness: float) -> list[float]:
    """Seconds from the start. The gaps follow a gamma distribution whose shape is `burstiness`."""
    chance = random.Random(0)
    gaps = [1 if math.isinf(burstiness) else chance.gammavariate(burstiness, 1) for _ in range(count - 1)]
    times = np.cumsum([0, *gaps])
    scale = (count - 1) / rate / (times[-1] or 1)  # few draws would miss the rate by a good deal
    return [float(each * scale) for each in times]


async def send_all(
    client: Client, requests: Sequence[Request], times: Sequence[float], at_once: int, on_done: Callable[[], object]
) -> list[Timing]:
    in_flight = asyncio.Semaphore(at_once)

    async def send(request: Request, delay: float) -> Timing:
        await asyncio.sleep(delay)
        due = time.perf_counter()
        async with in_flight:
            start = time.perf_counter()
            try:
                timing = await client.timed(*request)
            except ServerError as error:
                timing = Timing(start, latency=time.perf_counter() - start, error=str(error))
        timing.queue_time = start - due
        on_done()
        return timing

    return await asyncio.gather(*map(send, requests, times))


def summary(
    timings: Sequence[Timing], generates: bool, ranks: Sequence[float], objectives: Mapping[str, float]
) -> Result:
    """`objectives` are the most seconds that a good request may have for `ttft`, `tpot` or `e2el`."""
    done = [each for each in timings if not each.error]
    duration = max(each.start + each.latency for each in timings) - min(each.start for each in timings)
    input_tokens = sum(each.prompt_tokens for each in done)
    output_tokens = sum(each.output_tokens for each in done)
    result: Result = {
        "duration": duration,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "error_counts": dict(Counter(each.error for each in timings if each.error)),
        "total_input_tokens": input_tokens,
        "total_cached_tokens": sum(each.cached_tokens for each in done),
        "request_throughput": len(done) / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
    }
    samples = {}
    if generates:
        result |= {"total_output_tokens": output_tokens, "output_throughput": output_tokens / duration}
        result |= _peaks(done) | {"request_goodput": None, "rtfx": 0.0}  # `rtfx` is for audio
        samples["ttft"] = [each.ttft for each in done]
        samples["tpot"] = [each.tpot for each in done if each.tpot]
        samples["itl"] = [gap for each in done for gap in each.gaps]
    else:
        texts = sum(each.texts for each in done)
        result |= {"total_input_sequences": texts, "input_sequence_throughput": texts / duration}
    if objectives:
        result["request_goodput"] = sum(_is_good(each, objectives) for each in done) / duration
    samples["e2el"] = [each.latency for each in done]
    samples["client_queue_time"] = [each.queue_time for each in done]
    samples["e2el_including_client_queue"] = [each.queue_time + each.latency for each in done]
    for metric, seconds in samples.items():
        result |= _statistics(metric, seconds, ranks)
    return result


def _is_good(timing: Timing, objectives: Mapping[str, float]) -> bool:
    seconds = {"ttft": timing.ttft, "tpot": timing.tpot, "e2el": timing.latency}
    return all(seconds[name] <= most for name, most in objectives.items())


def _statistics(metric: str, seconds: Sequence[float], ranks: Sequence[float]) -> Result:
    times = 1000 * np.array(seconds or [0])  # vLLM too writes 0 for no samples
    values = {"mean": times.mean(), "median": np.median(times), "std": times.std()}
    values |= {f"p{rank:g}": np.percentile(times, rank) for rank in sorted({*RANKS, *ranks})}
    return {f"{name}_{metric}_ms": float(value) for name, value in values.items()}


def _peaks(done: Sequence[Timing]) -> Result:
    """Of the busiest whole second. A request's tokens are spread evenly over its chunks."""
    origin = min((each.start for each in done), default=0)
    tokens, requests = defaultdict[int, float](float), Counter[int]()
    for each in done:
        start = each.start - origin
        requests.update(range(int(start), int(start + each.latency) + 1))
        for arrival in each.chunk_times:
            tokens[int(start + arrival)] += each.output_tokens / len(each.chunk_times)
    return {
        "max_output_tokens_per_s": float(max(tokens.values(), default=0)),
        "max_concurrent_requests": max(requests.values(), default=0),
    }


def by_request(timings: Sequence[Timing], is_detailed: bool) -> Result:
    """Lists in the order of sending, with times in seconds."""
    attributes = {"latencies": "latency", "queue_times": "queue_time"}
    if is_detailed:
        attributes |= {"input_lens": "prompt_tokens", "output_lens": "output_tokens", "start_times": "start"}
        attributes |= {"ttfts": "ttft", "itls": "gaps", "generated_texts": "text", "errors": "error"}
    return {key: [getattr(each, name) for each in timings] for key, name in attributes.items()}
