"""An object that lists its properties gets no others."""

import json

import llguidance
import pytest
from pydantic import BaseModel

from octavo_api.errors import InvalidRequestError
from octavo_api.requests.sampling_params import StructuredOutputsParams
from octavo_api.text.structured_output import closed_schemas, grammar_check, grammars
from octavo_api.text.tool_formats import named
from octavo_api.text.tools import Function, TextFormat, TextFunction

HERMES = grammars.OutputSyntax(named.HERMES, None, {})

BYTES = llguidance.LLTokenizer("byte")


class Verdict(BaseModel):
    good: bool


class Tree(BaseModel):
    verdict: Verdict | None
    kids: list["Tree"]


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def lark_of(schema, **fields):
    return grammars.for_output(StructuredOutputsParams(json=schema, **fields), "schema").lark


def allows(schema, value):
    matcher = llguidance.LLMatcher(BYTES, lark_of(schema), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


A, B = having(a={"const": 1}), having(b={"const": 2})
BASE = {"$ref": "#/$defs/base"}
GOOD = {"good": True}
# A schema, a value that it allows, and one with an invented key.
CASES = {
    "a class": (Verdict, GOOD, GOOD | {"x": 1}),
    "nested": (Tree, {"verdict": GOOD, "kids": []}, {"verdict": GOOD | {"x": 1}, "kids": []}),
    "recursive": (
        Tree,
        {"verdict": None, "kids": []},
        {"verdict": None, "kids": [{"verdict": None, "kids": [], "x": 1}]},
    ),
    "either": ({"anyOf": [A, B]}, {"b": 2}, {"a": 1, "b": 2}),
    "tagged": ({"oneOf": [having(a={"const": "x"}), having(a={"const": "y"})]}, {"a": "y"}, {"a": "y", "x": 1}),
    "both": ({"allOf": [A, B]}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "x": 1}),
    "extended": ({"allOf": [BASE, B], "$defs": {"base": A}}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "x": 1}),
    "a member of both": (
        {"allOf": [having(m=A), having(m=B)]},
        {"m": {"a": 1, "b": 2}},
        {"m": {"a": 1, "b": 2}, "x": 1},
    ),
    "within a member of both": (
        {"allOf": [having(m=A), having(m=B)]},
        {"m": {"a": 1, "b": 2}},
        {"m": {"a": 1, "b": 2, "x": 1}},
    ),
    "within the items of both": (
        {"allOf": [having(m={"type": "array", "items": A}), having(m={"items": B})]},
        {"m": [{"a": 1, "b": 2}]},
        {"m": [{"a": 1, "b": 2, "x": 1}]},
    ),
    "a base that is also used alone": (
        having(p=BASE, q={"allOf": [BASE, B]}) | {"$defs": {"base": A}},
        {"p": {"a": 1}, "q": {"a": 1, "b": 2}},
        {"p": {"a": 1, "b": 2}, "q": {"a": 1, "b": 2}},
    ),
    "a recursive base": (
        {"allOf": [BASE, B], "$defs": {"base": having(kids={"type": "array", "items": BASE})}},
        {"kids": [{"kids": []}], "b": 2},
        {"kids": [{"kids": [], "b": 2}], "b": 2},
    ),
    "recursive options": (
        A | {"anyOf": [having(next={"$ref": "#"}), having(next={"type": "null"})]},
        {"a": 1, "next": {"a": 1, "next": None}},
        {"a": 1, "next": {"a": 1, "next": None, "x": 1}},
    ),
    "an anchor": (
        having(p={"$ref": "#a"}) | {"$defs": {"a": A | {"$anchor": "a"}}},
        {"p": {"a": 1}},
        {"p": {"a": 1, "x": 1}},
    ),
    "an id": (
        having(p={"$ref": "https://example.com/a"}) | {"$defs": {"a": A | {"$id": "https://example.com/a"}}},
        {"p": {"a": 1}},
        {"p": {"a": 1, "x": 1}},
    ),
    "required only": (A | {"required": ["a", "b"]}, {"a": 1, "b": 7}, {"a": 1, "b": 7, "x": 1}),
    "a map's values": ({"additionalProperties": A}, {"k": {"a": 1}}, {"k": {"a": 1, "x": 1}}),
}


@pytest.mark.parametrize("name", CASES)
def test_no_key_is_invented(name):
    schema, right, invented = CASES[name]
    assert allows(schema, right)
    assert not allows(schema, invented)


@pytest.mark.parametrize("schema", [{"type": "object"}, A | {"additionalProperties": True}, A | {"minProperties": 2}])
def test_an_object_that_asks_for_other_keys_gets_them(schema):
    assert allows(schema, {"a": 1, "x": 1})


def test_options_that_overlap_as_written_are_still_refused():
    assert grammar_check.report(lark_of({"oneOf": [A, B | {"required": []}]}))


def extending(base, times):
    return having(**{f"k{index}": BASE | {"required": []} for index in range(times)}) | {"$defs": {"base": base}}


def test_a_long_name_is_not_copied_into_every_reference():
    with pytest.raises(InvalidRequestError, match="repeat more than 1048576 characters"):
        lark_of(extending(having(**{"n" * 200_000: {}}), times=2000))


def test_a_requests_tools_share_one_budget(monkeypatch):
    monkeypatch.setattr(closed_schemas, "MAX_STEPS", 5000)
    tools = [Function(name=f"f{index}", parameters=extending(A, times=50)) for index in range(30)]
    assert grammars.for_calls(tools[:1], HERMES, parallel=True)
    with pytest.raises(InvalidRequestError, match="more than 5000 parts"):
        grammars.for_calls(tools, HERMES, parallel=True)


def test_a_schema_within_its_limit_may_outgrow_it_by_being_closed():
    schema = {"properties": {f"k{index}": {"properties": {"a": {}}} for index in range(300)}, "description": ""}
    schema["description"] = "x" * (grammars.MAX_GRAMMAR_BYTES - len(json.dumps(schema)))
    assert len(lark_of(schema)) > grammars.MAX_GRAMMAR_BYTES


def test_a_custom_tools_classes_are_counted_before_they_are_compiled():
    regex = "".join(f"[^{chr(0x4E00 + index)}]" for index in range(513))
    with pytest.raises(InvalidRequestError, match="more than 512 different classes"):
        grammars.for_calls([TextFunction(name="f", text_format=TextFormat("input", "regex", regex))], HERMES, True)


def test_vllms_switch_is_accepted():
    assert lark_of(Verdict, disable_additional_properties=True) == lark_of(Verdict)
