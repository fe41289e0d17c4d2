"""The tools of a response, as the functions of a conversation."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from octavo_api.errors import InvalidRequestError
from octavo_api.http.routes import Json
from octavo_api.text.tools import MAX_TOOLS, Function, TextFormat, TextFunction

CUSTOM_KEY = "input"  # a custom tool takes one text, which the model writes as this argument
SEARCH = "tool_search"  # the function that a search by the client is offered as
MAX_NAME_CHARACTERS = 256  # of a conversation's function

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]


class OwnTool(NamedTuple):
    """What a function's name stands for."""

    name: str
    namespace: str | None
    call_type: CallType  # of the item that calls it


def full_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """Each tool is checked against the limits as it is added, since a namespace repeats its name in every member."""

    def __init__(self, tools: list[Json]) -> None:
        self.own_tools: dict[str, OwnTool] = {}
        self._functions: dict[str, Json] = {}
        self._text_formats: dict[str, TextFormat | None] = {}
        self._deferred: set[str] = set()
        self._namespace_descriptions: dict[str | None, str] = {}
        self.add(tools)

    def add(self, tools: Sequence[object]) -> list[str]:
        """Returns the names of their functions."""
        return [name for tool in tools for name in self._add(tool, namespace=None)]

    def load(self, tools: list[object]) -> str:
        """Offer the tools that a search found, and return its result for the model."""
        names = self.add(tools)
        self._deferred.difference_update(names)
        return f"These tools are now available: {', '.join(names)}" if names else "No tools were found."

    def functions(self, chosen: str) -> list[Json]:
        """Those on offer after the last item. A deferred one is hidden only where a search could load it."""
        can_search = any(tool.call_type == "tool_search_call" for tool in self.own_tools.values())
        hidden = self._deferred - {chosen} if can_search else set()
        untold = dict(self._namespace_descriptions)  # each is told once, by its first member
        return [
            _with_preface(function, untold.pop(self.own_tools[name].namespace, ""))
            for name, function in self._functions.items()
            if name not in hidden
        ]

    def with_grammar(self, function: Function) -> Function:
        """One of `functions`, once its conversation has checked it."""
        text_format = self._text_formats.get(function.name)
        return TextFunction(**dict(function), text_format=text_format) if text_format else function

    def _add(self, tool: object, namespace: str | None) -> list[str]:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members), **others} if namespace is None:
                if (description := others.get("description")) and isinstance(description, str):
                    self._namespace_descriptions[name] = f"About the tools of {name}: {description}"
                return [each for member in members for each in self._add(member, namespace=name)]
            case {"type": "function", "name": str(name), **others}:
                own = OwnTool(name, namespace, "function_call")
                fields = {key: others.get(key) for key in ("description", "parameters", "strict")}
            case {"type": "custom", "name": str(name), **others}:
                own = OwnTool(name, namespace, "custom_tool_call")
                text_format = self._text_formats[full_name(name, namespace)] = _text_format(others.get("format"))
                fields = _as_function(others.get("description"), text_format)
            case {"type": "tool_search", "execution": "client", **others} if namespace is None:
                own = OwnTool(SEARCH, namespace, "tool_search_call")
                fields = {key: others.get(key) for key in ("description", "parameters")}
            case {"type": "tool_search"}:
                raise InvalidRequestError("tools", 'Octavo hosts no tools: a tool_search needs the execution "client"')
            case {"type": "function" | "custom" | "namespace"}:
                raise InvalidRequestError("tools", "each needs its name beside its type, and a namespace its tools")
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else None
                advice = "leave it out, or send a function and run it yourself"
                raise InvalidRequestError("tools", f"Octavo hosts no tools, such as {kind!r}: {advice}")
        return [self._define(own, fields, is_deferred=bool(others.get("defer_loading")))]

    def _define(self, tool: OwnTool, fields: Json, is_deferred: bool) -> str:
        name = full_name(tool.name, tool.namespace)
        if len(name) > MAX_NAME_CHARACTERS:
            problem = f"a name, with its namespace, has {len(name)} characters, and the most is {MAX_NAME_CHARACTERS}"
            raise InvalidRequestError("tools", problem)
        if self.own_tools.setdefault(name, tool) != tool:
            raise InvalidRequestError("tools", f"two different ones have the name {name!r}")
        if len(self.own_tools) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"with the members of namespaces, there are more than {MAX_TOOLS}")
        if is_deferred and name not in self._functions:
            self._deferred.add(name)
        elif not is_deferred:
            self._deferred.discard(name)
        self._functions[name] = {"type": "function", "function": {"name": name, **fields}}
        return name


def _with_preface(tool: Json, preface: str) -> Json:
    """A description that is no text is left for the conversation to refuse."""
    description = tool["function"]["description"] or ""
    if not preface or not isinstance(description, str):
        return tool
    return tool | {"function": tool["function"] | {"description": f"{preface}\n\n{description}".rstrip()}}


def _text_format(given: object) -> TextFormat | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            return TextFormat(key=CUSTOM_KEY, syntax=syntax, definition=definition)
    raise InvalidRequestError("tools", "a custom tool's format must be text, or a grammar in lark or regex")


def _as_function(description: object, text_format: TextFormat | None) -> Json:
    """Open models know only functions."""
    of_input = "The tool's whole input, as plain text."
    if text_format:
        of_input += f" It must match this {text_format.syntax} grammar:\n{text_format.definition}"
    properties = {CUSTOM_KEY: {"type": "string", "description": of_input}}
    parameters = {"type": "object", "properties": properties, "required": [CUSTOM_KEY]}
    return {"description": description, "parameters": parameters}
