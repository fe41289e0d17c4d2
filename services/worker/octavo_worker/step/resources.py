"""What requests name by id: grammars, images and adapters. They load on other threads, so no step waits for one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from octavo_proto.steps import Load, Loaded, Resource
from octavo_runtime.errors import first_line


class ServerFaultError(RuntimeError):
    """A load failed, and not because of what the request asked for."""


class Loader(NamedTuple):
    """For one kind of resource. A client reads its errors, so they must show no path."""

    start: Callable[[Any], Future[Any]]
    may_cancel: bool = True

    @classmethod
    def on_thread(cls, name: str, load: Callable[[Any], Any], may_cancel: bool = True) -> Self:
        thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)
        return cls(start=lambda resource: thread.submit(load, resource), may_cancel=may_cancel)


def _refuse(resource: Resource) -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_exception(ValueError(f"this worker takes no {type(resource).__name__}"))
    return outcome


class Resources:
    def __init__(self) -> None:
        self.loaders: dict[type[Resource], Loader] = {}  # the parts add their own
        self.unreported: set[int] = set()  # the ids whose outcome the engine is waiting for
        self._entries: dict[int, tuple[Future[Any], Loader]] = {}

    def load(self, message: Load) -> None:
        for forgotten in message.forget:
            self._entries.pop(forgotten, None)
            self.unreported.discard(forgotten)
        loader = self.loaders.get(type(message.resource), Loader(_refuse))
        self._entries[message.id] = loader.start(message.resource), loader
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
        outcome, _ = self._entries[resource_id]
        return outcome

    def reset(self) -> None:
        for outcome, loader in self._entries.values():
            if loader.may_cancel:
                outcome.cancel()
        self._entries.clear()
        self.unreported.clear()
