import asyncio
import re
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator, BaseModel, Field, model_validator

from octavo_api.dialects.trainer.paths import permitted
from octavo_api.generation.administration import PauseMode, WakeTag
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import VISIT
from octavo_api.http.routes import Error, Json
from octavo_api.settings import ApiSettings
from octavo_runtime import __version__

_ADAPTER_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_OTHER_PATHS = (
    *("/server_info", "/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"),
    *("/pause", "/resume", "/is_paused", "/sleep", "/wake_up", "/is_sleeping"),
    *("/update_weights_from_disk", "/weight_info"),
)
_MAX_PATH_BYTES = 1024


def _usable_path(path: str) -> str:
    fits = path.isprintable() and len(path.encode()) <= _MAX_PATH_BYTES
    if not (fits and all(len(part.encode()) < 256 for part in path.split("/"))):
        raise ValueError(f"it must be printable, with at most {_MAX_PATH_BYTES} bytes and 255 between slashes")
    return path


_Path = Annotated[str, Field(min_length=1), AfterValidator(_usable_path)]


class _Body(BaseModel):
    """Other fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        return {name: each for name, each in fields.items() if each is not None} if isinstance(fields, dict) else fields


class UnloadAdapterBody(_Body):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: _Path
    load_inplace: bool = False


class UpdateWeightsBody(_Body):
    model_path: _Path
    revision: _Path | None = None
    weight_version: str | None = None
    abort_all_requests: bool = False


def shut_paths(settings: ApiSettings) -> dict[str, str]:
    """With how to open each."""
    if settings.enable_trainer_routes:
        return {}
    advice = "start the server with --enable-trainer-routes or "
    shut = dict.fromkeys(_OTHER_PATHS, advice + "VLLM_SERVER_DEV_MODE=1")
    if not settings.allow_runtime_lora_updating:
        shut |= dict.fromkeys(_ADAPTER_PATHS, advice + "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    return shut


async def _require_admin(request: Request) -> None:
    if not request.scope[VISIT].is_admin:
        raise HTTPException(403, "this route needs an administrator's key, which --admin-key sets")


def add_routes(router: APIRouter, llm: AsyncLLM, settings: ApiSettings) -> None:
    """Those that are switched on."""
    handlers = _Handlers(llm, settings)
    for path in (each for each in (*_ADAPTER_PATHS, *_OTHER_PATHS) if each not in shut_paths(settings)):
        name = path.rpartition("/")[2]
        router.add_api_route(
            path,
            getattr(handlers, name),
            methods=["GET" if name.startswith("is_") or name.endswith("_info") else "POST"],
            tags=["trainers"],
            dependencies=[Depends(_require_admin)],
            responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
            route_class_override=LenientRoute if path in (*_ADAPTER_PATHS, "/update_weights_from_disk") else None,
        )


class _Handlers:
    """Each has the name of its route."""

    def __init__(self, llm: AsyncLLM, settings: ApiSettings) -> None:
        self._llm = llm
        self._settings = settings

    async def load_lora_adapter(self, body: LoadAdapterBody) -> PlainTextResponse:
        path = await asyncio.to_thread(permitted, body.lora_path, "lora_path", self._settings)
        await self._llm.add_lora(body.lora_name, path, load_inplace=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, body: UnloadAdapterBody) -> PlainTextResponse:
        await self._llm.remove_lora(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def reset_prefix_cache(self) -> Json:
        await self._llm.reset_prefix_cache()
        return {"success": True}

    async def reset_encoder_cache(self) -> Response:
        await self._llm.reset_encoder_cache()
        return Response()

    reset_mm_cache = reset_encoder_cache  # images have one cache

    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> Json:
        await self._llm.pause_generation(mode=mode, clear_cache=clear_cache)
        return {"status": "paused"}

    async def resume(self) -> Json:
        await self._llm.resume_generation()
        return {"status": "resumed"}

    async def is_paused(self) -> Json:
        return {"is_paused": await self._llm.is_paused()}

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> Json:
        await self._llm.sleep(level, mode)
        return {"status": "sleeping", "level": level}

    async def wake_up(self, tags: Annotated[list[WakeTag] | None, Query()] = None) -> Json:
        return {"status": "awake" if await self._llm.wake_up(tags) else "sleeping", "tags": tags}

    async def is_sleeping(self) -> Json:
        return {"is_sleeping": await self._llm.is_paused()}

    async def update_weights_from_disk(self, body: UpdateWeightsBody) -> Json:
        version = await self._llm.update_weights_from_disk(
            await asyncio.to_thread(permitted, body.model_path, "model_path", self._settings),
            revision=body.revision,
            weight_version=body.weight_version,
            abort_all_requests=body.abort_all_requests,
        )
        message = "The weights have been replaced."
        return {"success": True, "message": message, "num_paused_requests": 0, "weight_version": version}

    async def weight_info(self) -> Json:
        return {"weight_version": await self._llm.get_weight_version()}

    async def server_info(self, config_format: Literal["text", "json"] = "text") -> Json:
        """The part of vLLM's configuration that trainers read. Where replicas differ, it has what all of them allow."""
        infos = [replica.info for replica in await self._llm.fleet.members()]
        lora_config = {
            "max_loras": min(info.max_loras for info in infos),
            "max_lora_rank": min(info.max_lora_rank for info in infos),
        }
        config = {
            "model_config": {
                "model": self._settings.model,
                "served_model_name": self._llm.processor.model_names[0],
                "dtype": "torch." + re.split("[ ,]", infos[0].dtype)[0],  # without the words on its arithmetic
                "quantization": infos[0].quantization or None,
                "max_model_len": min(info.max_model_len for info in infos),
                "logprobs_mode": infos[0].logprobs_mode,
                "return_sampling_mask": False,
            },
            "cache_config": {"block_size": infos[0].block_size},
            "scheduler_config": {"max_num_seqs": min(info.max_running for info in infos)},
            "lora_config": lora_config if lora_config["max_loras"] else None,
            # A larger size tells a trainer that a change reaches only one replica, which here is not so.
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }
        return {
            "vllm_config": config if config_format == "json" else str(config),
            "vllm_env": {},
            "system_env": {"octavo_version": __version__, "replicas": len(infos)},
        }
