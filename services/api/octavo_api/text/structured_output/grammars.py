"""From the ways of asking for structured output to one llguidance grammar."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import llguidance
import msgspec
from llguidance.gbnf_to_lark import gbnf_to_lark

from octavo_api.errors import InvalidRequestError
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_api.text.structured_output import grammar_check
from octavo_api.text.structured_output.closed_schemas import Budget, closed
from octavo_api.text.structured_output.json_schemas import Simplifier
from octavo_api.text.structured_output.params import StructuredOutputsParams
from octavo_api.text.tool_formats.base import Allowed, Signature, ToolFormat
from octavo_api.text.tool_formats.json_escapes import check_classes
from octavo_api.text.tool_formats.lark import Lark, json_rule
from octavo_api.text.tool_formats.schemas import list_in, table_in
from octavo_api.text.tool_formats.text_grammars import TextGrammar
from octavo_api.text.tools import Function, TextFunction

MAX_GRAMMAR_BYTES = 1 << 20
_MAX_LARK_BYTES = 3 << 20  # closing its objects can more than double a schema
# GBNF is converted in Python, in time that can grow as the product of these.
MAX_GBNF_BYTES = 1 << 17
MAX_GBNF_RULES = 1024
MAX_TEXT_GRAMMAR_BYTES = 1 << 16  # of all custom tools, whose grammars are rewritten in Python
_NO_ARGUMENTS = {"type": "object", "properties": {}}
# GBNF defines its rules with ::=. The indent spans no lines, or many blank ones would take quadratic time.
_SIGN_OF_LARK = r"(?m)^[^\S\n]*([?!]?start\s*:(?!:=)|%llguidance\b)"


@dataclass(frozen=True)
class Grammar:
    """In llguidance's dialect of Lark."""

    lark: str
    field: str  # the caller's name for it, for error messages
    is_whole: bool = False  # it covers a thought too, and not only the answer
    has_free_text: bool = False  # so that the request's other ends still apply


def _check_size(source: object, limit: int = MAX_GRAMMAR_BYTES) -> None:
    """Of a text, or of anything else as JSON."""
    size = len(source.encode(errors="replace") if isinstance(source, str) else msgspec.json.encode(source))
    if size > limit:
        raise ValueError(f"it takes {size} bytes, and the most is {limit}")


def _grammar(write_lark: Callable[[], str], field: str) -> Grammar:
    try:
        lark = write_lark()
        _check_size(lark, _MAX_LARK_BYTES)
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(field, grammar_check.brief(str(error).partition("\n")[0])) from None
    return Grammar(lark=lark, field=field)


def _from_regex(regex: str) -> str:
    _check_size(regex)
    converted = json.loads(llguidance.grammar_from("regex", regex))
    return str(converted["grammars"][0]["lark_grammar"])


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


def _prepared(schema: dict[str, Any], simplifier: Simplifier, budget: Budget) -> dict[str, Any]:
    """As llguidance should enforce it."""
    prepared: dict[str, Any] = simplifier.simplified(closed(schema, budget))
    if not simplifier.is_loose and '"oneOf"' in json.dumps(prepared):
        # Closing can part options that overlap as written, and an output would then match two of them.
        as_written: dict[str, Any] = simplifier.simplified(schema)
        if grammar_check.report(f"start: {json_rule(as_written, lenient=False)}"):
            return as_written
    return prepared


def _output_lark(params: StructuredOutputsParams, is_loose: bool) -> str:
    if params.regex is not None:
        return _from_regex(params.regex)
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
    simplified = _prepared(schema, Simplifier(is_loose), Budget())
    return f"start: {json_rule(simplified, lenient=is_loose, whitespace=params.whitespace_pattern)}"


def for_output(params: StructuredOutputsParams, field: str, is_loose: bool = False) -> Grammar:
    """If `is_loose`, what cannot be enforced of a schema is skipped."""
    return _grammar(partial(_output_lark, params, is_loose), field)


