"""Puts each result with its call. Many templates show no ids, so that only its place says whose a result is."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from octavo_api.text.templates.capabilities import Json


@dataclass
class _Call:
    fields: Json
    results: list[Json] = field(default_factory=list)  # more than one if a tool reported in parts


def paired(conversation: list[Json], keeps_lone_results: bool) -> list[Json]:
    """Results follow their calls' message, in the calls' order, and each pair has an id of its own.

    Calls with no result come last in their message. A result with no call stays where it is, or becomes a user's text.
    """
    calls = [[_Call(call) for call in message.get("tool_calls", ())] for message in conversation]
    lone = _assign_results(conversation, calls)
    ids = _UniqueIds()
    messages: list[Json] = []
    for index, (message, its_calls) in enumerate(zip(conversation, calls, strict=True)):
        if index in lone:
            messages.append(message if keeps_lone_results else as_users_text([message]))
        elif its_calls:
            messages += _with_results(message, its_calls, ids)
        elif message["role"] != "tool":
            messages.append(message)
    return messages


def as_users_text(results: list[Json]) -> Json:
    """In one message, since some templates want the roles to alternate."""
    return {"role": "user", "content": "\n".join(f"Tool result: {result['content']}" for result in results)}


def _assign_results(conversation: list[Json], calls: list[list[_Call]]) -> set[int]:
    """By id, and failing that by place. Returns the indices of the results that have no call."""
    by_id: dict[str, deque[_Call]] = {}  # of the latest message with that id, since clients reuse ids in later turns
    unmatched: dict[int, list[int]] = defaultdict(list)  # results, by the message that they directly follow
    lone: set[int] = set()
    followed = -1
    for index, message in enumerate(conversation):
        if message["role"] != "tool":
            followed = index
            by_id |= _by_id(calls[index])
        elif candidates := by_id.get(str(message.get("tool_call_id", ""))):
            call = candidates.popleft() if len(candidates) > 1 else candidates[0]
            call.results.append(message)
        else:
            unmatched[followed].append(index)
    for followed, indices in unmatched.items():
        unanswered = [call for call in calls[followed] if not call.results] if followed >= 0 else []
        lone.update(_assign_by_place({index: conversation[index] for index in indices}, unanswered))
    return lone


def _by_id(calls: list[_Call]) -> dict[str, deque[_Call]]:
    found: dict[str, deque[_Call]] = defaultdict(deque)
    for call in calls:
        if call_id := call.fields.get("id"):
            found[str(call_id)].append(call)
    return found


def _assign_by_place(results: dict[int, Json], calls: list[_Call]) -> list[int]:
    """A result that names its tool takes that tool's next call. Returns the indices of those that are left over."""
    by_name: dict[str, deque[_Call]] = defaultdict(deque)
    for call in calls:
        by_name[str(call.fields["function"]["name"])].append(call)
    nameless = []
    for index, result in results.items():
        if candidates := by_name.get(str(result.get("name"))):
            candidates.popleft().results.append(result)
        else:
            nameless.append(index)
    unanswered = [call for call in calls if not call.results]
    for call, index in zip(unanswered, nameless, strict=False):
        call.results.append(results[index])
    return nameless[len(unanswered) :]


class _UniqueIds:
    """An id depends only on those before it, so that a longer conversation keeps its prefix."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._spare: Iterator[str] = (f"c{n:08d}" for n in itertools.count())  # of the form that Mistral insists on

    def take(self, wanted: Any) -> Any:
        while not wanted or str(wanted) in self._used:
            wanted = next(self._spare)
        self._used.add(str(wanted))
        return wanted


def _with_results(message: Json, calls: list[_Call], ids: _UniqueIds) -> list[Json]:
    ordered = []
    results = []
    for call in sorted(calls, key=lambda call: not call.results):
        call_id = ids.take(call.fields.get("id"))
        ordered.append(call.fields | {"id": call_id})
        if call.results:
            content = "\n\n".join(result["content"] for result in call.results)
            results.append(call.results[0] | {"tool_call_id": call_id, "content": content})
    return [message | {"tool_calls": ordered}, *results]
