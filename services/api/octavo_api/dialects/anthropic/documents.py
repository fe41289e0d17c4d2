"""Documents and search results, as the parts of a chat's message."""

from octavo_api.dialects.translation import Json
from octavo_api.errors import InvalidRequestError


def parts_of(block: Json) -> list[object]:
    """Its labels, a line each, and then its text and images."""
    match block:
        case {"type": "search_result", "content": list(content)}:
            return _labels(block, "title", "source") + content
        case {"type": "document", "source": {"type": "text", "data": str(text)} | {"content": str(text)}}:
            return [*_labels(block, "title", "context"), text]
        case {"type": "document", "source": {"type": "content", "content": list(content)}}:
            return _labels(block, "title", "context") + content
        case {"type": "document"}:
            problem = "a document needs a source of the type text or content: Octavo reads no PDF and stores no files"
            raise InvalidRequestError("messages", problem)
    raise InvalidRequestError("messages", "a search_result needs a list of text blocks as its content")


def _labels(block: Json, *keys: str) -> list[object]:
    return [f"{key.capitalize()}: {block[key]}" for key in keys if block.get(key)]
