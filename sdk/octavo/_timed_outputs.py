"""A stream whose results have `metrics`. Replies over HTTP show none, so the gateway's own streams skip the work."""

import time
from collections.abc import Sequence

from octavo_api.fleet.job import Job
from octavo_api.generation.async_llm import AsyncLLM, Outputs
from octavo_api.requests.outputs import RequestOutput, RequestStateStats
from octavo_api.requests.prepared import PreparedRequest


class _TraceWithoutSpans:
    """An engine says how long a prompt took only to a gateway that has a traced call."""

    def note_move(self, job: Job, reason: str) -> None: ...

    def note_end(self, job: Job) -> None: ...


class TimedOutputs(Outputs):
    def __init__(self, llm: AsyncLLM, requests: Sequence[tuple[str, PreparedRequest]]) -> None:
        super().__init__(llm, requests, tenant="", trace=_TraceWithoutSpans())
        self._wall_clock_offset = time.time() - time.monotonic()

    def _read(self, place: int) -> RequestOutput | None:
        jobs = self._jobs_by_place[place]  # which a request's last read removes
        if output := super()._read(place):
            output.metrics = self._stats(jobs)
        return output

    def _stats(self, jobs: list[Job]) -> RequestStateStats:
        arrived = jobs[0].choice.prepared.arrived
        stats = RequestStateStats(arrival_time=arrived + self._wall_clock_offset, queued_ts=arrived)
        if begun := [job for job in jobs if job.choice.first_token_time]:
            first = min(begun, key=lambda job: job.choice.first_token_time)
            stats.num_generation_tokens = sum(len(job.choice.tokens) for job in begun)
            stats.first_token_ts = first.choice.first_token_time
            stats.first_token_latency = stats.first_token_ts - arrived
            stats.scheduled_ts = max(stats.first_token_ts - (first.prompt_seconds or 0), arrived)
            stats.last_token_ts = max(job.last_token_time for job in begun)
        return stats
