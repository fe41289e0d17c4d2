"""The lines of OpenAI's batch files. A line's id is a hash of its request, which is how a rerun knows what is done."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from octavo._batch.source import read_source, shown_name
from octavo_api.dialects.openai import routes as openai
from octavo_api.dialects.retrieval import routes as retrieval
from octavo_api.errors import InvalidRequestError
from octavo_api.http.bodies import parse_json
from octavo_api.http.errors import failure_of
from octavo_api.http.routes import Route
from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import as_array, numbered_lines

Reply = tuple[int, dict[str, Any]]  # an HTTP status and a body

_FORM = "; each request must be a JSON object on one line, and a compressed file needs its suffix, such as .gz"


def _route_name(url: object) -> str:
    """Azure's batch files leave out the version."""
    return str(url).strip().strip("/").removeprefix("v1/")


_ROUTES: list[Route] = [route for route in (*openai.ROUTES, *retrieval.ROUTES) if route.in_batches]
# Reversed, so that /v1/score wins over /score.
_BY_NAME: dict[str, Route] = {_route_name(route.path): route for route in reversed(_ROUTES)}
_URLS = sorted(route.path for route in _ROUTES if not route.is_alias)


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

    @property
    def body(self) -> object:
        body = self.request.get("body")
        return body | {"stream": False} if isinstance(body, dict) else body

    def parsed(self) -> BaseModel:
        if self.problem:
            raise InvalidRequestError(None, self.problem)
        try:
            return self.route.body.model_validate(self.body)
        except ValidationError as error:
            raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None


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


def read_requests(source: str) -> list[Line]:
    data = read_source(source)
    if as_array(data) is not None:
        advice = "must have one request on each line: see `jq -c '.[]'`"
        raise StartupError(f"{shown_name(source)} is one JSON array, and {advice}")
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


def check_that_some_line_can_run(lines: list[Line], source: str) -> None:
    """So that a file of the wrong kind does not wait for the model to load."""
    causes = []
    for line in lines:
        try:
            line.parsed()
        except (InvalidRequestError, RequestValidationError) as error:
            causes.append(failure_of(error).message)
        else:
            return
    if lines:
        first = f"line {lines[0].number}: {causes[0]}{'' if lines[0].request else _FORM}"
        raise StartupError(f"no line of {shown_name(source)} is a valid request; {first}")
