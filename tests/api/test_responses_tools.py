"""What the tools of a Responses request become in its conversation."""

import re
import tracemalloc

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from octavo_api.dialects.responses.reader import ResponsesBody
from octavo_api.errors import InvalidRequestError
from tests.support.dialects import typed_events
from tests.support.reciter import CITY, QUESTION

SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}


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
            body.conversation()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


def offered(*items, tools=()):
    chat, _ = ResponsesBody(input=[*QUESTION, *items], tools=list(tools)).conversation()
    return [tool.function.name for tool in chat.tools]


def test_an_item_adds_tools():
    item = {"type": "additional_tools", "role": "developer", "tools": [namespace("sea", function("tide"))]}
    assert offered(item, tools=[function("sky")]) == ["sky", "sea__tide"]


def test_a_namespaces_description_is_told_once_by_a_member_on_offer():
    members = function("depth", defer_loading=True), function("tide", description="High or low."), function("wave")
    tools = [SEARCH, namespace("sea", *members) | {"description": "Times are in UTC."}]
    chat, _ = ResponsesBody(input="a", tools=tools).conversation()
    descriptions = [tool.function.description for tool in chat.tools[1:]]
    assert descriptions == ["About the tools of sea: Times are in UTC.\n\nHigh or low.", None]


def test_a_deferred_tool_is_hidden_until_a_search_finds_it():
    sky = function("sky", defer_loading=True)
    call = {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}}
    output = {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [sky]}
    assert offered(tools=[sky]) == ["sky"]
    assert offered(tools=[SEARCH, sky]) == ["tool_search"]
    assert offered(call, output, tools=[SEARCH, sky]) == ["tool_search", "sky"]
    with pytest.raises(InvalidRequestError, match='the execution "client"'):
        offered(tools=[{"type": "tool_search"}])


def test_a_search_makes_a_whole_round_trip(smol):
    body = {
        "input": QUESTION,
        "tools": [SEARCH],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    events = list(typed_events(smol.post("/v1/responses", body | {"stream": True}, stream=True)))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["execution"], list(call["arguments"])) == ("tool_search_call", "client", ["city"])
    output = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [function("now")]}
    body |= {"input": [*QUESTION, call, output], "tool_choice": {"type": "function", "name": "now"}}
    assert [item["name"] for item in smol.post("/v1/responses", body).json()["output"]] == ["now"]


def custom(syntax, definition):
    return {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


@pytest.mark.parametrize("tool", [custom("regex", r'say\n"[0-9]"'), custom("lark", r'start: "say\n\"" /[0-9]/ "\""')])
def test_a_custom_tools_grammar_is_enforced(smol, tool):
    body = {"input": "Run it.", "tools": [tool], "tool_choice": {"type": "custom", "name": "run"}, "seed": 1}
    (call,) = smol.post("/v1/responses", body | {"max_output_tokens": 60}).json()["output"]
    assert re.fullmatch(r'say\n"[0-9]"', call["input"])


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        (custom("lark", "start: other"), "in run, its grammar does not define 'other'"),
        (custom("lark", "start: <|im_end|>"), "cannot be read at '<|im_end|>'"),
        (custom("regex", "(a"), "in run, "),
        (custom("ebnf", "a"), "lark or regex"),
        (custom("lark", f'start: {"(" * 3000}"a" start?{")" * 3000}'), "too deeply nested"),
        (custom("regex", f"{'(' * 3000}a{')' * 3000}"), "nested"),
        (custom("lark", "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(4000)) + "r4000: start"), "a chain"),
    ],
)
def test_a_wrong_grammar_is_refused_even_if_no_call_is_forced(smol, tool, words):
    reply = smol.post("/v1/responses", {"input": "a", "tools": [tool], "max_output_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools")
    assert words in reply.json()["error"]["message"]
