"""The bytes of a batch's input, wherever it lies and however it is compressed."""

import io
import sys
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.text_files import as_utf8


def shown_name(source: str) -> str:
    """Without a URL's query and password, which may grant access to the file."""
    if "://" not in source:
        return source
    password = urlsplit(source).password
    return source.partition("?")[0].replace(f":{password}@", "@")


def read_source(source: str) -> bytes:
    """A path or one of fsspec's URLs, as UTF-8."""
    name = shown_name(source)
    compression = infer_compression(name.partition("::")[0])  # in a chain of URLs, the first names the file
    if compression == "zip":  # fsspec would read its first file and drop the rest
        raise StartupError(f"{name} is an archive: name a file in it, as in zip://requests.jsonl::{name}")
    try:
        if "://" in source:
            files, path = fsspec.url_to_fs(source)
            data = files.cat_file(path)
        elif source in ("-", "/dev/stdin"):
            data = sys.stdin.buffer.read()
        else:
            data = Path(source).expanduser().read_bytes()  # fsspec seeks, which a pipe cannot
        data = compr[compression](io.BytesIO(data), mode="rb").read()
    except Exception as error:  # each file system and each compression has its own
        cause = getattr(error, "strerror", None) or getattr(error, "message", None) or first_line(error)
        cause = "No such file or directory" if isinstance(error, FileNotFoundError) else cause.replace(source, name)
        raise StartupError(f"cannot read {name}: {cause}") from None
    if data.startswith(b"PAR1"):
        raise StartupError(f"{name} is Parquet, and run-batch takes JSON lines: convert it, or use octavo.data")
    return as_utf8(data, name)
