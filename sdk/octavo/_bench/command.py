"""A sweep of loads, and what is kept of it."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence

from tqdm import tqdm

from octavo._bench import files, measure, prompts, report, speculation
from octavo._bench.measure import Result
from octavo._client import STREAMED, connect
from octavo._settings import BenchSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.resources import allow_many_connections

_DEFAULT_SWEEP = (1, 4, 16)


def _loads(settings: BenchSettings) -> list[tuple[int | None, float, int]]:
    """The concurrency, the rate and the number of requests of each."""
    limits: Sequence[int | None] = settings.max_concurrency or ((None,) if settings.request_rate else _DEFAULT_SWEEP)
    count = settings.num_prompts and math.ceil(settings.num_prompts / settings.random_batch_size)
    if count and count < (most := max(limit or 0 for limit in limits)):
        raise StartupError(f"--num-prompts {settings.num_prompts} is too few for a --max-concurrency of {most}")
    loads = itertools.product(limits, settings.request_rate or [math.inf])
    return [(limit, rate, count or max(32, 4 * (limit or 0))) for limit, rate in loads]


def _conditions(settings: BenchSettings, model: str, route: str, limit: int | None, rate: float, count: int) -> Result:
    backends = [name for name, each in prompts.ROUTES.items() if each == route]
    backend = settings.backend or backends[0]
    return dict(pair.split("=", 1) for pair in settings.metadata) | {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": settings.label,
        "model_id": model,
        "tokenizer_id": None,  # the server counts the tokens
        "num_prompts": count * settings.random_batch_size,
        "request_rate": rate if math.isfinite(rate) else "inf",
        "burstiness": settings.burstiness if math.isfinite(settings.burstiness) else "inf",
        "max_concurrency": limit,
    }


async def _sweep(settings: BenchSettings, results: list[Result]) -> None:
    loads = _loads(settings)
    source = prompts.Source(settings)
    async with connect(settings.url, settings.api_key) as client:
        model, route = await client.find_model(settings.model_name, source.routes)
        if route in STREAMED and settings.random_batch_size > 1:
            raise StartupError(f"--random-batch-size is for embedders and rerankers, and {model} generates")
        await client.timed(*source.warm_up(model, route))
        print(f"{model} at {client.url}{route}", report.header(route in STREAMED), sep="\n", flush=True)
        for limit, rate, count in loads:
            result = _conditions(settings, model, route, limit, rate, count)
            requests = source.take(count, model, route)
            times = measure.arrivals(count, rate, settings.burstiness)
            counters = await client.metrics()
            with tqdm(total=count, desc=report.load_name(result), unit="request", leave=False, disable=None) as bar:
                timings = await measure.send_all(client, requests, times, limit or count, bar.update)
            result |= measure.summary(timings, route in STREAMED, settings.metric_percentiles, settings.objectives)
            result |= speculation.summary(counters, await client.metrics())
            results.append(result | measure.by_request(timings, settings.save_detailed))
            print(report.row(result), flush=True)


def _keep(results: list[Result], earlier: list[Result], settings: BenchSettings) -> None:
    if results:
        files.save(results, settings)
    if settings.plot:
        from octavo._bench import plot  # matplotlib is slow to import

        plot.draw(earlier + results, settings.plot)


def run(settings: BenchSettings) -> None:
    results: list[Result] = []
    try:
        earlier = files.read_all(settings.compare)
        files.check_writable(settings)
        if settings.plot_only:
            _keep(results, earlier, settings)
            return
        allow_many_connections()
        try:
            asyncio.run(_sweep(settings, results))
        finally:  # Ctrl-C keeps the loads that are done
            if results:
                _keep(results, earlier, settings)
    except OSError as error:
        raise StartupError(f"cannot write the results: {error}") from None
    if not any(result["completed"] for result in results):
        raise StartupError("every request failed")
