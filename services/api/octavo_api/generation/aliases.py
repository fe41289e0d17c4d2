"""Which of an alias's models a request gets. Every gateway chooses alike, and none stores anything."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

_MAX_PARTS = 256  # of a message, that count towards its key


def choose(weights: Mapping[str, float], key: bytes) -> str:
    """Weighted rendezvous hashing. A score depends on no other model's weight, so raising one only draws keys to it."""
    digest = hashlib.sha256(key).digest()

    def score(name: str) -> float:
        bits = int.from_bytes(hashlib.sha256(digest + name.encode(errors="replace")).digest()[:6])
        return weights[name] / -math.log((bits + 0.5) / 2**48)

    return max(weights, key=score)


def conversation_key(fields: Mapping[str, Any], body: bytes) -> bytes:
    """What all turns of a conversation have in common, in any dialect. `fields` is the parsed `body`.

    The system prompt is left out, since clients put the time or retrieved passages there.
    """
    if isinstance(given := fields.get("prompt_cache_key"), str) and given:
        return given.encode(errors="replace")
    turns = fields.get("messages") or fields.get("input")
    for turn in turns if isinstance(turns, list) else [{"role": "user", "content": turns}]:
        match turn:
            case {"role": "user", "content": str() | list() as content}:
                text = content if isinstance(content, str) else "".join(map(_substance, content[:_MAX_PARTS]))
                return f"{fields.get('user') or ''}\n{text}".encode(errors="replace")
    return body


def _substance(part: object) -> str:
    """Without marks such as `cache_control`, which clients move from turn to turn."""
    match part:
        case (
            {"text": str(text)}
            | {"image_url": str(text) | {"url": str(text)}}
            | {"source": {"data": str(text)} | {"url": str(text)}}
        ):
            return text
    return ""
