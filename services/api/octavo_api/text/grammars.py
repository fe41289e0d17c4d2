"""From the ways of asking for structured output to one llguidance grammar."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import llguidance
import msgspec
from llguidance.gbnf_to_lark import gbnf_to_lark

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.sampling_params import StructuredOutputsParams
from octavo_api.text import grammar_check
from octavo_api.text.json_schemas import Simplifier
from octavo_api.text.parsers import reasoning
from octavo_api.text.tools import Function
from octavo_api.threads import pool, shared

MAX_GRAMMAR_BYTES = 1 << 20
# GBNF is converted in Python, in time that can grow as the product of these.
MAX_GBNF_BYTES = 1 << 17
MAX_GBNF_RULES = 1024
_NO_ARGUMENTS = {"type": "object", "properties": {}}
# GBNF defines its rules with ::=. The indent spans no lines, or many blank ones would take quadratic time.
_SIGN_OF_LARK = r"(?m)^[^\S\n]*([?!]?start\s*:(?!:=)|%llguidance\b)"
_LONGEST_PROBLEM = 500  # characters


@dataclass(frozen=True)
class Grammar:
    """In llguidance's dialect of Lark."""

    lark: str
    field: str  # the caller's name for it, for error messages

    async def check(self) -> None:
        if problem := await shared(_checking(self.lark)):
            raise InvalidRequestError(self.field, problem)


def _check_size(source: object, limit: int = MAX_GRAMMAR_BYTES) -> None:
    """Of a text, or of anything else as JSON."""
    size = len(source.encode(errors="replace") if isinstance(source, str) else msgspec.json.encode(source))
    if size > limit:
        raise ValueError(f"it takes {size} bytes, and the most is {limit}")


def _grammar(write_lark: Callable[[], str], field: str) -> Grammar:
    try:
        lark = write_lark()
        _check_size(lark)
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(field, str(error).partition("\n")[0][:_LONGEST_PROBLEM]) from None
    return Grammar(lark=lark, field=field)


@lru_cache(maxsize=64)
def _checking(lark: str) -> Future[str]:
    """The future is what is cached, so requests that arrive together share one check."""
    return pool("large grammars" if grammar_check.is_large(lark) else "grammars").submit(_problem, lark)


def _problem(lark: str) -> str:
    """What is wrong with the grammar, or nothing."""
    report = grammar_check.report(lark)
    # Drop the quotation of a grammar that the caller may never have seen, and advice that it cannot follow.
    report = re.sub(r"(?m)^at \d+\(\d+\): |^ *\d+ \| .*|Enable 'coerce_one_of'.*", "", report)
    return " ".join(report.split())[:_LONGEST_PROBLEM]


def _json_rule(schema: Mapping[str, Any], lenient: bool, whitespace: str | None = None) -> str:
    """By default the only white space is one optional blank after a comma or colon, so a model cannot dawdle."""
    options: dict[str, Any]
    if whitespace:
        options = {"whitespace_pattern": whitespace}
    else:
        options = {"whitespace_flexible": False, "item_separator": ",[ ]?", "key_separator": ":[ ]?"}
    options["lenient"] = lenient
    options["coerce_one_of"] = lenient
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _from_lark_or_gbnf(grammar: str) -> str:
    _check_size(grammar)
    grammar = grammar.removeprefix("\ufeff")  # a file's byte order mark
    if grammar.lstrip().startswith("{"):
        raise ValueError("expected Lark or GBNF")
    if re.search(_SIGN_OF_LARK, grammar):
        return grammar
    _check_size(grammar, limit=MAX_GBNF_BYTES)
    if (num_rules := grammar.count("::=")) > MAX_GBNF_RULES:
        raise ValueError(f"it has {num_rules} rules, and the most in GBNF is {MAX_GBNF_RULES}")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exception
        raise ValueError(str(error)) from None


def _output_lark(params: StructuredOutputsParams, is_loose: bool) -> str:
    if params.regex is not None:
        _check_size(params.regex)
        converted = json.loads(llguidance.grammar_from("regex", params.regex))
        return str(converted["grammars"][0]["lark_grammar"])
    if params.choice is not None:
        _check_size(params.choice)
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each) for each in params.choice)
    if params.grammar is not None:
        return _from_lark_or_gbnf(params.grammar)
    schema = {"type": "object"} if params.json_object else params.json_schema
    _check_size(schema)
    _check_size(params.whitespace_pattern)
    if isinstance(schema, str):
        schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    simplified = Simplifier(is_loose).simplified(schema)
    return f"start: {_json_rule(simplified, lenient=is_loose, whitespace=params.whitespace_pattern)}"


def for_output(params: StructuredOutputsParams, field: str, is_loose: bool = False) -> Grammar:
    """If `is_loose`, what cannot be enforced of a schema is skipped."""
    return _grammar(partial(_output_lark, params, is_loose), field)


def _requires_undeclared(schema: Mapping[str, Any]) -> bool:
    """Whether an object's schema requires a property that it does not declare."""
    required = schema.get("required")
    if not isinstance(required, list):
        return False
    declared = schema["properties"] if isinstance(schema["properties"], dict) else {}
    return any(str(name) not in declared for name in required)


def _arguments_schema(function: Function, simplifier: Simplifier) -> dict[str, Any]:
    """Closed to other properties where that is safe, since a model would make some up."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    if "properties" in schema and not is_composed:
        schema.setdefault("additionalProperties", _requires_undeclared(schema))
    simplified: dict[str, Any] = simplifier.simplified(schema)
    return {"type": "object"} | simplified  # its own type may have been dropped


def _calls_lark(functions: Sequence[Function], parallel: bool) -> str:
    """A list of calls. Each schema is a rule of its own, so that its `$ref`s keep their meaning."""
    _check_size([function.parameters for function in functions])
    more_calls = ' (", " call)*' if parallel else ""
    rules = [
        f'start: "[" call{more_calls} "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    strict = Simplifier(is_loose=False)
    loose = Simplifier(is_loose=True)
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        schema = _arguments_schema(function, simplifier=strict if function.strict else loose)
        arguments = _json_rule(schema, lenient=not function.strict)
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {arguments}")
    return "\n".join(rules)


def for_calls(functions: Sequence[Function], parallel: bool) -> Grammar:
    return _grammar(partial(_calls_lark, functions, parallel), field="tools")


def check_each_call(functions: Sequence[Function]) -> None:
    """Refuse the first function whose schema is wrong, by its name."""
    for function in functions:
        if problem := _problem(for_calls([function], parallel=False).lark):
            raise InvalidRequestError("tools", f"in {function.name}, {problem}")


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
