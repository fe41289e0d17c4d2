"""The tools of a conversation, which its turns may load, add and remove."""

import msgspec

from octavo_api.errors import InvalidRequestError
from octavo_api.http.routes import Json


class Toolbox:
    """A template has one place for tools, so it is given those that are on offer after the last turn."""

    def __init__(self, tools: list[Json]) -> None:
        self._defined: dict[str, Json] = {}  # as a conversation's functions, by name
        self._offered: dict[str, None] = {}  # an ordered set
        for tool in tools:
            name = self._define(tool)
            if not tool.get("defer_loading"):
                self._offered[name] = None

    def functions(self, chosen: str) -> list[Json]:
        """The tool that `tool_choice` names is among them even if it is deferred."""
        names = self._offered | ({chosen: None} if chosen in self._defined else {})
        return [self._defined[name] for name in names]

    def load(self, name: str) -> str:
        """Offer a tool, and return what the turn says in its block's place."""
        if name not in self._defined:
            raise InvalidRequestError("messages", f"a tool_reference names {name!r}, which is not among the tools")
        self._offered[name] = None
        return f"The tool {name} is now available."

    def change(self, block: Json) -> str:
        """Carry out a `tool_addition` or a `tool_removal`, and return what the turn says in its place."""
        match block:
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self.load(name)
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(tool)}}:
                return self.load(self._define(tool))
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._offered.pop(name, None)
                return f"The tool {name} is no longer available."
        problem = f"a {block['type']} needs a tool_reference, or to add one a tool_definition; Octavo hosts no tools"
        raise InvalidRequestError("messages", problem)

    def _define(self, tool: Json) -> str:
        if tool.get("type") not in (None, "custom"):
            problem = f"Octavo hosts no tools, such as {tool['type']!r}: leave it out, or give it an input_schema"
            raise InvalidRequestError("tools", problem)
        name = tool.get("name")
        if not isinstance(name, str):
            raise InvalidRequestError("tools", "the name of a tool must be a string")
        function = {
            "name": name,
            "description": _description(tool),
            "strict": tool.get("strict"),
            "parameters": tool.get("input_schema"),
        }
        self._defined[name] = {"type": "function", "function": function}
        return name


def _description(tool: Json) -> object:
    """With its examples, for which no template has a place."""
    description = tool.get("description")
    examples = tool.get("input_examples")
    if not examples:
        return description
    if not isinstance(examples, list) or not isinstance(description, str | None):
        raise InvalidRequestError("tools", "a tool's input_examples must be a list, and its description a string")
    lines = [f"Example input: {msgspec.json.encode(example).decode()}" for example in examples]
    return "\n".join([description, *lines] if description else lines)
