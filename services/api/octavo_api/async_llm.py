import asyncio
from collections.abc import AsyncGenerator, Sequence

from octavo_api.choice import Choice
from octavo_api.engine_client import EngineClient
from octavo_api.errors import EngineUnavailableError
from octavo_api.outputs import RequestOutput
from octavo_api.processor import PreparedRequest, Processor, Prompt
from octavo_api.sampling_params import RequestOutputKind, SamplingParams
from octavo_proto import engine_pb2 as pb


class AsyncLLM:
    """Tokenizes requests, submits them to the engine and streams their results. It lives on one event loop."""

    def __init__(self, processor: Processor, engine: EngineClient) -> None:
        self.processor = processor
        self._engine = engine
        self._active: dict[Choice, str] = {}  # with its request's id, which callers may reuse

    @property
    def is_ready(self) -> bool:
        return self._engine.replica is not None

    def replica(self) -> pb.Replica:
        if self._engine.replica is None:
            raise EngineUnavailableError("no engine is ready: the model is still loading, or a process has died")
        return self._engine.replica

    async def prepare(self, prompt: Prompt, params: SamplingParams, field: str = "prompt") -> PreparedRequest:
        """Tokenize and check a request, so that its errors come before any output."""
        return await self.processor.prepare(prompt, params, self.replica(), field)

    def abort(self, request_id: str) -> None:
        for choice in [choice for choice, owner in self._active.items() if owner == request_id]:
            if not choice.finish_reason:
                self._engine.abort(choice)
                choice.finish("abort")

    async def stream(
        self, requests: Sequence[tuple[str, PreparedRequest]]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run requests, given with their ids, and yield their outputs with their places in `requests`.

        Tokens that arrive while the reader is busy join the next output. Closing the generator aborts what is left.
        """
        self.replica()
        queue = _NewsQueue()
        groups = [
            self._start(place, request_id, request, queue) for place, (request_id, request) in enumerate(requests)
        ]
        unfinished = len(groups)
        try:
            while unfinished:
                place = await queue.get()
                if output := _read(*requests[place], groups[place]):
                    unfinished -= output.finished
                    yield place, output
        finally:
            for choices in groups:
                for choice in choices:
                    self._engine.abort(choice)
                    del self._active[choice]

    def _start(self, place: int, request_id: str, request: PreparedRequest, queue: "_NewsQueue") -> list[Choice]:
        choices = [
            Choice(index, message, request.params, self.processor.tokenizer, lambda: queue.put(place))
            for index, message in enumerate(request.choices)
        ]
        self._active |= dict.fromkeys(choices, request_id)
        self._engine.submit(choices)
        return choices


class _NewsQueue:
    """The requests that have something to read, each at most once."""

    def __init__(self) -> None:
        self._places: dict[int, None] = {}
        self._not_empty = asyncio.Event()

    def put(self, place: int) -> None:
        self._places[place] = None
        self._not_empty.set()

    async def get(self) -> int:
        while not self._places:
            self._not_empty.clear()
            await self._not_empty.wait()
        place = next(iter(self._places))
        del self._places[place]
        return place


def _read(request_id: str, request: PreparedRequest, choices: list[Choice]) -> RequestOutput | None:
    finished = True
    for choice in choices:
        if choice.error:
            raise choice.error
        finished = finished and choice.finish_reason is not None
    kind = request.params.output_kind
    if kind is RequestOutputKind.FINAL_ONLY and not finished:
        return None
    only_new = kind is RequestOutputKind.DELTA
    outputs = [choice.read(only_new) for choice in choices if choice.has_news or not only_new]
    return RequestOutput(
        request_id, request.prompt, request.prompt_tokens, None, outputs, finished, choices[0].cached_tokens
    )
