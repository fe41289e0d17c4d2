"""What requests name by id: grammars, images and adapters. They load on other threads, so no step waits for one."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from octavo_proto.steps import Load, Loaded, Resource
from octavo_runtime.errors import first_line


class ServerFaultError(RuntimeError):
    """A load failed, and not because of what the request asked for."""


class Loader(NamedTuple):
    """For one kind of resource. A client reads its errors, so they must show no path."""

    start: Callable[[Any], Future[Any]]
    may_cancel: bool = True


class _Entry(NamedTuple):
    outcome: Future[Any]
    may_cancel: bool


class Resources:
    def __init__(self) -> None:
        self.loaders: dict[type[Resource], Loader] = {}  # this rank skips a kind that has none
        self.unreported: set[int] = set()  # the ids whose outcome the engine is waiting for
        self._entries: dict[int, _Entry] = {}

    def load(self, message: Load) -> None:
        for forgotten in message.forget:
            self._entries.pop(forgotten, None)
            self.unreported.discard(forgotten)
        if loader := self.loaders.get(type(message.resource)):
            self._entries[message.id] = _Entry(loader.start(message.resource), may_cancel=loader.may_cancel)
            self.unreported.add(message.id)

    def take_loaded(self) -> list[Loaded]:
        """The outcomes that are new since the last call. A resource that failed is forgotten."""
        answers = []
        for finished in [each for each in self.unreported if self[each].done()]:
            self.unreported.remove(finished)
            answer = Loaded(id=finished)
            if error := self[finished].exception():
                del self._entries[finished]
                answer.error = first_line(error)
                answer.is_model_fault = isinstance(error, ServerFaultError)
            answers.append(answer)
        return answers

    def __getitem__(self, resource_id: int) -> Future[Any]:
        """Only rank 0 is sure to have finished loading what a step names."""
        return self._entries[resource_id].outcome

    def reset(self) -> None:
        for entry in self._entries.values():
            if entry.may_cancel:
                entry.outcome.cancel()
        self._entries.clear()
        self.unreported.clear()
