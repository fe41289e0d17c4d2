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


async def _sweep(settings: BenchSettings) -> tuple[str, list[Result]]:
    source, results = prompts.bodies(settings), []
    rates: Sequence[float | None] = settings.request_rate or (None,)
    limits: Sequence[int | None] = settings.max_concurrency or ((None,) if settings.request_rate else _DEFAULT_SWEEP)
    async with connect(settings.url, settings.api_key) as client:
        model = settings.model_name or await client.first_model()
        await time_request(client, next(source) | {"model": model})  # to warm up, and to fail early
        print(report.HEADER)
        for concurrency, rate in itertools.product(limits, rates):
            bodies = [body | {"model": model} for body in itertools.islice(source, settings.num_prompts)]
            with tqdm(total=len(bodies), desc=report.load_name(concurrency, rate), unit="request", leave=False) as bar:
                results.append(await measure(client, bodies, concurrency, rate, bar.update))
            print(report.row(results[-1]), *(f"  {n} failed: {why}" for why, n in results[-1].errors.items()), sep="\n")
    return model, results


def run(settings: BenchSettings) -> None:
    for path in filter(None, (settings.output_json, settings.plot)):
        if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
            raise StartupError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    allow_many_connections()
    model, results = asyncio.run(_sweep(settings))
    if settings.output_json:
        content = msgspec.json.encode({"url": settings.url, "model": model, "results": results})
        Path(settings.output_json).write_bytes(msgspec.json.format(content) + b"\n")
    if settings.plot:
        report.plot(results, model, settings.plot)
