import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.support.guided import AMBIGUOUS
from tests.support.servers import SMOL
from tests.support.services import wait_until

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "maxLength": 5},
        "b": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}


def texts(server, **fields):
    choices = server.complete("a", **{"n": 8, "seed": 1, "max_tokens": 120} | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}, "stop": [","], "min_tokens": 100, "ignore_eos": True},
        {"guided_json": json.dumps(SCHEMA), "logit_bias": {3 + ord(" "): 100, 259: 100, 3 + ord("\n"): 100, 2: 100}},
    ],
    ids=["response_format", "other ways to stop", "a model that favours white space and ending"],
)
def test_random_weights_still_write_valid_json(tiny, fields):
    for text in texts(tiny, **fields):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"[0-9]{2}/🦜+ř", "[0-9]{2}/🦜+ř"),
        ("choice", ["yes", 'no "way"', "龘"], 'yes|no "way"|龘'),
        ("grammar", 'root ::= "x=" digit digit?\ndigit ::= [0-9]', r"x=\d\d?"),
        ("grammar", '?start: "(" WORD ")"\nWORD: /[a-c]{1,3}/', r"\([a-c]{1,3}\)"),
    ],
)
def test_regexes_choices_and_grammars_under_both_names(tiny, kind, value, pattern):
    found = texts(tiny, structured_outputs={kind: value})
    assert all(re.fullmatch(pattern, text) for text in found)
    assert texts(tiny, **{f"guided_{kind}": value}) == found


class Capital(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Asia", "Europe"]


def test_parse_with_a_pydantic_model_and_json_object(smol):
    ask = {
        "model": SMOL,
        "messages": [{"role": "user", "content": "The capital of France, as JSON."}],
        "temperature": 0,
    }
    assert smol.client.chat.completions.parse(**ask, response_format=Capital).choices[0].message.parsed.city == "Paris"
    reply = smol.client.chat.completions.create(**ask, response_format={"type": "json_object"}, logit_bias={109: 9})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_allowed_token_ids_alone_and_with_a_grammar(tiny):
    choices = tiny.complete("a", allowed_token_ids=[31, 32, 300], n=4, return_token_ids=True, seed=1)["choices"]
    assert {token for choice in choices for token in choice["token_ids"]} == {31, 32, 300}
    error = tiny.post("/v1/completions", {"prompt": "a", "guided_regex": "[0-9]", "allowed_token_ids": [300]}).json()
    assert (error["error"]["code"], error["error"]["param"]) == (400, "guided_regex")


def test_a_slow_grammar_holds_up_nobody(tiny):
    texts(tiny, guided_choice=["warm"])
    slow = {"properties": {f"k{n}": {"type": "string", "pattern": f"^a{n}[a-z]+$"} for n in range(2000)}}
    with ThreadPoolExecutor() as pool:
        waiting, served = pool.submit(tiny.complete, "a", guided_json=slow, max_tokens=1), 0
        while not waiting.done():
            served += len(texts(tiny, guided_choice=[f"quick {served}"], n=1))
    assert waiting.result()["choices"]
    assert served > 10


@pytest.mark.parametrize("n", [1, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_an_ambiguous_grammar_fails_by_itself(smol, n):
    slow = {"prompt": "a", "guided_grammar": AMBIGUOUS, "n": n, "seed": 1, "min_tokens": 1000, "max_tokens": 1000}
    other = {"prompt": "Once", "seed": 1, "max_tokens": 8, "guided_regex": "[a-z ]{99}"}
    alone = smol.complete(**other)["choices"]
    workers = smol.children("worker")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(smol.post, "/v1/completions", slow)
        wait_until(lambda: reply.done() or smol.metric("vllm:num_requests_running"))
        assert smol.complete(**other)["choices"] == alone
    error = reply.result().json()["error"]
    assert (error["code"], error["param"]) == (400, "guided_grammar")
    assert "too slow" in error["message"]
    assert smol.children("worker") == workers


def chain_of_rules(length):
    rules = [f'r{index}: r{index + 1} "a"' for index in range(length)]
    return {"guided_grammar": "\n".join(["start: r0", *rules, f'r{length}: "a"'])}


def chain_of_refs(length):
    links = {f"d{index}": {"type": "array", "items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(length)}
    return {"guided_json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}}


@pytest.mark.parametrize("chain", [chain_of_rules, chain_of_refs])
def test_a_chain_that_would_overflow_the_stack_is_refused_and_ends_no_process(smol, chain):
    processes = smol.children("api") + smol.children("worker")
    assert smol.complete("a", max_tokens=2, **chain(600))["choices"]
    error = smol.post("/v1/completions", {"prompt": "a", **chain(8000)}).json()["error"]
    assert (error["code"], "too long a chain" in error["message"]) == (400, True)
    assert smol.children("api") + smol.children("worker") == processes
