"""From what a request gives for an image to the bytes of its file."""

import asyncio
import base64
import binascii
import io
from collections.abc import Callable, Collection

import aiohttp
import numpy as np
from PIL import Image
from yarl import URL

from octavo_runtime.errors import first_line
from octavo_runtime.images import ImageError, as_seen, check_size

FETCH_SECONDS = 30  # for all of a request's URLs
MAX_REDIRECTS = 5
_MAX_URL_CHARACTERS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_CHUNK_BYTES = 1 << 16


def is_remote(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() != "data:"


def file_of(source: object) -> bytes:
    """For a source that is not remote. Only Python callers can give anything but a string."""
    if isinstance(source, bytes):
        return source
    if isinstance(source, str):
        return _from_data_url(source)
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
    if not isinstance(image, Image.Image):
        raise ImageError(f"must be a URL, a file's bytes, a PIL image or an array, not {type(source).__name__}")
    check_size(*image.size)
    file = io.BytesIO()
    as_seen(image).save(file, format="PNG", compress_level=1)
    return file.getvalue()


def _from_data_url(url: str) -> bytes:
    """The declared type is ignored, since clients often call every image a JPEG."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("must be a data URL of the form data:image/png;base64,...")
    try:
        # Quoted-printable has a URL's escapes with another sign. `unquote_to_bytes` takes seconds for millions of them.
        plain = binascii.a2b_qp(payload.encode("ascii").replace(b"=", b"=3D").replace(b"%", b"="))
        return base64.urlsafe_b64decode(plain + b"==")  # which takes both alphabets, line breaks and lost padding
    except (binascii.Error, UnicodeEncodeError):
        raise ImageError("is not valid base64") from None


class Fetcher:
    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed_hosts = allowed_hosts

    async def fetch(self, address: str, deadline: float, count: Callable[[int], None]) -> bytes:
        """`count` is told of each piece as it comes, and may refuse it. `deadline` is by the event loop's clock."""
        try:
            url = self._checked(URL(address) if len(address) <= _MAX_URL_CHARACTERS else URL())
            async with asyncio.timeout_at(deadline):
                return await self._follow(url, count)
        except TimeoutError:
            raise ImageError(f"was not fetched within the {FETCH_SECONDS} s that a request's URLs may take") from None
        except aiohttp.ClientError as error:
            raise ImageError(f"could not be fetched: {first_line(error)}") from None

    async def _follow(self, url: URL, count: Callable[[int], None]) -> bytes:
        headers = {"accept": "image/*", "accept-encoding": "identity"}
        async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS:
                        return await _body_of(reply, count)
                    url = self._checked(url.join(URL(reply.headers.get("location", ""))))
        raise ImageError(f"could not be fetched: it redirects more than {MAX_REDIRECTS} times")

    def _checked(self, url: URL) -> URL:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ImageError("must have a data:, http: or https: URL; Octavo reads no local file")
        if not self._allowed_hosts:
            raise ImageError("cannot be fetched, since the server has no --allowed-media-domains: send a data: URL")
        if url.raw_host not in self._allowed_hosts:
            raise ImageError(f"is at {url.raw_host[:256]}, which is not one of --allowed-media-domains")
        return url


async def _body_of(reply: aiohttp.ClientResponse, count: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise ImageError(f"could not be fetched: the status was {reply.status}")
    pieces = []
    async for piece in reply.content.iter_chunked(_CHUNK_BYTES):
        count(len(piece))
        pieces.append(piece)
    return b"".join(pieces)
