"""A call's requests are all checked before any runs, so most of them wait. They do so in little memory."""

from functools import cached_property
from typing import Any

from octavo_api.requests.prepared import PreparedRequest
from octavo_proto import engine_pb2 as pb


class PackedRequest(PreparedRequest):
    """It has a message only from its submission to its end, and shares what is equal with the rest of its call."""

    def __init__(self, request: PreparedRequest, shared: dict[Any, Any]) -> None:
        """This uses `request` up. `shared` is one dict for the whole call."""
        vars(self).update(vars(request))
        self.drop_message()
        request.message.ClearField("prompt_tokens")
        rest = request.message.SerializeToString(deterministic=True)
        self._rest_of_message: bytes = shared.setdefault(rest, rest)
        self.hidden_tokens = shared.setdefault(request.hidden_tokens, request.hidden_tokens)

    @cached_property
    def message(self) -> pb.Request:  # type: ignore[override]
        message = pb.Request.FromString(self._rest_of_message)
        message.prompt_tokens.extend(self.prompt_tokens)
        return message

    def drop_message(self) -> None:
        vars(self).pop("message", None)
