"""What the log and the client are told of a request that has ended."""

import logging
import time

from pydantic import BaseModel

from octavo_api.fleet.timeline import Summary

log = logging.getLogger("octavo_api.requests")

_LINE = (
    "%(outcome)s: %(prompt_tokens)d tokens in, %(completion_tokens)d out, %(seconds).2f s "
    "queue=%(queue_seconds).3fs prompt=%(prompt_seconds).3fs decode=%(decode_seconds).3fs "
    "preempted=%(preempted_seconds).3fs preemptions=%(preemptions)d moves=%(moves)d cached_tokens=%(cached_tokens)d "
    "finish_reason=%(finish_reason)s model=%(model)s"
)


class RequestMetrics(BaseModel):
    """The first five are vLLM's. A time is null if the request did not get that far."""

    queue_time_ms: float | None
    time_to_first_token_ms: float | None  # as in vLLM, from its first step
    generation_time_ms: float | None
    mean_itl_ms: float | None
    tokens_per_second: float | None
    preempted_time_ms: float
    preemptions: int
    moves: int
    cached_tokens: int
    finish_reason: str


def request_metrics(summary: Summary, cached_tokens: int) -> RequestMetrics:
    ms = {phase: round(1000 * seconds, 3) for phase, seconds in summary.seconds().items()}
    tokens = summary.last_tokens
    inference_ms = ms.get("prompt", 0) + ms.get("decode", 0)
    return RequestMetrics(
        queue_time_ms=ms.get("queue"),
        time_to_first_token_ms=ms.get("prompt"),
        generation_time_ms=ms.get("decode"),
        mean_itl_ms=round(ms["decode"] / (tokens - 1), 3) if tokens > 1 else None,
        tokens_per_second=round(1000 * tokens / inference_ms, 3) if tokens and inference_ms else None,
        preempted_time_ms=round(1000 * summary.last.preempted_seconds, 3),
        preemptions=summary.preemptions,
        moves=summary.moves,
        cached_tokens=cached_tokens,
        finish_reason=summary.finish_reason,
    )


def log_request(summary: Summary, arrived: float, **fields: object) -> None:
    """`fields` are the rest of those in the line, and any more for JSON."""
    if not log.isEnabledFor(logging.INFO):
        return
    seconds = summary.seconds()
    fields |= {
        "seconds": round(time.monotonic() - arrived, 4),
        **{f"{phase}_seconds": round(seconds.get(phase, 0), 4) for phase in ("queue", "prompt", "decode")},
        "preempted_seconds": round(summary.last.preempted_seconds, 4),
        "preemptions": summary.preemptions,
        "moves": summary.moves,
        "finish_reason": summary.finish_reason,
    }
    log.info(_LINE, fields, extra=fields)
