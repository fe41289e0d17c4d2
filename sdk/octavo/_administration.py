"""The methods of `LLM` and `AsyncLLM` with which a trainer changes the model, under vLLM's names."""

import asyncio
import os
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

from octavo._arguments import Adapters
from octavo._local import submit
from octavo.lora.request import LoRARequest
from octavo_api.generation.administration import PauseMode, WakeTag
from octavo_api.generation.async_llm import AsyncLLM

T = TypeVar("T")


async def _on_our_loop(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))


class Administered:
    """Each method returns once every replica has made the change."""

    _llm: AsyncLLM

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 only pauses. Level 1 frees the KV cache and moves the weights to the host, and 2 drops them."""
        submit(self._llm.sleep(level, mode)).result()

    def wake_up(self, tags: Collection[WakeTag] | None = None) -> bool:
        """Take back the memory that `tags` names, or all. True once all is back."""
        return submit(self._llm.wake_up(tags)).result()

    def is_sleeping(self) -> bool:
        return submit(self._llm.is_paused()).result()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds, and covers offloaded blocks, so the arguments change nothing."""
        submit(self._llm.reset_prefix_cache()).result()
        return True

    def reset_mm_cache(self) -> None:
        submit(self._llm.reset_encoder_cache()).result()

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> str:
        """Replace all weights with those of a folder or a Hub id, and return the name of their version."""
        path = os.fspath(model_path)
        return submit(self._llm.update_weights_from_disk(path, revision, weight_version, abort_all_requests)).result()

    def get_weight_version(self) -> str:
        return submit(self._llm.get_weight_version()).result()

    def _check_awake(self) -> None:
        """A blocking call would wait for a `wake_up` that its own thread cannot make."""
        if self._llm.fleet.control.state.pause:
            raise RuntimeError("the model is asleep: call wake_up() first")


class AsyncAdministered:
    """Each method returns once every replica has made the change."""

    _llm: AsyncLLM
    _adapters: Adapters

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Hold new requests. Those that have begun are aborted, waited for, or kept until `resume_generation`."""
        await _on_our_loop(self._llm.pause_generation(mode=mode, clear_cache=clear_cache))

    async def resume_generation(self) -> None:
        await _on_our_loop(self._llm.resume_generation())

    async def is_paused(self) -> bool:
        return await _on_our_loop(self._llm.is_paused())

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 only pauses. Level 1 frees the KV cache and moves the weights to the host, and 2 drops them."""
        await _on_our_loop(self._llm.sleep(level, mode))

    async def wake_up(self, tags: Collection[WakeTag] | None = None) -> bool:
        """Take back the memory that `tags` names, or all. True once all is back."""
        return await _on_our_loop(self._llm.wake_up(tags))

    is_sleeping = is_paused

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds, and covers offloaded blocks, so the arguments change nothing."""
        await _on_our_loop(self._llm.reset_prefix_cache())
        return True

    async def reset_encoder_cache(self) -> None:
        await _on_our_loop(self._llm.reset_encoder_cache())

    reset_mm_cache = reset_encoder_cache

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> str:
        """Replace all weights with those of a folder or a Hub id, and return the name of their version."""
        path = os.fspath(model_path)
        return await _on_our_loop(
            self._llm.update_weights_from_disk(path, revision, weight_version, abort_all_requests)
        )

    async def get_weight_version(self) -> str:
        return await _on_our_loop(self._llm.get_weight_version())

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter's files anew, and check them on every replica. `generate` needs no such call."""
        adapter = await _on_our_loop(self._llm.check_adapter(os.fspath(lora_request.lora_path)))
        self._adapters.known[lora_request] = adapter
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Forget an adapter, so that its next use reads its files again. False if none has that number."""
        matches = [request for request in list(self._adapters.known) if request.lora_int_id == lora_id]
        for request in matches:
            self._adapters.known.pop(request, None)
        return bool(matches)

    async def list_loras(self) -> set[int]:
        return {request.lora_int_id for request in list(self._adapters.known)}
