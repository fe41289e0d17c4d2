"""The tools of a response, as the functions of a chat."""

from typing import Any, Literal, NamedTuple

from octavo_api.dialects.translation import Json
from octavo_api.errors import InvalidRequestError
from octavo_api.text.tools import MAX_TOOLS

CUSTOM_KEY = "input"  # a custom tool takes one text, which the model writes as this argument
MAX_NAME_CHARACTERS = 256  # of a chat's function

CallType = Literal["function_call", "custom_tool_call"]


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
        self.functions: dict[str, Json] = {}
        for tool in tools:
            self._add(tool, namespace=None)

    def _add(self, tool: object, namespace: str | None) -> None:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                for member in members:
                    self._add(member, namespace=name)
            case {"type": "function", "name": str(name), **others}:
                fields = {key: others.get(key) for key in ("description", "parameters", "strict")}
                self._define(OwnTool(name, namespace, "function_call"), fields)
            case {"type": "custom", "name": str(name), **others}:
                self._define(OwnTool(name, namespace, "custom_tool_call"), _as_function(others))
            case {"type": "function" | "custom" | "namespace"}:
                raise InvalidRequestError("tools", "each needs its name beside its type, and a namespace its tools")
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else None
                problem = (
                    f"Octavo hosts no tools, such as {kind!r}: leave it out, or send a function and run it yourself"
                )
                raise InvalidRequestError("tools", problem)

    def _define(self, tool: OwnTool, fields: Json) -> None:
        name = full_name(tool.name, tool.namespace)
        if len(name) > MAX_NAME_CHARACTERS:
            problem = f"a name, with its namespace, has {len(name)} characters, and the most is {MAX_NAME_CHARACTERS}"
            raise InvalidRequestError("tools", problem)
        if self.own_tools.setdefault(name, tool) != tool:
            raise InvalidRequestError("tools", f"two different ones have the name {name!r}")
        if len(self.own_tools) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"with the members of namespaces, there are more than {MAX_TOOLS}")
        self.functions[name] = {"type": "function", "function": {"name": name, **fields}}


def _as_function(custom: dict[Any, Any]) -> Json:
    """Open models know only functions. The grammar of a custom tool's text is shown to the model, and not enforced."""
    description = "The tool's whole input, as plain text."
    match custom.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            description += f" It must match this {syntax} grammar:\n{definition}"
    properties = {CUSTOM_KEY: {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": [CUSTOM_KEY]}
    return {"description": custom.get("description"), "parameters": parameters}
