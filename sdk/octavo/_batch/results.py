"""The output of a batch, in format 1: OpenAI's records, one on each line."""

import json
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from fsspec.utils import infer_compression

from octavo._batch.lines import Line
from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import numbered_lines, read_utf8

Record = dict[str, Any]

_RECORD_START = b'{"id":"batch_req_'


def _encoded(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


class Results(ABC):
    advice = ""  # for a run that was cut short

    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines
        self.records: dict[str, Record] = {}

    def is_settled(self, line: Line) -> bool:
        """A request that was refused is tried again, since the flags may have changed."""
        return line.id in self.records and bool(line.problem or not self.records[line.id].get("error"))

    def add(self, line: Line, status: int, body: dict[str, Any]) -> None:
        error = None
        if status != 200:
            error = {"code": body["error"]["type"], "message": body["error"]["message"], "line": line.number}
        response = None if line.problem else {"status_code": status, "request_id": line.id, "body": body}
        record = {"id": line.id, "custom_id": line.request.get("custom_id"), "response": response, "error": error}
        self.records[line.id] = record
        self._write(record)

    @abstractmethod
    def _write(self, record: Record) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """For when every line has its record."""


class _ResultsInPipe(Results):
    """What is written cannot be taken back, so a record waits for those of the lines before it."""

    def __init__(self, lines: list[Line], pipe: BinaryIO) -> None:
        super().__init__(lines)
        self._pipe = pipe
        self._unwritten = deque(line.id for line in lines)

    def _write(self, record: Record) -> None:
        while self._unwritten and self._unwritten[0] in self.records:
            self._pipe.write(_encoded(self.records[self._unwritten.popleft()]))
        self._pipe.flush()

    def finish(self) -> None:
        self._pipe.close()


class _ResultsInFile(Results):
    """Each record is appended as it comes, so that an interrupted run loses none."""

    advice = "; run the same command again to go on"

    def __init__(self, lines: list[Line], path: Path) -> None:
        super().__init__(lines)
        self._path = path.resolve()
        earlier = numbered_lines(read_utf8(str(path))) if path.exists() else []
        for number, text in earlier:
            if not _RECORD_START.startswith(text.replace(b" ", b"")[: len(_RECORD_START)]):
                raise StartupError(f"line {number} of {path} is not a result of run-batch: choose another output file")
            try:
                record = json.loads(text)
                self.records[record["id"]] = record
            except ValueError:
                continue  # cut off in mid-write, so its request runs again
        self._rewrite(list(self.records.values()))
        self._file = self._path.open("ab")  # kept open, since connections may come to take every file descriptor

    def _write(self, record: Record) -> None:
        self._file.write(_encoded(record))
        self._file.flush()

    def finish(self) -> None:
        """An answer to a request that has since left the input is kept, at the end, unless its custom_id is reused."""
        self._file.close()
        others = dict(self.records)
        current = [others.pop(line.id) for line in self._lines]
        custom_ids = {str(record["custom_id"]) for record in current if not record["error"]}
        older = [r for r in others.values() if not r.get("error") and str(r.get("custom_id")) not in custom_ids]
        self._rewrite(current + older)

    def _rewrite(self, records: list[Record]) -> None:
        draft = self._path.with_name(f".{self._path.name}.new")
        with draft.open("wb") as file:
            file.writelines(map(_encoded, records))
            file.flush()
            os.fsync(file.fileno())
        if self._path.exists():
            shutil.copymode(self._path, draft)
        draft.replace(self._path)


def open_results(name: str, lines: list[Line]) -> Results:
    path = Path(name).expanduser()
    try:
        if "://" in name or (infer_compression(name) and not path.exists()):
            raise StartupError("--output-file is plain text on this machine: to compress or upload it, pipe from -o -")
        if name in ("-", "/dev/stdout"):  # not by its path, since a file that it leads to must not be replaced
            return _ResultsInPipe(lines, os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
        if path.exists() and not path.is_file():
            return _ResultsInPipe(lines, path.open("wb"))
        return _ResultsInFile(lines, path)
    except OSError as error:
        raise StartupError(f"cannot write {name}: {error.strerror}") from None
