import asyncio
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from tqdm import tqdm

from octavo._bench import prompts, report
from octavo._bench.measure import Result, measure, time_request
from octavo._client import connect
from octavo._settings import BenchSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.resources import allow_many_connections

_DEFAULT_SWEEP = (1, 4, 16)


async def _sweep(settings: BenchSettings, results: list[Result]) -> None:
    first = next(source := prompts.bodies(settings))
    source = itertools.chain([first], source)
    rates: Sequence[float | None] = settings.request_rate or (None,)
    limits: Sequence[int | None] = settings.max_concurrency or ((None,) if settings.request_rate else _DEFAULT_SWEEP)
    if settings.num_prompts and settings.num_prompts < (most := max(limit or 0 for limit in limits)):
        raise StartupError(f"--num-prompts {settings.num_prompts} is too few for a --max-concurrency of {most}")
    async with connect(settings.url, settings.api_key) as client:
        model = {"model": settings.model_name or await client.first_model()}
        await time_request(client, prompts.warm_up_body(settings, first) | model)
        print(report.HEADER)
        for concurrency, rate in itertools.product(limits, rates):
            count = settings.num_prompts or max(32, 4 * (concurrency or 0))
            bodies = [body | model for body in itertools.islice(source, count)]
            name = report.load_name(concurrency, rate)
            with tqdm(total=count, desc=name, unit="request", leave=False, disable=None) as bar:
                results.append(result := await measure(client, bodies, concurrency, rate, bar.update))
            print(report.row(result), *(f"  {n} failed: {why}" for why, n in result.errors.items()), sep="\n")


def run(settings: BenchSettings) -> None:
    for path in filter(None, (settings.output_json, settings.plot)):
        if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
            raise StartupError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    allow_many_connections()
    results: list[Result] = []
    try:
        asyncio.run(_sweep(settings, results))
    finally:  # Ctrl-C keeps the loads that are done
        if results and settings.output_json:
            content = msgspec.json.encode({"url": settings.url, "results": results})
            Path(settings.output_json).write_bytes(msgspec.json.format(content) + b"\n")
        if results and settings.plot:
            report.plot(results, settings.model_name or settings.url, settings.plot)
    if not any(result.completed for result in results):
        raise StartupError("every request failed")
