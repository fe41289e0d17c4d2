"""What the tools of a Responses request become in its chat."""

import tracemalloc

import pytest

from octavo_api.dialects.responses.schemas import ResponsesBody
from octavo_api.errors import InvalidRequestError


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": list(tools)}


@pytest.mark.parametrize(("length", "words"), [(10_000, "the most is 256"), (200, "more than 2048")])
def test_a_namespace_is_refused_before_it_is_expanded(length, words):
    body = ResponsesBody(input="a", tools=[namespace("n" * length, *(function(f"f{n}") for n in range(10_000)))])
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequestError, match=words):
            body.translated()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
