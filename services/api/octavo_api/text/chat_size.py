"""How much a request gives a chat template. One `tojson` of it holds the interpreter, and cannot be stopped."""

from collections.abc import Mapping

from octavo_api.errors import InvalidRequestError

MAX_VALUES = 1 << 19
MAX_CHARACTERS = 1 << 24
_WHOLE = "with the tools and template variables, they have"


def checked_size(*values: object) -> int:
    """The JSON values and characters in them. Indentation counts too, since a template may write it."""
    num_values = 0
    num_characters = 0
    level = list(values)
    depth = 0
    while level:
        num_values += len(level)
        if num_values > MAX_VALUES:
            raise InvalidRequestError("messages", f"{_WHOLE} more than {MAX_VALUES} JSON values")
        below: list[object] = []
        for item in level:
            num_characters += depth
            if isinstance(item, str):
                num_characters += len(item)
            elif isinstance(item, Mapping):
                num_characters += sum(len(str(key)) for key in item)
                below += item.values()
            elif isinstance(item, list | tuple):
                below += item
        if num_characters > MAX_CHARACTERS:
            raise InvalidRequestError("messages", f"{_WHOLE} more than {MAX_CHARACTERS} characters")
        level = below
        depth += 1
    return num_values + num_characters
