"""`LLMEngine`: requests are added one by one, and their results are collected in steps."""

import asyncio
import os
from collections.abc import Iterable
from typing import Any

from octavo import _arguments
from octavo._llm import _Model, _wait_for
from octavo._timed_outputs import TimedOutputs
from octavo.lora.request import LoRARequest
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.processor import Prompt, RouteOptions
from octavo_api.requests.outputs import RequestOutput
from octavo_api.requests.sampling_params import SamplingParams


class _OpenRequests:
    """On the event loop. A stream is read once between two steps, so results do not pile up if the steps are slow."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self.streams: dict[str, TimedOutputs] = {}  # by request id, as are the rest
        self._reads: dict[str, asyncio.Task[None]] = {}
        self._results: dict[str, RequestOutput] = {}
        self._errors: dict[str, Exception] = {}
        self._changed = asyncio.Event()

    async def add(self, request_id: str, prompt: Prompt, params: SamplingParams, options: RouteOptions) -> None:
        request = await self._llm.prepare(await _arguments.with_images_laid_out(self._llm, prompt), params, options)
        if request_id in self.streams:
            raise ValueError(f"request_id: {request_id!r} is that of an unfinished request")
        self.streams[request_id] = TimedOutputs(self._llm, [(request_id, request)]).__enter__()
        self._reads[request_id] = asyncio.create_task(self._read(request_id))

    async def abort(self, request_ids: set[str]) -> None:
        for request_id in self.streams.keys() & request_ids:
            self._close(request_id)
        self._changed.set()

    async def take(self) -> list[RequestOutput]:
        while self.streams and not (self._results or self._errors):
            self._changed.clear()
            await self._changed.wait()
        if self._errors:  # the others' results stay for the next step
            request_id, error = self._errors.popitem()
            self._close(request_id)
            error.add_note(f"in request {request_id!r}")
            raise error
        results = list(self._results.values())
        self._results.clear()
        for result in results:
            if result.finished:
                self._close(result.request_id)
            else:
                self._reads[result.request_id] = asyncio.create_task(self._read(result.request_id))
        return results

    async def _read(self, request_id: str) -> None:
        try:
            while (item := await anext(self.streams[request_id])) is None:
                pass
            self._results[request_id] = item[1]
        except Exception as error:
            self._errors[request_id] = error
        self._changed.set()

    def _close(self, request_id: str) -> None:
        self._reads.pop(request_id).cancel()
        self.streams.pop(request_id).__exit__()
        self._results.pop(request_id, None)
        self._errors.pop(request_id, None)


class LLMEngine(_Model):
    """A model for scripts that have a loop of their own. Requests run from when they are added, between steps too."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        super().__init__(model, **flags)
        self._requests = _OpenRequests(self._llm)

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int | None = None,
    ) -> None:
        """Check a request and start it."""
        options = RouteOptions(adapter=self._adapters.find(lora_request))
        checked = _arguments.checked(params, priority=priority)
        _wait_for(self._requests.add(request_id, _arguments.plain_prompt(prompt), checked, options))

    def step(self) -> list[RequestOutput]:
        """Wait until a request has a new result, and return one for each that has. A request's failure is raised."""
        return _wait_for(self._requests.take())

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """End requests. They give no further result."""
        _wait_for(self._requests.abort(_arguments.id_set(request_ids)))

    def get_num_unfinished_requests(self) -> int:
        """Those whose last result `step` has yet to return."""
        return len(self._requests.streams)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests.streams)
