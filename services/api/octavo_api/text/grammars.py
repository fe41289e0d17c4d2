"""From the ways of asking for structured output to one llguidance grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import llguidance

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.sampling_params import StructuredOutputsParams
from octavo_api.text.parsers import reasoning
from octavo_api.text.tools import Function
from octavo_api.threads import pool, shared

MAX_GRAMMAR_BYTES = 1 << 20
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Grammar:
    """In llguidance's dialect of Lark."""

    lark: str
    field: str  # the caller's name for it, for error messages
    subject: str = ""

    async def check(self) -> None:
        if problem := await shared(_checking(self.lark)):
            raise InvalidRequestError(self.field, self.subject + problem)


def _grammar(lark: str, field: str) -> Grammar:
    if (size := len(lark.encode(errors="replace"))) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(field, f"it takes {size} bytes, and the most is {MAX_GRAMMAR_BYTES}")
    return Grammar(lark, field)


@lru_cache(maxsize=64)
def _checking(lark: str) -> Future[str]:
    return pool("grammars").submit(_problem, lark)


def _problem(lark: str) -> str:
    """This can take seconds, during which it does not hold the GIL."""
    try:
        report = llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(lark))
    except ValueError as error:
        report = str(error)
    # Drop the quotation of a grammar that the caller may never have seen, and advice that it cannot follow.
    report = re.sub(r"(?m)^at \d+\(\d+\): |^\s*\d+ \| .*|Enable 'coerce_one_of'.*", "", report)
    return " ".join(report.split())[:500]


def _json_rule(schema: Mapping[str, Any], whitespace: str | None = None, lenient: bool = False) -> str:
    """By default the only white space is one optional blank after a comma or colon, so a model cannot dawdle."""
    compact = {"whitespace_flexible": False, "item_separator": ",[ ]?", "key_separator": ":[ ]?"}
    spacing: dict[str, Any] = {"whitespace_pattern": whitespace} if whitespace else compact
    return "%json " + json.dumps({**schema, "x-guidance": spacing | {"lenient": lenient, "coerce_one_of": lenient}})


def _source(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return str(json.loads(llguidance.grammar_from("regex", params.regex))["grammars"][0]["lark_grammar"])
    if params.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, params.choice))
    if params.grammar is not None:
        if len(params.grammar) > MAX_GRAMMAR_BYTES or params.grammar.lstrip().startswith("{"):
            raise ValueError(f"expected up to {MAX_GRAMMAR_BYTES} bytes of Lark or GBNF")
        if re.search(r"(?m)^\s*[?!]?start\s*:(?!:=)", params.grammar):
            return params.grammar
        return str(llguidance.grammar_from("grammar", params.grammar))
    schema = {"type": "object"} if params.json_object else params.json_schema
    if not isinstance(schema := json.loads(schema) if isinstance(schema, str) else schema, dict):
        raise ValueError("a schema must be a JSON object")
    return f"start: {_json_rule(schema, params.whitespace_pattern)}"


def for_output(params: StructuredOutputsParams, field: str) -> Grammar:
    try:
        source = _source(params)
    except (RecursionError, ValueError) as error:
        raise InvalidRequestError(field, str(error).partition("\n")[0]) from None
    return _grammar(source, field)


def for_calls(functions: Sequence[Function], parallel: bool) -> Grammar:
    """A list of calls. Each schema is a rule of its own, so that its `$ref`s keep their meaning."""
    more = ' (", " call)*' if parallel else ""
    rules = [f'start: "[" call{more} "]"', "call: " + " | ".join(f"call_{n}" for n in range(len(functions)))]
    for n, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        schema: dict[str, Any] = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            undeclared = isinstance(required := schema.get("required"), list) and any(
                not isinstance(schema["properties"], dict) or str(name) not in schema["properties"] for name in required
            )
            schema.setdefault("additionalProperties", undeclared)  # a model would make some up
        arguments = _json_rule(schema, lenient=not function.strict)
        rules += [f'call_{n}: {json.dumps(opening)} arguments_{n} "}}"', f"arguments_{n}: {arguments}"]
    return _grammar("\n".join(rules), "tools")


def for_worker(grammar: Grammar, thinking: reasoning.Reasoning | None, whole_tokens: Mapping[str, int]) -> str:
    """Lets the model think first. llguidance matches an added token such as `</think>` only by its id."""
    if thinking is None:
        return json.dumps({"grammars": [{"lark_grammar": grammar.lark}]})
    opening, closing = (whole_tokens.get(tag) for tag in (reasoning.OPEN, reasoning.CLOSE))
    if closing is None:
        thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(reasoning.CLOSE)}"
    else:
        spelt = reasoning.CLOSE.replace("/", r"\/")
        thought = f"thought: WORDS? <[{closing}]>\nWORDS: /(?s:.+)/ & ~/(?s:.*){spelt}(?s:.*)/"
    prelude = f"thought /\\n{{1,{reasoning.MAX_NEWLINES_AFTER}}}/?"
    if thinking.state == "possible":
        prelude = f"({json.dumps(reasoning.OPEN) if opening is None else f'<[{opening}]>'} {prelude})?"
    outer = {"lark_grammar": f"start: {prelude} @answer\n{thought}"}
    return json.dumps({"grammars": [outer, {"name": "answer", "lark_grammar": grammar.lark}]})
