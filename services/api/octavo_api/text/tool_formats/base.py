"""What the gateway asks of a format."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

from octavo_api.text.parsers.message import Schema, Stage
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_api.text.tool_formats.arguments import Arguments
from octavo_api.text.tool_formats.lark import Lark
from octavo_api.text.tool_formats.text_grammars import TextGrammar


class Signature(NamedTuple):
    """A tool, as a grammar needs it."""

    name: str
    schema: Schema
    is_strict: bool
    text: TextGrammar | None = None  # of its one argument, which then stands for the schema

    def rule(self, lark: Lark, syntax: Arguments) -> str:
        """For its arguments."""
        if self.text:
            return syntax.text_rule(lark, self.text)
        return syntax.rule(lark, self.schema, lenient=not self.is_strict)


class Allowed(NamedTuple):
    """What an output may be, after any thought."""

    tools: Sequence[Signature] = ()
    parallel: bool = False
    text: bool = False  # any text, before calls or in place of them
    answer: str = ""  # a rule for what may come in place of calls


class ToolFormat(Protocol):
    frames_all: ClassVar[bool]  # and not only calls

    @property
    def literals(self) -> str:
        """All its fixed text. The parser must see the tokens in it, even special ones."""

    def stages(self, thinking: Reasoning | None, may_call: bool, is_forced: bool = False) -> list[Stage]: ...

    def rule(self, lark: Lark, thinking: Reasoning | None, allowed: Allowed) -> str:
        """For a whole output."""

    def answer_start(self, thinking: Reasoning) -> Reasoning:
        """Marks that enclose all that comes before the answer's text."""
