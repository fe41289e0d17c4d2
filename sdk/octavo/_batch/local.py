"""Answers a batch's lines with a model of its own, through the gateway's handlers and with no HTTP."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec

from octavo._batch.lines import Line, Reply
from octavo_api.errors import EngineUnavailableError, OverloadedError, PoisonedRequestError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.call import Call
from octavo_api.http.errors import EXPECTED, describe, failure_of
from octavo_api.http.json_pieces import encode_in_pieces

log = logging.getLogger(__name__)


async def answer(llm: AsyncLLM, names: Sequence[str], line: Line) -> Reply:
    while True:
        try:
            reply = await line.route.handle(line.parsed(), Call(llm, names))
            return 200, msgspec.json.decode(b"".join([piece async for piece in encode_in_pieces(reply)]), type=dict)
        except OverloadedError:
            await asyncio.sleep(0.1)
        except Exception as error:
            if isinstance(error, EngineUnavailableError) and not isinstance(error, PoisonedRequestError):
                raise  # every other line would fail too
            if not isinstance(error, EXPECTED):
                log.exception("line %d failed", line.number)
            return failure_of(error).status, describe(error)
