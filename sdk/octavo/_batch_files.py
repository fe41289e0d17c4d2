"""OpenAI's batch files. A record's id is a hash of its request, which is how a rerun knows what is done."""

import hashlib
import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from octavo_api.dialects.openai import routes as openai
from octavo_api.dialects.retrieval import routes as retrieval
from octavo_api.errors import InvalidRequestError
from octavo_api.http.bodies import parse_json
from octavo_api.http.routes import Route
from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import as_array, numbered_lines, read_utf8

_RECORD_START = b'{"id":"batch_req_'


def _route_name(url: object) -> str:
    """Azure's batch files leave out the version."""
    return str(url).strip().strip("/").removeprefix("v1/")


ROUTES = [route for route in (*openai.ROUTES, *retrieval.ROUTES) if route.in_batches]
_BY_NAME = {_route_name(route.path): route for route in ROUTES}
_URLS = sorted(route.path for route in ROUTES if not route.is_alias)


@dataclass
class Line:
    id: str
    number: int
    request: dict[str, Any]
    problem: str | None

    @property
    def route(self) -> Route:
        """For a line with no problem."""
        return _BY_NAME[_route_name(self.request["url"])]


def _problem(request: object, earlier: dict[str, int]) -> str | None:
    if not isinstance(request, dict):
        return "the line must be a JSON object"
    if not isinstance(custom_id := request.get("custom_id"), str | int):
        return "custom_id must be a string"
    if str(custom_id) in earlier:
        return f"custom_id {custom_id!r} was used on line {earlier[str(custom_id)]}"
    if _route_name(request.get("url")) not in _BY_NAME or str(request.get("method") or "POST").upper() != "POST":
        return f"only POST to {', '.join(_URLS[:-1])} or {_URLS[-1]} is supported"
    return None


def read_requests(path: str) -> list[Line]:
    data = read_utf8(path)
    if as_array(data) is not None:
        raise StartupError(f"{path} is one JSON array, and must have one request on each line: see `jq -c '.[]'`")
    lines = []
    custom_ids: dict[str, int] = {}
    seen = Counter[str]()
    for number, text in numbered_lines(data):
        try:
            request = parse_json(text, "the line")
            problem = _problem(request, custom_ids)
            content = json.dumps(request, sort_keys=True)
        except InvalidRequestError as error:
            request = {}
            problem = str(error)
            content = text.hex()
        seen[content] += 1
        digest = hashlib.sha256(f"{seen[content]} {problem} {content}".encode()).hexdigest()
        fields = request if isinstance(request, dict) else {}
        lines.append(Line(id=f"batch_req_{digest[:32]}", number=number, request=fields, problem=problem))
        if not problem:
            custom_ids[str(request["custom_id"])] = number
    return lines


class Results:
    """Each record is appended as it comes, so that an interrupted run loses none."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().resolve()
        self.records: dict[str, dict[str, Any]] = {}
        if self._path.exists() and not self._path.is_file():
            raise StartupError(f"{path} is not an ordinary file")
        earlier = numbered_lines(read_utf8(path)) if self._path.exists() else []
        for number, text in earlier:
            if not _RECORD_START.startswith(text.replace(b" ", b"")[: len(_RECORD_START)]):
                raise StartupError(f"line {number} of {path} is not a result of run-batch: choose another output file")
            try:
                record = json.loads(text)
                self.records[record["id"]] = record
            except ValueError:
                continue  # cut off in mid-write, so its request runs again
        try:
            self._rewrite(list(self.records.values()))
        except OSError as error:
            raise StartupError(f"cannot write {path}: {error.strerror}") from None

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
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def put_in_order(self, lines: list[Line]) -> None:
        """An answer to a request that has since left the input is kept, at the end, unless its custom_id is reused."""
        current = [self.records.pop(line.id) for line in lines]
        custom_ids = {str(record["custom_id"]) for record in current if not record["error"]}
        older = [r for r in self.records.values() if not r.get("error") and str(r.get("custom_id")) not in custom_ids]
        self.records = {record["id"]: record for record in current + older}
        self._rewrite(current + older)

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        draft = self._path.with_name(f".{self._path.name}.new")
        with draft.open("wb") as file:
            file.writelines(msgspec.json.encode(record) + b"\n" for record in records)
            file.flush()
            os.fsync(file.fileno())
        if self._path.exists():
            shutil.copymode(self._path, draft)
        draft.replace(self._path)
