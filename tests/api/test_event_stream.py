import asyncio

import pytest

from octavo_api.http.streaming import EventStream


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
