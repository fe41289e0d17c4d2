"""A file of requests goes to a model of its own, or with `--url` to a running server."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial

from tqdm import tqdm

from octavo._batch import local
from octavo._batch.lines import Line, Reply, check_that_some_line_can_run, read_requests
from octavo._batch.remote import Feeder
from octavo._batch.results import Record, Results, open_results
from octavo._client import ServerError, connect
from octavo._local import LocalServer, submit
from octavo._settings import BatchSettings, RemoteBatchSettings
from octavo_api.errors import EngineUnavailableError, InvalidRequestError
from octavo_api.http.errors import describe
from octavo_api.service import keep_transformers_light
from octavo_runtime.errors import StartupError

Answer = Callable[[Line], Awaitable[Reply]]


async def answer_all(lines: list[Line], results: Results, answer: Answer, at_once: int) -> None:
    left = [line for line in lines if not results.is_settled(line)]
    shared = iter(left)
    writing = asyncio.Lock()

    async def work_through() -> None:
        for line in shared:
            reply = (400, describe(InvalidRequestError(None, line.problem))) if line.problem else await answer(line)
            async with writing:  # on a thread, since a full pipe blocks, and the loop carries the engines' heartbeats
                await asyncio.to_thread(results.add, line, *reply)
            bar.update()

    # With `disable=None`, it is drawn only on a terminal.
    with tqdm(total=len(lines), initial=len(lines) - len(left), desc="Answering", unit="request", disable=None) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(at_once, len(left))):
                    group.create_task(work_through())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _answer_here(settings: BatchSettings, lines: list[Line], results: Results) -> None:
    keep_transformers_light()
    server = LocalServer(settings)
    answer = partial(local.answer, server.llm, settings.served_model_name or [settings.model])
    at_once = 2 * settings.max_num_seqs * settings.data_parallel_size
    try:
        submit(answer_all(lines, results, answer, at_once)).result()
    finally:
        server.close()


async def _answer_there(settings: RemoteBatchSettings, lines: list[Line], results: Results) -> None:
    async with connect(settings.url, settings.api_key) as client:
        await answer_all(lines, results, Feeder(client, settings).answer, at_once=settings.max_concurrency)


def _totals(records: list[Record]) -> str:
    replies = [record["response"]["body"] for record in records if not record["error"]]
    usages = [reply.get("usage") or {} for reply in replies]
    prompt_tokens = sum(usage.get("prompt_tokens") or 0 for usage in usages)
    completion_tokens = sum(usage.get("completion_tokens") or 0 for usage in usages)  # null for an embedding
    cut_off = sum(any(each["finish_reason"] == "length" for each in reply.get("choices", ())) for reply in replies)
    return (
        f"{prompt_tokens} prompt tokens and {completion_tokens} completion tokens; "
        f"{cut_off} of {len(replies)} replies were cut off by max_tokens or the context"
    )


def run(settings: BatchSettings | RemoteBatchSettings) -> None:
    lines = read_requests(settings.input_file)
    check_that_some_line_can_run(lines, settings.input_file)
    results = open_results(settings.output_file, lines)
    skipped = sum(results.is_settled(line) and not line.problem for line in lines)
    try:
        if isinstance(settings, RemoteBatchSettings):
            asyncio.run(_answer_there(settings, lines, results))
        elif not all(map(results.is_settled, lines)):
            _answer_here(settings, lines, results)
        results.finish()
    except (EngineUnavailableError, OSError, ServerError) as error:
        raise StartupError(f"{error}{results.advice}") from None
    records = [results.records[line.id] for line in lines]
    errors = [record["error"] for record in records if record["error"]]
    if errors and len(errors) == len(lines):
        raise StartupError(f"every request failed; line {lines[0].number}: {errors[0]['message']}")
    answered = len(lines) - len(errors) - skipped
    earlier = f", {skipped} skipped as answered before," if skipped else ""
    print(f"{answered} answered{earlier} and {len(errors)} failed, in {settings.output_file}", file=sys.stderr)
    print(_totals(records), file=sys.stderr)
