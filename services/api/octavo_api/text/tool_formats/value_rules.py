"""The walk through a schema, for formats that nest values in a syntax of their own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from octavo_api.text.parsers.message import Schema
from octavo_api.text.tool_formats.lark import Lark, json_rule
from octavo_api.text.tool_formats.schemas import options_of, resolved, standalone, types_of

MAX_DEPTH = 100  # of a value that is read
_DEEPEST_SCHEMA = 6  # below this, a grammar allows any value; a schema may refer to itself


@dataclass
class ValueRules(ABC):
    """Writes the grammar of one tool's arguments."""

    lark: Lark
    mark: str  # the format's own token, which ends a string
    root: Schema
    lenient: bool
    # By a schema's identity and depth. Each is kept, so that no other takes its identity.
    _written: dict[tuple[int, int], tuple[Schema, str]] = field(default_factory=dict)

    def value(self, schema: object, depth: int) -> str:
        own = resolved(schema, self.root)
        key = id(own), depth
        if key not in self._written:
            self._written[key] = own, self._new_value(own, depth)
        return self._written[key][1]

    def _new_value(self, own: Schema, depth: int) -> str:
        types = types_of(own, self.root)
        if not types or depth > _DEEPEST_SCHEMA:
            return self._any_value()
        if types != {"object"} and (options := options_of(own, self.root)):
            return self.lark.rule(" | ".join(self.value(option, depth + 1) for option in options))
        return self.lark.rule(" | ".join(self._of_type(kind, own, depth) for kind in sorted(types)))

    def _scalar(self, kind: str, own: Schema) -> str:
        return self.lark.rule(json_rule({**standalone(self.lark, own, self.root), "type": kind}, self.lenient))

    @abstractmethod
    def _of_type(self, kind: str, own: Schema, depth: int) -> str: ...

    @abstractmethod
    def _any_value(self) -> str: ...
