"""From an image's file to the pixels that a person would see in it. The gateway and the worker read it alike."""

import io
import math
import re
from collections.abc import Callable

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 1 << 26
MAX_SIDE = 65_535  # as in JPEG; resizing takes memory by the side as well as by the pixel
# The budget of decoding counts work and not time, so that a file is taken or refused alike on every machine.
MAX_SCANNED_PIXELS = 32 * MAX_PIXELS  # each scan of a JPEG passes over all its pixels, and a photo has up to 18
MAX_JPEG_SEGMENTS = 1 << 14
MAX_READS = 1 << 19  # Pillow parses chunks, padding and run lengths in Python, with a read for each
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow reads dozens, and some by running other programs
_BACKGROUND = "white"  # behind what is transparent
_JPEG_START = b"\xff\xd8\xff"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # those that have a length, and the image's end
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"


class ImageError(ValueError):
    """Its message follows the image's name."""


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(f"has {width} x {height} pixels, and must have from 1 to {MAX_PIXELS}")
    if max(width, height) > MAX_SIDE:
        raise ImageError(f"has {width} x {height} pixels, and a side may have at most {MAX_SIDE}")


class _MeteredFile(io.BytesIO):
    def __init__(self, data: bytes, on_read: Callable[[], None] | None) -> None:
        super().__init__(data)
        self._on_read = on_read
        self._num_reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._num_reads += 1
        if self._num_reads > MAX_READS:
            raise ImageError(f"is in more than {MAX_READS} pieces, which take too long to decode")
        if self._on_read:
            self._on_read()
        return super().read(size)


def _count_scans(data: bytes) -> int:
    """Of a JPEG's first frame; 0 for any other file."""
    if not data.startswith(_JPEG_START):
        return 0
    num_scans = 0
    position = 0
    for _ in range(MAX_JPEG_SEGMENTS):
        marker = _JPEG_MARKER.search(data, position)
        if not marker or marker[0] == _END_OF_IMAGE:
            return num_scans
        num_scans += marker[0] == _START_OF_SCAN
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    raise ImageError(f"has more than {MAX_JPEG_SEGMENTS} segments, which take too long to decode")


def decode(data: bytes, on_read: Callable[[], None] | None = None) -> Image.Image:
    """Of an animation, the first frame. `on_read` is called as the file is consumed, and may raise to stop that."""
    try:
        num_scans = _count_scans(data)
        with Image.open(_MeteredFile(data, on_read), formats=FORMATS) as image:
            check_size(*image.size)
            most_scans = MAX_SCANNED_PIXELS // (image.width * image.height)
            if num_scans > most_scans:
                raise ImageError(f"has {num_scans} scans, and at its size the most is {most_scans}")
            return as_seen(image)
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is not a file of a format that Octavo reads: {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"has more than {MAX_PIXELS} pixels") from None
    except Exception as error:  # a damaged file makes a decoder raise anything
        raise ImageError(f"is damaged or cut off: {error}") from None


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, and in 8-bit RGB."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def largest_image() -> Image.Image:
    side = math.isqrt(MAX_PIXELS)
    return Image.new("RGB", (side, side), _BACKGROUND)
