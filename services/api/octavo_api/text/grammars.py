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
    subject: str = ""  # what an error message begins with

    async def check(self) -> None:
        if problem := await shared(_checking(self.lark)):
            raise InvalidRequestError(self.field, self.subject + problem)


def _grammar(lark: str, field: str) -> Grammar:
    size = len(lark.encode(errors="replace"))
    if size > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(field, f"it takes {size} bytes, and the most is {MAX_GRAMMAR_BYTES}")
    return Grammar(lark=lark, field=field)


@lru_cache(maxsize=64)
def _checking(lark: str) -> Future[str]:
    """The future is what is cached, so requests that arrive together share one check."""
    return pool("grammars").submit(_problem, lark)


def _problem(lark: str) -> str:
    """What is wrong with the grammar, or nothing. This can take seconds, during which it does not hold the GIL."""
    try:
        report = llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_lark(lark))
    except ValueError as error:
        report = str(error)
    # Drop the quotation of a grammar that the caller may never have seen, and advice that it cannot follow.
    report = re.sub(r"(?m)^at \d+\(\d+\): |^\s*\d+ \| .*|Enable 'coerce_one_of'.*", "", report)
    return " ".join(report.split())[:500]


def _json_rule(schema: Mapping[str, Any], whitespace: str | None = None, lenient: bool = False) -> str:
    """By default the only white space is one optional blank after a comma or colon, so a model cannot dawdle."""
    options: dict[str, Any]
    if whitespace:
        options = {"whitespace_pattern": whitespace}
    else:
        options = {"whitespace_flexible": False, "item_separator": ",[ ]?", "key_separator": ":[ ]?"}
    options["lenient"] = lenient
    options["coerce_one_of"] = lenient
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _lark_source(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        converted = json.loads(llguidance.grammar_from("regex", params.regex))
        return str(converted["grammars"][0]["lark_grammar"])
    if params.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, params.choice))
    if params.grammar is not None:
        if len(params.grammar) > MAX_GRAMMAR_BYTES or params.grammar.lstrip().startswith("{"):
            raise ValueError(f"expected up to {MAX_GRAMMAR_BYTES} bytes of Lark or GBNF")
        is_lark = re.search(r"(?m)^\s*[?!]?start\s*:(?!:=)", params.grammar)  # GBNF defines its rules with ::=
        if is_lark:
            return params.grammar
        return str(llguidance.grammar_from("grammar", params.grammar))
    schema = {"type": "object"} if params.json_object else params.json_schema
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return f"start: {_json_rule(schema, params.whitespace_pattern)}"


def for_output(params: StructuredOutputsParams, field: str) -> Grammar:
    try:
        source = _lark_source(params)
    except (RecursionError, ValueError) as error:
        raise InvalidRequestError(field, str(error).partition("\n")[0]) from None
    return _grammar(source, field)


def _requires_undeclared(schema: Mapping[str, Any]) -> bool:
    """Whether an object's schema requires a property that it does not declare."""
    required = schema.get("required")
    if not isinstance(required, list):
        return False
    declared = schema["properties"] if isinstance(schema["properties"], dict) else {}
    return any(str(name) not in declared for name in required)


def _arguments_schema(function: Function) -> dict[str, Any]:
    """Closed to other properties where that is safe, since a model would make some up."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    if "properties" in schema and not is_composed:
        schema.setdefault("additionalProperties", _requires_undeclared(schema))
    return schema


def for_calls(functions: Sequence[Function], parallel: bool) -> Grammar:
    """A list of calls. Each schema is a rule of its own, so that its `$ref`s keep their meaning."""
    more_calls = ' (", " call)*' if parallel else ""
    rules = [
        f'start: "[" call{more_calls} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        arguments = _json_rule(_arguments_schema(function), lenient=not function.strict)
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {arguments}")
    return _grammar("\n".join(rules), field="tools")


def for_worker(grammar: Grammar, thinking: reasoning.Reasoning | None, added_tokens: Mapping[str, int]) -> str:
    """Lets the model think first. llguidance matches an added token such as `</think>` only by its id."""
    if thinking is None:
        return json.dumps({"grammars": [{"lark_grammar": grammar.lark}]})
    open_id = added_tokens.get(reasoning.OPEN)
    close_id = added_tokens.get(reasoning.CLOSE)
    if close_id is None:
        thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(reasoning.CLOSE)}"
    else:
        # The thought may not spell the closing tag in ordinary tokens, which the parser would take for its end.
        close_pattern = reasoning.CLOSE.replace("/", r"\/")
        thought = f"thought: WORDS? <[{close_id}]>\nWORDS: /(?s:.+)/ & ~/(?s:.*){close_pattern}(?s:.*)/"
    prelude = f"thought /\\n{{1,{reasoning.MAX_NEWLINES_AFTER}}}/?"
    if thinking.state == "possible":
        opening = json.dumps(reasoning.OPEN) if open_id is None else f"<[{open_id}]>"
        prelude = f"({opening} {prelude})?"
    outer = {"lark_grammar": f"start: {prelude} @answer\n{thought}"}
    answer = {"name": "answer", "lark_grammar": grammar.lark}
    return json.dumps({"grammars": [outer, answer]})
