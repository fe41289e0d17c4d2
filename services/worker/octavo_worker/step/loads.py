"""The engine's images and adapters, by id. They load on other threads, so that no step waits for one."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from octavo_proto.steps import Load, LoadAdapter, Loaded
from octavo_runtime.errors import first_line
from octavo_worker.adapters.reading import UnfitAdapterError
from octavo_worker.parallel.agreement import Agreement

log = logging.getLogger(__name__)


class _AdapterFilesError(RuntimeError):
    """Some rank found them missing, changed or damaged."""


def _on_all_ranks(loader: Callable[[Load], Any], agreement: Agreement, message: Load) -> Any:
    """It fails on every rank if it does on any, since the engine hears from rank 0 alone."""
    loaded = None
    problem = None
    try:
        loaded = loader(message)
    except Exception as error:  # the other ranks wait for an answer, whatever happened
        problem = error
        log.warning("rank %d could not load an adapter: %s", agreement.rank, first_line(error))
    (failed_rank,) = agreement.highest([agreement.rank if problem else -1])
    if failed_rank < 0:
        return loaded
    del loaded  # or the traceback would keep it
    if isinstance(problem, UnfitAdapterError):
        raise problem
    raise _AdapterFilesError(f"rank {failed_rank} of the worker could not load the adapter, and its log says why")


def _answer(load_id: int, error: BaseException | None) -> Loaded:
    """A client reads it, so it has no path and none of a library's words."""
    if error is None:
        return Loaded(id=load_id)
    if isinstance(error, UnfitAdapterError):
        return Loaded(id=load_id, error=f"the adapter {error.problem}")
    if isinstance(error, _AdapterFilesError):
        return Loaded(id=load_id, error=str(error), is_model_fault=True)
    log.warning("could not encode an image: %s", first_line(error))
    return Loaded(id=load_id, error="the worker could not encode an image, and its log says why", is_model_fault=True)


class Loads:
    def __init__(self, loaders: Mapping[type[Load], Callable[[Any], Any]]) -> None:
        """This rank skips a kind that has no loader."""
        self._loaders = dict(loaders)
        if loader := loaders.get(LoadAdapter):
            self._loaders[LoadAdapter] = partial(_on_all_ranks, loader, Agreement(thread="adapters"))
        self._threads = {kind: ThreadPoolExecutor(max_workers=1, thread_name_prefix=kind.__name__) for kind in loaders}
        self._loaded: dict[int, Future[Any]] = {}
        self._adapters: set[int] = set()  # the ids of those in `_loaded`
        self.unreported: set[int] = set()  # those whose outcome the engine is waiting for

    def load(self, message: Load) -> None:
        for forgotten in message.forget:
            self._loaded.pop(forgotten, None)
            self._adapters.discard(forgotten)
            self.unreported.discard(forgotten)
        if loader := self._loaders.get(type(message)):
            self._loaded[message.id] = self._threads[type(message)].submit(loader, message)
            self.unreported.add(message.id)
            if isinstance(message, LoadAdapter):
                self._adapters.add(message.id)

    def take_loaded(self) -> list[Loaded]:
        """The outcomes that are new since the last call."""
        answers = []
        for finished in [each for each in self.unreported if self._loaded[each].done()]:
            self.unreported.remove(finished)
            if error := self._loaded[finished].exception():
                del self._loaded[finished]
                self._adapters.discard(finished)
            answers.append(_answer(finished, error))
        return answers

    def get(self, load_id: int) -> Any:
        """None if it was skipped. Other ranks than 0 may still be hearing that all have loaded it, so this may wait."""
        return self._loaded[load_id].result() if load_id in self._loaded else None

    def reset(self) -> None:
        # Not an adapter's, since another rank may have begun it, and would wait for this one.
        for load_id in self._loaded.keys() - self._adapters:
            self._loaded[load_id].cancel()
        self._adapters.clear()
        self._loaded.clear()
        self.unreported.clear()