def _requires_undeclared(schema: Mapping[str, Any]) -> bool:
    """Whether an object's schema requires a property that it does not declare."""
    return any(str(name) not in table_in(schema, "properties") for name in list_in(schema, "required"))


def _arguments_schema(function: Function, simplifier: Simplifier, budget: Budget) -> dict[str, Any]:
    """Closed to other properties where that is safe, since a model would make some up."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    if "properties" in schema and not is_composed:
        schema.setdefault("additionalProperties", _requires_undeclared(schema))
    simplified = _prepared(schema, simplifier, budget)
    return {"type": "object"} | simplified  # its own type may have been dropped


def _text_grammar(function: Function) -> TextGrammar | None:
    if not isinstance(function, TextFunction):
        return None
    key, syntax, definition = function.text_format
    try:
        return TextGrammar(key, _from_regex(definition) if syntax == "regex" else definition)
    except ValueError as error:
        raise ValueError(f"in {function.name}, {error}") from None


@dataclass(frozen=True)
class OutputSyntax:
    """How a model writes, at this point of a chat."""

    tool_format: ToolFormat
    thinking: Reasoning | None
    added_tokens: Mapping[str, int]  # those that its template or its format has

    @property
    def before_answer(self) -> Reasoning | None:
        return self.tool_format.answer_start(self.thinking) if self.thinking else None

    def markers(self, may_call: bool) -> str:
        """Text with the tokens that its parsers must see."""
        marks = self.thinking.marks if self.thinking else ()
        is_framed = may_call or self.tool_format.frames_all
        return " ".join([*marks, *([self.tool_format.literals] if is_framed else [])])


def _signatures(functions: Sequence[Function]) -> list[Signature]:
    """Each schema becomes a rule of its own, so that its `$ref`s keep their meaning."""
    _check_size([function.parameters for function in functions])
    _check_size([each.text_format for each in functions if isinstance(each, TextFunction)], MAX_TEXT_GRAMMAR_BYTES)
    strict = Simplifier(is_loose=False)
    loose = Simplifier(is_loose=True)
    budget = Budget()
    tools = []
    for function in functions:
        schema = _arguments_schema(function, strict if function.strict else loose, budget)
        tools.append(Signature(function.name, schema, is_strict=bool(function.strict), text=_text_grammar(function)))
    check_classes(regex for tool in tools if tool.text for regex in tool.text.regexes)
    return tools


def for_calls(
    functions: Sequence[Function],
    output_syntax: OutputSyntax,
    parallel: bool,
    text: bool = False,
    answer: Grammar | None = None,
) -> Grammar:
    """With `text`, calls are up to the model. `answer` is a JSON schema's grammar, which may come in their place."""

    def write() -> str:
        lark = Lark(output_syntax.added_tokens)
        tools = _signatures(functions)
        of_answer = lark.rule(answer.lark.removeprefix("start: ")) if answer else ""
        allowed = Allowed(tools, parallel=parallel, text=text, answer=of_answer)
        return lark.with_start(output_syntax.tool_format.rule(lark, output_syntax.thinking, allowed))

    return replace(_grammar(write, field="tools"), is_whole=True, has_free_text=text)


def check_each_call(functions: Sequence[Function], output_syntax: OutputSyntax) -> None:
    """Refuse the first function whose schema is wrong, by its name."""
    for function in functions:
        if problem := grammar_check.report(for_calls([function], output_syntax, parallel=False).lark):
            raise InvalidRequestError("tools", f"in {function.name}, {problem}")


def for_worker(grammar: Grammar, output_syntax: OutputSyntax | None) -> str:
    """Lets the model think first, and write whatever else its format puts before an answer."""
    if output_syntax is None or grammar.is_whole:
        return json.dumps({"grammars": [{"lark_grammar": grammar.lark}]})
    lark = Lark(output_syntax.added_tokens)
    outer = lark.with_start(output_syntax.tool_format.rule(lark, output_syntax.thinking, Allowed(answer="@answer")))
    return json.dumps({"grammars": [{"lark_grammar": outer}, {"name": "answer", "lark_grammar": grammar.lark}]})
