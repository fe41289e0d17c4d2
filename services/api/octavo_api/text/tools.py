"""Tools as OpenAI describes them."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

MAX_TOOLS = 2048


class Function(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(NamedTuple):
    key: str  # of the argument that it is for
    syntax: Literal["lark", "regex"]
    definition: str


class TextFunction(Function):
    """Its one argument is a text that must match a grammar. A chat cannot ask for one, and no template sees it."""

    text_format: TextFormat = Field(exclude=True)


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool
