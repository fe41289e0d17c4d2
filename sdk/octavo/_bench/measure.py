import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo._bench.prompts import Body
from octavo._client import Client, ServerError

Percentiles = dict[str, float]


@dataclass
class Timing:
    first_token: float
    whole: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass
class Result:
    max_concurrency: int | None
    request_rate: float | None
    completed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    time_to_first_token_ms: Percentiles
    time_per_output_token_ms: Percentiles
    latency_ms: Percentiles


async def time_request(client: Client, body: Body) -> Timing:
    start = time.perf_counter()
    first = None
    chunks = 0
    finished = False
    usage: dict[str, Any] = {}
    async for event in client.stream("/chat/completions" if "messages" in body else "/completions", body):
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            said = choice.get("text") or any(v for name, v in (choice.get("delta") or {}).items() if name != "role")
            chunks += bool(said)
            finished |= bool(choice.get("finish_reason"))
            if said or finished:
                first = first or time.perf_counter()
    if first is None or not finished:
        raise ServerError("the stream ended with no finish_reason")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    tokens = usage.get("prompt_tokens", 0), cached, usage.get("completion_tokens", chunks)
    return Timing(first - start, time.perf_counter() - start, *tokens)


def _percentiles(seconds: Sequence[float]) -> Percentiles:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99) if seconds}


async def measure(
    client: Client, bodies: Sequence[Body], concurrency: int | None, rate: float | None, on_done: Callable[[], object]
) -> Result:
    timings, errors = list[Timing](), Counter[str]()
    in_flight = asyncio.Semaphore(concurrency or len(bodies))
    gaps = random.Random(0)

    async def send(body: Body, delay: float) -> None:
        await asyncio.sleep(delay)
        async with in_flight:
            try:
                timings.append(await time_request(client, body))
            except ServerError as error:
                errors[str(error)] += 1
        on_done()

    arrivals = np.cumsum([0, *(gaps.expovariate(rate) if rate else 0 for _ in bodies[1:])]).tolist()
    if rate and arrivals[-1]:  # few draws would miss the rate by a good deal
        arrivals = [arrival * (len(bodies) - 1) / rate / arrivals[-1] for arrival in arrivals]
    start = time.perf_counter()
    await asyncio.gather(*map(send, bodies, arrivals))
    seconds, output_tokens = time.perf_counter() - start, sum(each.output_tokens for each in timings)
    per_token = [
        (each.whole - each.first_token) / (each.output_tokens - 1) for each in timings if each.output_tokens > 1
    ]
    return Result(
        max_concurrency=concurrency,
        request_rate=rate,
        completed=len(timings),
        errors=dict(errors),
        seconds=seconds,
        prompt_tokens=sum(each.prompt_tokens for each in timings),
        cached_tokens=sum(each.cached_tokens for each in timings),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        requests_per_second=len(timings) / seconds,
        time_to_first_token_ms=_percentiles([each.first_token for each in timings]),
        time_per_output_token_ms=_percentiles(per_token),
        latency_ms=_percentiles([each.whole for each in timings]),
    )
