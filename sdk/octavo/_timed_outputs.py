"""A stream whose results have `metrics`. A reply over HTTP has them only at its end, so its stream skips the work."""

import time
from collections.abc import Sequence

from octavo_api.fleet.job import Job
from octavo_api.generation.async_llm import AsyncLLM, Outputs
from octavo_api.requests.outputs import RequestOutput, RequestStateStats
from octavo_api.requests.prepared import PreparedRequest


class TimedOutputs(Outputs):
    def __init__(self, llm: AsyncLLM, requests: Sequence[tuple[str, PreparedRequest]]) -> None:
        super().__init__(llm, requests, tenant="", trace=None)
        self._wall_clock_offset = time.time() - time.monotonic()

    def _read(self, place: int) -> RequestOutput | None:
        jobs = self._jobs_by_place[place]  # which a request's last read removes
        if output := super()._read(place):
            output.metrics = self._stats(jobs)
        return output

    def _stats(self, jobs: list[Job]) -> RequestStateStats:
        arrived = jobs[0].choice.prepared.arrived
        stats = RequestStateStats(arrival_time=arrived + self._wall_clock_offset, queued_ts=arrived)
        if begun := [job.timeline for job in jobs if job.timeline.first_token]:
            first = min(begun, key=lambda timeline: timeline.first_token)
            stats.num_generation_tokens = sum(len(job.choice.tokens) for job in jobs)
            stats.scheduled_ts = first.scheduled
            stats.first_token_ts = first.first_token
            stats.first_token_latency = first.first_token - arrived
            stats.last_token_ts = max(timeline.last_token for timeline in begun)
        stats.num_preemptions = sum(job.timeline.preemptions for job in jobs)
        return stats
