"""A message as Anthropic's content blocks, and as the events that build them."""

import msgspec

from octavo_api.dialects.anthropic import signatures
from octavo_api.dialects.anthropic.errors import describe
from octavo_api.dialects.runs import Answer, random_code
from octavo_api.dialects.translation import Json
from octavo_api.text.parsers.message import Begin, Block, Event, Text, blocks_of

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}


class MessageWriter:
    def __init__(self, answer: Answer, keeps_events: bool, omits_thoughts: bool) -> None:
        self._answer = answer
        self._events: list[Event] | None = [] if keeps_events else None
        self._index = -1
        self._kind = ""
        self._omits_thoughts = omits_thoughts
        self._omitted: list[str] = []  # of the open block

    def opening(self) -> list[Json]:
        message = self._message(content=[]) | {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def add(self, event: Event) -> list[Json]:
        if self._events is not None:
            self._events.append(event)
            return []
        if isinstance(event, Begin):
            self._index += 1
            self._kind = event.kind
            self._omitted = []
            block = self._content_block(Block(event.kind, event.name))
            return [{"type": "content_block_start", "index": self._index, "content_block": block}]
        if isinstance(event, Text):
            if event.kind == "reasoning" and self._omits_thoughts:
                self._omitted.append(event.text)
                return []
            kind, key = _DELTAS[event.kind]
            return [self._delta({"type": kind, key: event.text})]
        stop = {"type": "content_block_stop", "index": self._index}
        if self._kind != "reasoning":
            return [stop]
        return [self._delta({"type": "signature_delta", "signature": self._signature("".join(self._omitted))}), stop]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def whole(self) -> Json:
        return self._message(content=list(map(self._content_block, blocks_of(self._events or ())))) | self._stop()

    def failure(self, error: Exception) -> Json:
        return describe(error)

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _message(self, content: list[Json]) -> Json:
        answer = self._answer
        return {
            "id": answer.id,
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": content,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        answer = self._answer
        otherwise = "stop_sequence" if answer.stop_string else "end_turn"
        reason = _STOP_REASONS.get(answer.finish_reason or "", otherwise)
        return {
            "stop_reason": "model_context_window_exceeded" if answer.is_out_of_context else reason,
            "stop_sequence": answer.stop_string,
        }

    def _usage(self) -> Json:
        """Its input tokens are those that were not cached."""
        answer = self._answer
        return {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.completion_tokens,
        }

    def _signature(self, thought: str) -> str:
        return signatures.carrying(thought) if self._omits_thoughts else signatures.SHOWN

    def _content_block(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            signature = self._signature(block.text) if block.is_whole else ""
            return {"type": "thinking", "thinking": "" if self._omits_thoughts else block.text, "signature": signature}
        arguments = msgspec.json.decode(block.text) if block.is_whole else {}
        return {"type": "tool_use", "id": f"toolu_{random_code(24)}", "name": block.name, "input": arguments}
