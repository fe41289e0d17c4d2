"""A thought's signature, without which clients do not send the thought back. It proves nothing, and hides nothing."""

import base64

SHOWN = "octavo"
_OMITTED = "octavo:"


def carrying(thought: str) -> str:
    """For a thought that a reply omits. Gateways store nothing, so only its signature can bring it back."""
    return _OMITTED + base64.b64encode(thought.encode()).decode()


def thought_in(signature: object) -> str:
    """Nothing if it carries none, as another service's does not."""
    if not isinstance(signature, str) or not signature.startswith(_OMITTED):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_OMITTED)).decode()
    except ValueError:
        return ""
