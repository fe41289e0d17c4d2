"""A run as Anthropic's content blocks, and as the events that build them."""

import msgspec

from octavo_api.dialects.anthropic.reader import MessagesBody, signature_carrying
from octavo_api.dialects.blocks import BlocksWriter
from octavo_api.errors import ContextLengthError
from octavo_api.generation.run import Delta, Run
from octavo_api.http.errors import failure_of
from octavo_api.http.routes import Json, random_code
from octavo_api.http.streaming import typed_events
from octavo_api.text.parsers.message import Begin, Block, Event, Text, blocks_of

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_SIGNATURE = "octavo"  # clients send a thought back only if it has one. It proves nothing.


def describe(error: Exception) -> Json:
    status, message, _, _ = failure_of(error)
    if isinstance(error, ContextLengthError):  # its clients compact a conversation when they read these words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


class MessageWriter(BlocksWriter):
    def __init__(self, run: Run, body: MessagesBody) -> None:
        super().__init__(run)
        self._omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._index = -1  # of the open block
        self._kind = ""
        self._omitted: list[str] = []

    async def whole(self) -> Json:
        (delta,) = await self.run.finished()
        return self._message(content=list(map(self._content_block, blocks_of(delta.events)))) | self._stop(delta)

    def first_events(self) -> list[Json]:
        message = self._message(content=[]) | {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def events_for(self, event: Event) -> list[Json]:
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

    def last_events(self, last: Delta) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._stop(last), "usage": self._usage()}
        return [ending | self.run.replay, {"type": "message_stop"}]

    def ending(self, error: Exception | None) -> bytes:
        return typed_events([describe(error)] if error else [])

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _message(self, content: list[Json]) -> Json:
        envelope = {"id": self.run.id, "type": "message", "role": "assistant", "model": self.run.model}
        return envelope | self.run.replay | {"content": content, "usage": self._usage()}

    def _stop(self, last: Delta) -> Json:
        run = self.run
        stop_string = last.output.stop_reason if isinstance(last.output.stop_reason, str) else None
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason == "length":
            is_full = run.usage.total_tokens >= run.limits.max_model_len
            is_cut_early = is_full and run.usage.completion_tokens != run.requests[0].params.max_tokens
            reason = "model_context_window_exceeded" if is_cut_early else "max_tokens"
        else:
            reason = "stop_sequence" if stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> Json:
        """Its input tokens are those that were not cached."""
        usage = self.run.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _signature(self, thought: str) -> str:
        return signature_carrying(thought) if self._omits_thoughts else _SIGNATURE

    def _content_block(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            signature = self._signature(block.text) if block.is_whole else ""
            return {"type": "thinking", "thinking": "" if self._omits_thoughts else block.text, "signature": signature}
        arguments = msgspec.json.decode(block.text) if block.is_whole else {}
        return {"type": "tool_use", "id": f"toolu_{random_code(24)}", "name": block.name, "input": arguments}
