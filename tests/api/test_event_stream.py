import asyncio
import json

import pytest

from octavo_api.dialects.openai.writer import ChatWriter
from octavo_api.errors import InvalidRequestError
from octavo_api.http import streaming
from octavo_api.http.streaming import KEEP_ALIVE, EventStream


@pytest.mark.parametrize("slow", [False, True])
def test_headers_wait_for_the_first_event_but_not_for_long(slow):
    sent, headers_sent = [], asyncio.Event()

    async def send(message):
        sent.append(message.get("body", "headers"))
        headers_sent.set()

    async def chunks():
        yield b""
        await (asyncio.wait_for(headers_sent.wait(), 30) if slow else asyncio.sleep(0.001))
        assert bool(sent) == slow
        yield b"event"

    asyncio.run(EventStream(chunks(), {}, ending=lambda error: b"data: [DONE]\n\n")({}, None, send))
    assert sent == ["headers", b"event", b"data: [DONE]\n\n"]


@pytest.fixture
def impatient(monkeypatch):
    for name in ("_HEADER_SECONDS", "_VERDICT_SECONDS", "_QUIET_SECONDS"):
        monkeypatch.setattr(streaming, name, 0.001)


def sent_by(chunks):
    """`chunks` is given the list of what has been sent so far."""
    sent = []

    async def send(message):
        sent.append(message.get("body", "headers"))

    stream = EventStream(
        chunks(sent), {}, ending=lambda error: b"error" if error else b"end", opening=lambda: b"hi\n\n"
    )
    asyncio.run(asyncio.wait_for(stream({}, None, send), 30))
    return sent


@pytest.mark.usefixtures("impatient")
def test_a_long_wait_for_a_verdict_opens_the_stream_and_a_late_error_is_an_event():
    async def chunks(sent):
        while KEEP_ALIVE not in sent:
            await asyncio.sleep(0.001)
        raise InvalidRequestError("grammar", "it is wrong")
        yield

    sent = sent_by(chunks)
    assert [*sent[:3], sent[-1]] == ["headers", b"hi\n\n", KEEP_ALIVE, b"error"]


@pytest.mark.usefixtures("impatient")
def test_no_comment_comes_within_an_event():
    async def chunks(sent):
        yield b"data: a"
        await asyncio.sleep(0.05)
        yield b"b\n\n"
        while KEEP_ALIVE not in sent:
            await asyncio.sleep(0.001)

    assert sent_by(chunks)[:4] == ["headers", b"data: a", b"b\n\n", KEEP_ALIVE]


def test_a_bug_within_a_stream_is_its_last_event_and_only_the_log_has_its_words(caplog):
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    async def chunks():
        yield b"data: a\n\n"
        raise OSError("/some/path")

    asyncio.run(EventStream(chunks(), {}, ending=ChatWriter.ending)({}, None, send))
    error = json.loads(sent[-1].removeprefix(b"data: ").removesuffix(b"data: [DONE]\n\n"))["error"]
    assert (error["code"], error["message"]) == (500, "internal error; the gateway's log has the cause")
    assert "/some/path" in caplog.text
