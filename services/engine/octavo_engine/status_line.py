"""A line in the log now and then, for as long as the engine has work."""

import asyncio
import logging
import os
import time
from typing import NamedTuple, NoReturn

from octavo_engine.metrics import EngineMetrics
from octavo_runtime.process import REPLICA_VARIABLE

log = logging.getLogger(__name__)

_TEXT = (
    "status of %(name)s: %(running)d running, %(waiting)d waiting, KV cache %(kv_cache_percent).0f%% used; "
    "%(prompt_tokens_per_second).0f prompt and %(generated_tokens_per_second).0f generated tokens/s, "
    "%(step_ms).1f ms a step, %(cache_hit_percent).0f%% cache hits, "
    "%(preemptions)d preemptions, %(evictions)d evictions"
)


class _Counts(NamedTuple):
    seconds: float
    steps: float
    step_seconds: float
    computed: float
    generated: float
    cache_queries: float
    cache_hits: float
    preemptions: float
    evictions: float


def _counts(metrics: EngineMetrics) -> _Counts:
    return _Counts(
        seconds=time.monotonic(),
        steps=metrics.step_time.count,
        step_seconds=metrics.step_time.sum,
        computed=metrics.step_tokens.sum,
        generated=metrics.generated_tokens,
        cache_queries=metrics.totals.prefix_cache_queries,
        cache_hits=metrics.totals.prefix_cache_hits,
        preemptions=metrics.totals.preemptions,
        evictions=metrics.evictions.count,
    )


async def log_status(metrics: EngineMetrics, interval: float) -> NoReturn:
    replica, _, num_replicas = os.environ.get(REPLICA_VARIABLE, "0/1").partition("/")
    which = "" if num_replicas == "1" else f", replica {replica}"
    last = _counts(metrics)
    while True:
        await asyncio.sleep(interval)
        now, load = _counts(metrics), metrics.load()
        since = _Counts(*(new - old for new, old in zip(now, last, strict=True)))
        last = now
        if not (since.steps or load.running or load.waiting):
            continue
        fields = {
            "model": metrics.model_name,
            "running": load.running,
            "waiting": load.waiting,
            "kv_cache_percent": round(100 * load.usage, 1),
            "prompt_tokens_per_second": round((since.computed - since.generated) / since.seconds, 1),
            "generated_tokens_per_second": round(since.generated / since.seconds, 1),
            "step_ms": round(1000 * since.step_seconds / (since.steps or 1), 2),
            "cache_hit_percent": round(100 * since.cache_hits / (since.cache_queries or 1), 1),
            "preemptions": since.preemptions,
            "evictions": since.evictions,
        }
        log.info(_TEXT, fields | {"name": metrics.model_name + which}, extra=fields)
