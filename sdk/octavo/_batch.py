"""`octavo run-batch`: a file of requests through the gateway's own code, with no HTTP."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from octavo._batch_files import ROUTES, Line, Results, read_requests
from octavo._local import LocalServer, submit
from octavo._settings import BatchSettings
from octavo_api.errors import EngineUnavailableError, InvalidRequestError, OverloadedError, PoisonedRequestError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.call import Call
from octavo_api.http.errors import EXPECTED, describe, failure_of
from octavo_api.http.json_pieces import encode_in_pieces
from octavo_api.service import keep_transformers_light
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

Answer = Callable[[BaseModel], Awaitable[dict[str, Any]]]

_HANDLERS = {route.body: route.handle for route in ROUTES}


def _parsed(line: Line) -> BaseModel:
    if line.problem:
        raise InvalidRequestError(None, line.problem)
    body = line.request.get("body")
    fields = body | {"stream": False} if isinstance(body, dict) else body
    try:
        return line.route.body.model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None


def _check_that_some_line_can_run(lines: list[Line], path: str) -> None:
    """So that a file of the wrong kind does not wait for the model to load."""
    causes = []
    for line in lines:
        try:
            _parsed(line)
        except (InvalidRequestError, RequestValidationError) as error:
            causes.append(failure_of(error).message)
        else:
            return
    if lines:
        hint = "" if lines[0].request else "; each request must be a JSON object on one line"
        raise StartupError(f"no line of {path} is a valid request; line {lines[0].number}: {causes[0]}{hint}")


async def _answer(llm: AsyncLLM, names: Sequence[str], body: BaseModel) -> dict[str, Any]:
    while True:
        try:
            reply = await _HANDLERS[type(body)](body, Call(llm, names))
        except OverloadedError:
            await asyncio.sleep(0.1)
        else:
            return msgspec.json.decode(b"".join([piece async for piece in encode_in_pieces(reply)]), type=dict)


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
            results.add(line, failure_of(error).status, describe(error))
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
        answer = partial(_answer, server.llm, settings.served_model_name or [settings.model])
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
