"""JSON schemas as people write them, made into ones that llguidance takes."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

MAX_TRIALS = 1024  # of a request's patterns and formats, each of which is compiled by itself

# Keywords whose values hold schemas: by name, or else alone or in a list.
_NAMED_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_UNNAMED_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
# Enough to tell a schema from what wraps one.
KEYWORDS = _NAMED_SCHEMAS | _UNNAMED_SCHEMAS | _COUNTS | {"$ref", "const", "enum", "pattern", "required", "type"}

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_NOTES = {"$comment", "description", "examples", "title"}
# Values with which a keyword forbids nothing.
_EMPTY_VALUES: dict[str, tuple[Any, ...]] = {
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "minProperties": (0,),
    "not": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "required": (False,),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "uniqueItems": (False,),
}
# Keywords that mean nothing without one of some others.
_COMPANIONS = {
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}


class Simplifier:
    """Drops what forbids nothing. If `is_loose`, it also drops what llguidance refuses even when it is lenient."""

    def __init__(self, is_loose: bool) -> None:
        self.is_loose = is_loose
        self._verdicts: dict[str, bool] = {}

    def simplified(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.simplified(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        kept = {}
        for keyword, value in schema.items():
            if self._forbids_nothing(keyword, schema) or (self.is_loose and self._is_beyond_us(keyword, value)):
                continue
            kept[keyword] = self._simplified_value(keyword, value)
        if schema.get("patternProperties") and "patternProperties" not in kept:
            kept.pop("additionalProperties", None)  # which would now also apply to what the patterns matched
        return kept

    def _simplified_value(self, keyword: str, value: Any) -> Any:
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            return {name: self.simplified(each) for name, each in value.items()}
        if keyword in _UNNAMED_SCHEMAS:
            return self.simplified(value)
        if keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def _forbids_nothing(self, keyword: str, schema: Mapping[str, Any]) -> bool:
        value = schema[keyword]
        if value is None:  # as serializers write a field that is not set
            return keyword != "const"
        if keyword == "format":  # one that is not known is only a note
            return not self._suits_a_string("format", value)
        if keyword in _COMPANIONS:
            return not _COMPANIONS[keyword] & schema.keys()
        if keyword == "propertyNames" and isinstance(value, dict):
            value = {name: each for name, each in value.items() if name not in _NOTES}
        return value in _EMPTY_VALUES.get(keyword, ())

    def _is_beyond_us(self, keyword: str, value: Any) -> bool:
        if keyword == "pattern":
            return not self._suits_a_string("pattern", value)
        if keyword == "patternProperties":
            return not isinstance(value, dict) or not all(self._suits_a_string("pattern", each) for each in value)
        if keyword == "required":
            return not isinstance(value, list) or not all(isinstance(name, str) for name in value)
        if keyword == "type":
            return not all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
        return False

    def _suits_a_string(self, keyword: str, value: Any) -> bool:
        """Only llguidance knows which patterns and formats it has."""
        lark = "start: %json " + json.dumps({"type": "string", keyword: value})
        if lark not in self._verdicts:
            if len(self._verdicts) == MAX_TRIALS:
                raise ValueError(f"it has more than {MAX_TRIALS} different patterns and formats")
            self._verdicts[lark] = not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
        return self._verdicts[lark]
