"""`octavo run-batch`: a file of requests through the gateway's own code, with no HTTP."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from tqdm import tqdm

from octavo._batch_files import Line, Results, read_requests
from octavo._local import LocalServer, submit
from octavo._settings import BatchSettings
from octavo_api.dialects.openai.errors import EXPECTED, describe, status_of
from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.schemas import ChatBody, CompletionBody
from octavo_api.dialects.retrieval.replies import Retrieval
from octavo_api.dialects.retrieval.schemas import CohereRerankBody, EmbeddingBody, RerankBody, RetrievalBody, ScoreBody
from octavo_api.errors import EngineUnavailableError, InvalidRequestError, OverloadedError, PoisonedRequestError
from octavo_api.service import keep_transformers_light
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

Body = ChatBody | CompletionBody | RetrievalBody
Answer = Callable[[Body], Awaitable[dict[str, Any]]]

_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/rerank": RerankBody,
    "/v1/score": ScoreBody,
    "/v2/rerank": CohereRerankBody,
}


def _parsed(line: Line) -> Body:
    if line.problem:
        raise InvalidRequestError(None, line.problem)
    body = line.request.get("body")
    fields = body | {"stream": False} if isinstance(body, dict) else body
    try:
        return _BODIES[line.route].model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None


def _check_that_some_line_can_run(lines: list[Line], path: str) -> None:
    """So that a file of the wrong kind does not wait for the model to load."""
    causes = []
    for line in lines:
        try:
            _parsed(line)
        except (InvalidRequestError, RequestValidationError) as error:
            causes.append(describe(error)["error"]["message"])
        else:
            return
    if lines:
        hint = "" if lines[0].request else "; each request must be a JSON object on one line"
        raise StartupError(f"no line of {path} is a valid request; line {lines[0].number}: {causes[0]}{hint}")


async def _answer(generation: Generation, retrieval: Retrieval, body: Body) -> dict[str, Any]:
    while True:
        try:
            if not isinstance(body, RetrievalBody):
                return await (await generation.reply(body)).whole()
            reply = await retrieval.reply(body)
            return {name: list(value) if isinstance(value, Iterator) else value for name, value in reply.items()}
        except OverloadedError:
            await asyncio.sleep(0.1)


def _ends_the_run(error: Exception) -> bool:
    """Whether every other line would fail too."""
    return isinstance(error, EngineUnavailableError) and not isinstance(error, PoisonedRequestError)


async def _work_through(lines: Iterator[Line], answer: Answer, results: Results, bar: Any) -> None:
    for line in lines:
        try:
            reply = await answer(_parsed(line))
        except Exception as error:
            if _ends_the_run(error):
                raise
            if not isinstance(error, EXPECTED):
                log.exception("line %d failed", line.number)
            results.add(line, status_of(error), describe(error))
        else:
            results.add(line, 200, reply)
        bar.update()


async def _run_all(lines: list[Line], at_once: int, answer: Answer, results: Results, bar: Any) -> None:
    shared = iter(lines)
    await asyncio.gather(*(_work_through(shared, answer, results, bar) for _ in range(at_once)))


def run(settings: BatchSettings) -> None:
    lines = read_requests(settings.input_file)
    _check_that_some_line_can_run(lines, settings.input_file)
    results = Results(settings.output_file)
    left = [line for line in lines if not results.is_settled(line)]
    skipped = sum(results.is_settled(line) and not line.problem for line in lines)
    if left:
        keep_transformers_light()
        server = LocalServer(settings)
        names = settings.served_model_name or [settings.model]
        answer = partial(_answer, Generation(server.llm, names), Retrieval(server.llm, names))
        at_once = 2 * settings.max_num_seqs * settings.data_parallel_size
        try:
            done = len(lines) - len(left)
            # With `disable=None`, it is drawn only on a terminal.
            with tqdm(total=len(lines), initial=done, desc="Answering", unit="request", disable=None) as bar:
                submit(_run_all(left, at_once, answer, results, bar)).result()
        except (EngineUnavailableError, OSError) as error:
            raise StartupError(f"{error}; run the same command again to go on") from None
        finally:
            server.close()
    results.put_in_order(lines)
    errors = [found for line in lines if (found := results.records[line.id]["error"])]
    if errors and len(errors) == len(lines):
        raise StartupError(f"every request failed; line {lines[0].number}: {errors[0]['message']}")
    answered = len(lines) - len(errors) - skipped
    earlier = f", {skipped} skipped as answered before," if skipped else ""
    print(f"{answered} answered{earlier} and {len(errors)} failed, in {settings.output_file}", file=sys.stderr)
