"""`octavo run-batch`: a file of requests through the gateway's own code, with no HTTP."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from tqdm import tqdm

from octavo._batch_files import Line, Results, read_requests
from octavo._local import LocalServer, submit
from octavo._settings import BatchSettings
from octavo_api.dialects.openai.errors import describe
from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.schemas import ChatBody, CompletionBody
from octavo_api.errors import EngineUnavailableError, InvalidRequestError, OverloadedError, PoisonedRequestError
from octavo_api.service import keep_transformers_light
from octavo_runtime.errors import StartupError


async def _generate(generation: Generation, line: Line) -> dict[str, Any]:
    if line.problem:
        raise InvalidRequestError(None, line.problem)
    body = line.request.get("body")
    fields = body | {"stream": False} if isinstance(body, dict) else body
    try:
        parsed = (ChatBody if "chat" in line.request["url"] else CompletionBody).model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None
    while True:
        try:
            return await (await generation.reply(parsed)).whole()
        except OverloadedError:
            await asyncio.sleep(0.1)


async def _work_through(lines: Iterator[Line], generation: Generation, results: Results, bar: Any) -> None:
    for line in lines:
        try:
            results.add(line, 200, await _generate(generation, line))
        except (InvalidRequestError, PoisonedRequestError, RequestValidationError) as error:
            body = describe(error)
            results.add(line, body["error"]["code"], body)
        bar.update()


async def _run_all(lines: list[Line], at_once: int, generation: Generation, results: Results, bar: Any) -> None:
    shared = iter(lines)
    await asyncio.gather(*(_work_through(shared, generation, results, bar) for _ in range(at_once)))


def run(settings: BatchSettings) -> None:
    lines, results = read_requests(settings.input_file), Results(settings.output_file)
    left = [line for line in lines if not results.is_settled(line)]
    logging.getLogger("octavo_api.dialects").setLevel(logging.WARNING)  # a line for each request would bury the bar
    if left:
        keep_transformers_light()
        server = LocalServer(settings)
        generation = Generation(server.llm, settings.served_model_name or [settings.model])
        at_once = 2 * settings.max_num_seqs * settings.data_parallel_size
        try:
            with tqdm(total=len(lines), initial=len(lines) - len(left), desc="Answering", unit="request") as bar:
                submit(_run_all(left, at_once, generation, results, bar)).result()
        except (EngineUnavailableError, OSError) as error:
            raise StartupError(f"{error}; run the same command again to go on") from None
        finally:
            server.close()
    results.put_in_order(lines)
    failed = sum(bool(results.records[line.id]["error"]) for line in lines)
    print(f"{len(lines) - failed} answered and {failed} failed, in {settings.output_file}", file=sys.stderr)
