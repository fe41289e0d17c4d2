"""From `lora_request` to what an engine is told."""

import os
from collections.abc import Sequence

from octavo.lora.request import LoRARequest
from octavo_api.generation.processor import describe_adapter
from octavo_api.settings import TextSettings
from octavo_proto import engine_pb2 as pb
from octavo_runtime.errors import StartupError

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class Adapters:
    """A request's files are read once, which vLLM's users count on. A new name or number reads them again."""

    def __init__(self, settings: TextSettings) -> None:
        self._settings = settings
        self._known: dict[LoRARequest, pb.Adapter] = {}

    def for_each(self, count: int, requests: LoRARequests) -> list[pb.Adapter | None]:
        listed = list(requests) if isinstance(requests, list | tuple) else [requests] * count
        if len(listed) != count:
            raise ValueError(f"lora_request: there are {len(listed)} for {count} prompts")
        return list(map(self.find, listed))

    def find(self, request: object) -> pb.Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ValueError(f"lora_request: expected a LoRARequest, not {type(request).__name__}")
        if not self._settings.enable_lora:
            raise ValueError("lora_request: it needs a model that was made with enable_lora=True")
        if request not in self._known:
            try:
                self._known[request] = describe_adapter(os.fspath(request.lora_path), self._settings)
            except StartupError as error:
                raise ValueError(f"lora_request: {error}") from None
        return self._known[request]
