"""Photos as people have them, and the tokens that stand for them."""

import asyncio
import base64
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image

from octavo_api.errors import InvalidRequestError
from octavo_api.images import sources
from octavo_api.images.reader import ImageReader
from octavo_api.settings import TextSettings
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.images import ImageError, decode
from octavo_runtime.model_files import ModelFiles
from tests.support.pictures import drawings, file_of, noise, with_repeated_scans
from tests.support.servers import SMOL_VLM

UPRIGHT = drawings()[1]


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    return file_of(UPRIGHT.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=95)


def with_alpha():
    """Black all over, and opaque only where there is ink."""
    image = Image.new("RGBA", UPRIGHT.size)
    image.putalpha(UPRIGHT.convert("L").point(lambda value: 255 - value))
    return image


FILES = {
    "JPEG with a rotation": lambda: rotated("JPEG"),
    "WebP with a rotation": lambda: rotated("WEBP"),
    "CMYK": lambda: file_of(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
    "progressive and grey": lambda: file_of(UPRIGHT.convert("L"), "JPEG", quality=95, progressive=True),
    "a phone's two frames": lambda: file_of(UPRIGHT, "MPO", quality=95, save_all=True, append_images=[noise(9, 9)]),
    "alpha": lambda: file_of(with_alpha()),
    "grey with alpha": lambda: file_of(with_alpha().convert("LA")),
    "animated GIF": lambda: file_of(UPRIGHT, "GIF", save_all=True, append_images=[noise(*UPRIGHT.size)]),
    "BMP": lambda: file_of(UPRIGHT, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_person_sees_in_it(name):
    found = np.array(decode(FILES[name]()), float)
    assert np.abs(found - np.array(UPRIGHT)).mean() < 1


def with_empty_chunks(count):
    data = file_of(noise(9, 9))
    start = data.index(b"IDAT") - 4
    return data[:start] + (bytes(4) + b"IDAT" + zlib.crc32(b"IDAT").to_bytes(4)) * count + data[start:]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_repeated_scans(side=2048, count=1500), "1506 scans"),
        (lambda: with_repeated_scans(side=8, count=20_000), "segments"),
        (lambda: with_empty_chunks(300_000), "pieces"),
        (lambda: file_of(Image.new("L", (1, 70_000))), "a side may have"),
        (lambda: file_of(Image.new("L", (70_000, 1))), "a side may have"),
    ],
)
def test_a_small_file_that_would_cost_much_is_refused(make, words):
    with pytest.raises(ImageError, match=words):
        decode(make())


def test_what_only_looks_like_scans_is_not_counted():
    marks = b"\xff\xda\x00\x02" * 2000
    assert decode(file_of(Image.new("L", (2048, 2048)), "JPEG", comment=marks) + marks).size == (2048, 2048)


def test_decoding_can_be_stopped():
    def stop():
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        decode(file_of(UPRIGHT), on_read=stop)


def test_16_bits_are_scaled_and_not_clipped():
    shades = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert (np.array(decode(file_of(Image.fromarray(shades * 257))))[:, :, 0] == shades).all()


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.encodebytes(data).decode(),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: base64.b64encode(data).decode().replace("+", "%2B").replace("=", "%3D"),
        lambda data: "".join(f"%{letter:02x}" for letter in base64.encodebytes(data)),
    ],
    ids=["line breaks", "URL-safe and unpadded", "escaped", "all escaped, in lower case"],
)
def test_base64_as_clients_write_it(spell):
    data = file_of(noise(9, 8))
    assert sources.file_of(f"DATA:image/jpeg;charset=utf-8;base64,{spell(data)}") == data


@pytest.fixture(scope="module")
def smol_reader():
    files = ModelFiles.open(SMOL_VLM)
    return ImageReader(files, Tokenizer(files), TextSettings(model=SMOL_VLM))


def test_with_no_host_allowed_the_error_names_the_flag(smol_reader):
    with pytest.raises(InvalidRequestError, match="no --allowed-media-domains"):
        asyncio.run(smol_reader.read(["http://127.0.0.1:9/a.png"], "messages", max_tokens=8192))


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(SMOL_VLM)


@pytest.mark.parametrize("size", [(640, 480), (1, 3), (2049, 513)])
def test_smolvlm_lays_an_image_out_as_its_processor_does(smol_reader, processor, size):
    images = asyncio.run(smol_reader.read([noise(*size)], "messages", max_tokens=8192))
    found = images.with_runs(processor.tokenizer.encode(images.laid_out("a\n<image>b")))
    assert found == list(processor(text="a\n<image>b", images=[noise(*size)])["input_ids"][0])
