"""What an administrator or a trainer may change while the server runs, under vLLM's names.

Each change is checked on every replica, written to the control state, and then awaited on every replica and gateway.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection
from typing import Literal, TypeVar, get_args

from octavo_api.errors import EngineUnavailableError, InvalidRequestError
from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.replica import Replica
from octavo_api.generation.processor import Processor, describe_adapter
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import ADAPTER, ENCODER_CACHE, PAUSE, PREFIX_CACHE, WEIGHTS
from octavo_proto.steps import MemoryTag
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles

log = logging.getLogger(__name__)

PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]

MAX_LOADED_ADAPTERS = 1024
MAX_NAME_CHARACTERS = 256  # of an adapter, or of a version of the weights
_HASH_CHARACTERS = 12  # that name a version which was given no name

T = TypeVar("T")


class Administration:
    """The part of AsyncLLM that changes the server. A wrong argument is an InvalidRequestError, and changes nothing."""

    def __init__(self, processor: Processor, fleet: Fleet) -> None:
        self.processor = processor
        self.fleet = fleet
        self._state = fleet.control.state
        self._updating = asyncio.Lock()  # a worker has room to stage only one set of weights
        fleet.control.on_change = lambda: processor.follow(fleet.control.state)

    # Adapters

    async def add_lora(self, name: str, path: str, load_inplace: bool = False) -> None:
        """Let requests name an adapter as their model. `path` is a folder or a Hub id."""
        _check_name("lora_name", name)
        async with self._change():
            self._check_vacancy(name, load_inplace)
            adapter = await self.check_adapter(path)
            self._check_vacancy(name, load_inplace)  # another call may have come between
            self.fleet.control.write({ADAPTER + name: pb.Entry(adapter=adapter)})
            log.info("loading the adapter %r from %r", name, adapter.source)
            await self._until(pb.MILESTONE_HEARD)

    async def check_adapter(self, path: str) -> pb.Adapter:
        """Have every replica that takes adapters read this one."""
        async with self._change():
            adapter = await _read("lora_path", lambda: describe_adapter(path, self.processor.settings))
            able = [replica for replica in await self.fleet.members() if replica.info.max_loras]
            if not able:
                raise InvalidRequestError("lora_name", "the workers take no adapters: start them with --enable-lora")
            await _check_on_all(able, pb.Ask(check_adapter=adapter), field="lora_path")
            return adapter

    async def remove_lora(self, name: str) -> None:
        """The requests that have named it already still finish."""
        async with self._change():
            if name not in self.processor.adapters:
                raise InvalidRequestError("lora_name", f"the adapter {name[:256]!r} cannot be found", status=404)
            entry = pb.Entry(overrides_flag=name in self.processor.settings.adapter_sources)
            self.fleet.control.write({ADAPTER + name: entry})
            log.info("unloading the adapter %r", name)
            await self._until(pb.MILESTONE_HEARD)

    # Caches. A reset changes the keys of later requests, so it covers every tier and disturbs no running request.

    async def reset_prefix_cache(self) -> None:
        await self._reset(PREFIX_CACHE)

    async def reset_encoder_cache(self) -> None:
        await self._reset(ENCODER_CACHE)

    # Pausing and sleeping

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Hold new requests. Those that have begun are aborted, waited for, or kept until the resumption."""
        await self._pause(mode, level=0, clear_cache=clear_cache)

    async def resume_generation(self) -> None:
        async with self._change():
            if self._state.asleep:
                raise InvalidRequestError(None, "the server is asleep: wake it up, which also resumes it")
            await self._set_pause(None)

    async def is_paused(self) -> bool:
        """Also while it sleeps. As in vLLM, a pause is a sleep of level 0."""
        await self.fleet.until_informed()
        return self._state.pause is not None

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Pause. At level 1 the workers also free their KV caches and move their weights to the host; 2 drops those."""
        _check_choice("level", level, (0, 1, 2))
        await self._pause(mode, level=level, clear_cache=False)

    async def wake_up(self, tags: Collection[WakeTag] | None = None) -> bool:
        """Take back the memory that `tags` names, or all. Once all is back it resumes, and returns True."""
        for tag in tags or ():
            _check_choice("tags", tag, get_args(WakeTag))
        async with self._change():
            pause = self._state.pause
            if pause and tags is not None and (left := self._state.asleep.difference(tags)):
                await self._set_pause(pb.Pause(mode=pause.mode, asleep=sorted(left), drops_weights=pause.drops_weights))
                return False
            await self._set_pause(None)
            return True

    # Weights

    async def update_weights_from_disk(
        self, model_path: str, revision: str | None, weight_version: str | None, abort_all_requests: bool
    ) -> str:
        """Replace all weights with those of a folder or a Hub id, and return the name of their version."""
        if weight_version is not None:
            _check_name("weight_version", weight_version)
        async with self._updating, self._change():
            weights = await _read("model_path", lambda: self._find_weights(model_path, revision))
            weights.aborts = abort_all_requests
            replicas = await self.fleet.members()
            try:
                answers = await _check_on_all(replicas, pb.Ask(stage=weights), field="model_path")
                if len({answer.weights_hash for answer in answers}) > 1:
                    problem = "the replicas read different weights there: is it still being written, or not shared?"
                    raise InvalidRequestError("model_path", problem)
                weights.weights_hash = answers[0].weights_hash
                weights.version = weight_version or weights.weights_hash[:_HASH_CHARACTERS]
                self.fleet.control.write({WEIGHTS: pb.Entry(weights=weights)})
            finally:
                for replica in replicas:
                    replica.control_link.end_staging()
            log.info("changing to the weights of version %r, from %r", weights.version, weights.source)
        async with self._change():  # the time for the old requests to end begins only now
            await self._until(pb.MILESTONE_SWAPPED)
        return weights.version

    async def get_weight_version(self) -> str:
        """That a new request gets."""
        await self.fleet.until_informed()
        return self._state.weights.version

    def _find_weights(self, model_path: str, revision: str | None) -> pb.Weights:
        """A branch is resolved here, so that all replicas read one commit, also after a restart."""
        settings = self.processor.settings
        files = ModelFiles.open(model_path, revision, download_dir=settings.download_dir, token=settings.hf_token)
        if revision and not files.commit:
            raise InvalidRequestError("revision", "it is for a model on the Hub, and model_path is a folder")
        return pb.Weights(source=files.source, revision=files.commit)

    def _check_vacancy(self, name: str, load_inplace: bool) -> None:
        adapters = self.processor.adapters
        if name in self.processor.model_names:
            raise InvalidRequestError("lora_name", f"{name!r} is the model's own name")
        if name in adapters and not load_inplace:
            problem = f"the adapter {name!r} has already been loaded: set load_inplace to replace it"
            raise InvalidRequestError("lora_name", problem)
        if name not in adapters and len(adapters) >= MAX_LOADED_ADAPTERS:
            problem = f"{len(adapters)} adapters are loaded, and the most is {MAX_LOADED_ADAPTERS}: unload one"
            raise InvalidRequestError("lora_name", problem)

    async def _reset(self, cache: str) -> None:
        async with self._change():
            self.fleet.control.write({cache: pb.Entry()})
            await self._until(pb.MILESTONE_HEARD)

    async def _pause(self, mode: PauseMode, level: int, clear_cache: bool) -> None:
        _check_choice("mode", mode, get_args(PauseMode))
        async with self._change():
            pause = pb.Pause(mode=mode, asleep=get_args(MemoryTag) if level else (), drops_weights=level == 2)
            if (earlier := self._state.pause) and earlier.asleep:
                pause.mode = "keep" if mode == "wait" else mode  # no request can finish on a sleeping worker
                if not level or "weights" in earlier.asleep:
                    pause.asleep[:] = pause.asleep[:] or earlier.asleep[:]
                    pause.drops_weights = earlier.drops_weights
            if clear_cache:
                self.fleet.control.write({PREFIX_CACHE: pb.Entry(), ENCODER_CACHE: pb.Entry()})
            await self._set_pause(pause, undo={PAUSE: pb.Entry(pause=earlier)} if level else None)

    async def _set_pause(self, pause: pb.Pause | None, undo: dict[str, pb.Entry] | None = None) -> None:
        self.fleet.control.write({PAUSE: pb.Entry(pause=pause)})
        if pause:
            log.info("pausing, in mode %s; asleep: %s", pause.mode, " and ".join(pause.asleep) or "nothing")
        else:
            log.info("resuming")
        await self._until(pb.MILESTONE_RESTED, undo)

    @contextlib.asynccontextmanager
    async def _change(self) -> AsyncIterator[None]:
        """Waits for a replica, and bounds all later waits. It counts as a call, so that nothing scales to zero."""
        self.fleet.calls.add("")
        try:
            async with asyncio.timeout(self.fleet.change_timeout):
                await self.fleet.members()
                yield
        except TimeoutError:
            limit = f"{self.fleet.change_timeout:g} s (--control-timeout and --hold-timeout)"
            raise EngineUnavailableError(
                f"the change was not complete after {limit}, and may yet take effect"
            ) from None
        finally:
            self.fleet.calls.remove("")

    async def _until(self, milestone: pb.Milestone, undo: dict[str, pb.Entry] | None = None) -> None:
        """If a replica fails to get there, `undo` is written. One that is lost catches up before it serves again.

        At least one must answer, since only an engine can tell the other gateways.
        """
        while True:
            try:
                replicas = await self.fleet.members()
            except EngineUnavailableError as error:
                raise EngineUnavailableError(f"the change stands, but {error}") from None
            answers = await _ask_all(replicas, pb.Ask(until=milestone))
            for replica, answer in zip(replicas, answers, strict=True):
                if answer and answer.error and undo:
                    self.fleet.control.write(undo)
                    raise InvalidRequestError(None, f"the change was undone, since a replica {answer.error}")
                if answer and answer.error:
                    raise EngineUnavailableError(f"the change stands, but the replica {replica.address} {answer.error}")
            if any(answers):
                return


async def _ask_all(replicas: list[Replica], ask: pb.Ask) -> list[pb.Answer | None]:
    return await asyncio.gather(*(replica.control_link.ask(ask) for replica in replicas))


async def _check_on_all(replicas: list[Replica], ask: pb.Ask, field: str) -> list[pb.Answer]:
    """The files may be what killed a replica, so its loss fails the check too."""
    answers = list(filter(None, await _ask_all(replicas, ask)))
    if failed := [answer for answer in answers if answer.error]:
        where = f" (on {len(failed)} of {len(replicas)} replicas)" if len(failed) < len(answers) else ""
        raise InvalidRequestError(field, failed[0].error + where)
    if not answers or len(answers) < len(replicas):
        raise EngineUnavailableError("a replica was lost while it read the files, so nothing has changed: try again")
    return answers


async def _read(field: str, read: Callable[[], T]) -> T:
    """On a thread, since it hashes files or asks the Hub."""
    try:
        return await asyncio.to_thread(read)
    except StartupError as error:
        raise InvalidRequestError(field, str(error)) from None


def _check_name(field: str, name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise InvalidRequestError(field, f"it must be 1 to {MAX_NAME_CHARACTERS} printable characters")


def _check_choice(field: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidRequestError(field, f"it must be one of {', '.join(map(str, choices))}")
