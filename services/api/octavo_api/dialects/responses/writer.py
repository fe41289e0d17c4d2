"""A run as a response's items, and as the typed events that build them."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from octavo_api.dialects.blocks import BlocksWriter
from octavo_api.dialects.responses.reader import ResponsesBody
from octavo_api.dialects.responses.tools import CUSTOM_KEY, OwnTool
from octavo_api.generation.run import Delta, Run
from octavo_api.http.errors import failure_of
from octavo_api.http.routes import Json, random_code
from octavo_api.http.streaming import typed_events
from octavo_api.text.parsers.message import Begin, End, Event, Text

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# For each type of item that has a text: the name in its events, and the key of that text when it is done.
_TEXTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponseWriter(BlocksWriter):
    def __init__(self, run: Run, body: ResponsesBody, own_tools: Mapping[str, OwnTool]) -> None:
        super().__init__(run)
        self._body = body
        self._own_tools = own_tools
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._items: list[Json] = []  # those that are done
        self._item: Json = {}
        self._pieces: list[str] = []

    async def whole(self) -> Json:
        (delta,) = await self.run.finished()
        for event in delta.events:
            self.events_for(event)  # which builds the items
        return self._ended(delta)

    def first_events(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def events_for(self, event: Event) -> list[Json]:
        if isinstance(event, Begin):
            return self._begin(event)
        return self._text(event) if isinstance(event, Text) else self._end(event)

    def last_events(self, last: Delta) -> list[Json]:
        response = self._ended(last)
        return [self._event(response["status"], response=response)]

    def ending(self, error: Exception | None) -> bytes:
        if error is None:
            return b""
        status, message, _, _ = failure_of(error)
        problem = {"code": "invalid_prompt" if status == 400 else "server_error", "message": message}
        return typed_events([self._event("failed", response=self._response("failed") | {"error": problem})])

    def _ended(self, last: Delta) -> Json:
        usage = self.run.usage
        is_cut_off = last.finish_reason == "length"
        return self._response("incomplete" if is_cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def _begin(self, event: Begin) -> list[Json]:
        fields: Json
        if event.kind == "content":
            fields = {"type": "message", "role": "assistant", "content": []}
        elif event.kind == "reasoning":
            fields = {"type": "reasoning", "summary": [], "content": []}
        else:
            fields = _empty_call(self._own_tools.get(event.name) or OwnTool(event.name, None, "function_call"))
        self._item = {"id": f"{_ID_PREFIXES[fields['type']]}_{random_code(24)}", "status": "in_progress", **fields}
        self._pieces = []
        events = [self._event("output_item.added", output_index=len(self._items), item=self._item)]
        if "content" in fields:
            events.append(self._within_item("content_part.added", part=self._part("")))
        return events

    def _text(self, event: Text) -> list[Json]:
        self._pieces.append(event.text)
        if self._item["type"] in ("custom_tool_call", "tool_search_call"):  # known only once its JSON is whole
            return []
        return [self._within_item(f"{_TEXTS[self._item['type']][0]}.delta", delta=event.text)]

    def _end(self, event: End) -> list[Json]:
        text = "".join(self._pieces)
        done = self._item | {"status": "completed" if event.is_whole else "incomplete"}
        if done["type"] == "tool_search_call":
            done["arguments"] = msgspec.json.decode(text) if event.is_whole else {}
            return [self._finish(done)]
        name, key = _TEXTS[done["type"]]
        events = []
        if self._item["type"] == "custom_tool_call":
            text = _custom_input(text) if event.is_whole else text
            events.append(self._within_item(f"{name}.delta", delta=text))
        extra = {"name": self._item["name"]} if self._item["type"] == "function_call" else {}
        events.append(self._within_item(f"{name}.done", **{key: text}, **extra))
        if "content" in done:
            events.append(self._within_item("content_part.done", part=self._part(text)))
            done["content"] = [self._part(text)]
        else:
            done[key] = text
        return [*events, self._finish(done)]

    def _finish(self, item: Json) -> Json:
        self._items.append(item)
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _within_item(self, name: str, /, **fields: Any) -> Json:
        if "content" in self._item:
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        """It echoes the request's settings."""
        body = self._body
        return {
            "id": self.run.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.run.model,
            **self.run.replay,
            "output": list(self._items),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": body.reasoning.model_dump(),
            "temperature": body.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": body.top_p,
            "truncation": body.truncation,
        }


def _empty_call(tool: OwnTool) -> Json:
    fields: Json = {"type": tool.call_type, "call_id": f"call_{random_code()}"}
    if tool.call_type == "tool_search_call":
        return fields | {"execution": "client", "arguments": {}}
    if tool.namespace:
        fields["namespace"] = tool.namespace
    _, key = _TEXTS[tool.call_type]
    return fields | {"name": tool.name, key: ""}


def _custom_input(arguments: str) -> str:
    found = msgspec.json.decode(arguments).get(CUSTOM_KEY)
    return found if isinstance(found, str) else arguments
