"""Encoding replies. In one, an iterator stands for a list whose items are made only as they are encoded."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import msgspec

from octavo_api.loop_budget import yield_if_busy

_PIECE_BYTES = 64 << 10
_SLICE_ITEMS = 8192  # of a list of numbers
_SLICE_BYTES = 3 << 14  # base64 pads all but a multiple of 3

encode = msgspec.json.Encoder(enc_hook=list).encode


async def encode_in_pieces(content: object) -> AsyncGenerator[bytes, None]:
    """`encode` in pieces, for content of any size. It also takes an async iterator, whose items may be large."""
    piece = bytearray()
    num_sent = 0
    async for part in _parts(content):
        piece += part
        if len(piece) >= _PIECE_BYTES:
            num_sent += len(piece)
            yield bytes(piece)
            piece.clear()
            await yield_if_busy(size=num_sent)
    yield bytes(piece)


async def _parts(value: Any) -> AsyncIterator[bytes]:
    if isinstance(value, dict) and value:
        opening = b"{"
        for name, item in value.items():
            yield opening + encode(name) + b":"
            async for part in _parts(item):
                yield part
            opening = b","
        yield b"}"
    elif isinstance(value, AsyncIterator):
        yield b"["
        separator = b""
        async for item in value:
            yield separator
            async for part in _parts(item):
                yield part
            separator = b","
        yield b"]"
    elif isinstance(value, Iterator):
        for part in _as_array(map(encode, value)):
            yield part
    elif isinstance(value, list) and len(value) > _SLICE_ITEMS:
        slices = (value[start : start + _SLICE_ITEMS] for start in range(0, len(value), _SLICE_ITEMS))
        for part in _as_array(encode(items)[1:-1] for items in slices):
            yield part
    elif isinstance(value, bytes):
        yield b'"'
        for start in range(0, len(value), _SLICE_BYTES):
            yield encode(value[start : start + _SLICE_BYTES])[1:-1]
        yield b'"'
    else:
        yield encode(value)


def _as_array(encoded_items: Iterator[bytes]) -> Iterator[bytes]:
    part = bytearray(b"[")
    separator = b""
    for item in encoded_items:
        part += separator
        part += item
        separator = b","
        if len(part) >= _PIECE_BYTES:
            yield bytes(part)
            part.clear()
    yield bytes(part) + b"]"
