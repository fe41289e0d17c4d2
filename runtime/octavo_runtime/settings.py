"""The base of every service's settings, and the settings that several services share.

A field is the only declaration of a setting: its flag, its variable and its row in the docs derive from it.
"""

import json
import re
import socket
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from octavo_runtime.addresses import Address, default_address


def _expand_suffix(value: object) -> object:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG])(i?)", value) if isinstance(value, str) else None
    if match is None:
        return value
    number, suffix, binary = match.groups()
    base = 1024 if binary or suffix.isupper() else 1000
    return int(float(number) * base ** ("kmg".index(suffix.lower()) + 1))


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def distinct_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. The message leaves the name out, since it may be a misplaced secret."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a JSON object has the same key twice")
    return members


def from_json(value: object) -> object:
    try:
        return json.loads(value, object_pairs_hook=distinct_members) if isinstance(value, str) else value
    except (RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"it is not JSON: {error}") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(from_json)]
# vLLM's suffixes: 32k is 32,000 and 32K is 32,768.
Count = Annotated[int, Field(gt=0), BeforeValidator(_expand_suffix)]
OneOrMore = BeforeValidator(_as_list)
Words = Annotated[list[str], OneOrMore]
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """A field with `repr=False` is a secret: it is never shown, and reaches a child only as a variable."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    log_level: Annotated[Literal["debug", "info", "warning", "error"], LowerCase] = Field(
        "info", description="The least severe messages to log."
    )
    log_format: Literal["text", "json"] = Field("text", description="Either way, one line for each event.")


class RequestLog(Settings):
    enable_log_requests: bool = Field(
        True, description="Log a line for each request that ends or is refused. `--disable-log-requests` turns it off."
    )


# Keys of vLLM's --profiler-config that only tune what a trace holds, which Octavo decides for itself.
_PROFILER_TUNING = (
    *("torch_profiler_activities", "torch_profiler_with_stack", "torch_profiler_with_flops"),
    *("torch_profiler_with_memory", "torch_profiler_dump_cuda_time_total", "capture_torch_profiler"),
    *("detailed_trace_annotation", "ignore_frontend", "wait_iterations", "warmup_iterations", "active_iterations"),
)


class ProfilerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    profiler: Literal["torch"] | None = None
    torch_profiler_dir: str = ""
    torch_profiler_use_gzip: bool = True
    torch_profiler_record_shapes: bool = False
    delay_iterations: int = Field(0, ge=0)
    max_iterations: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _as_vllm_takes_it(cls, given: object) -> object:
        fields = from_json(given)
        if not isinstance(fields, dict):
            return fields
        fields = {str(name).replace("-", "_"): value for name, value in fields.items()}
        return {name: value for name, value in fields.items() if value is not None and name not in _PROFILER_TUNING}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.profiler) != bool(self.torch_profiler_dir) or "://" in self.torch_profiler_dir:
            raise ValueError(
                'it must be like {"profiler": "torch", "torch_profiler_dir": "FOLDER"}, with a local folder'
            )
        return self


class ProfilerSettings(Settings):
    profiler_config: ProfilerConfig = Field(
        default_factory=lambda: ProfilerConfig.model_validate({}),
        description='Open `/start_profile` and `/stop_profile`: `{"profiler": "torch", "torch_profiler_dir": "DIR"}`.',
    )


class ModelSource(Settings):
    model: str = Field(min_length=1, description="A Hugging Face Hub id, a folder, or a built-in `shape:NAME`.")
    revision: str | None = Field(None, description="The Hub branch, tag or commit.")
    download_dir: str | None = Field(None, description="Where Hub files are kept. Default: the Hugging Face cache.")
    hf_token: str | None = Field(
        None, repr=False, description="The token for gated Hub models. Default, or with no value: `HF_TOKEN`."
    )
    hf_overrides: JsonObject = Field({}, description="Values that replace those of the model's config.json.")
    rope_scaling: JsonObject = Field({}, description="The same as `rope_scaling` within `--hf-overrides`.")
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="Whether the model writes text, or embeds and scores it. `auto` goes by its files."
    )
    task: Literal["auto", "generate", "embed", "embedding", "score"] = Field(
        "auto", description="The older name of `--runner`. Any task but `generate` is pooling."
    )
    convert: Literal["auto", "none", "embed"] = Field("auto", description="`embed` is the same as `--runner pooling`.")


MAX_IMAGES = 256


def _checked_media_limits(limits: dict[str, Any]) -> dict[str, Any]:
    """vLLM takes a count, or an object with one."""
    counts = {kind: each.get("count", MAX_IMAGES) if isinstance(each, dict) else each for kind, each in limits.items()}
    for kind, count in counts.items():
        if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
            raise ValueError('it must be like {"image": 4}')
    return counts


class ImageSettings(Settings):
    language_model_only: bool = Field(False, description="Take no images, and leave the vision tower unloaded.")
    limit_mm_per_prompt: Annotated[JsonObject, AfterValidator(_checked_media_limits)] = Field(
        {}, description=f'The most images in a request: `{{"image": 4}}`. Default, and at most: {MAX_IMAGES}.'
    )
    mm_processor_kwargs: JsonObject = Field(
        {}, description='How images are resized, such as `{"max_pixels": 1000000}`. Default: as the model says.'
    )

    @property
    def max_images(self) -> int:
        limit = int(self.limit_mm_per_prompt.get("image", MAX_IMAGES))
        return 0 if self.language_model_only else min(limit, MAX_IMAGES)


def _as_name_and_source(module: object) -> str:
    """From either of vLLM's forms, to the shorter."""
    given = from_json(module) if isinstance(module, str) and module.lstrip().startswith("{") else module
    if isinstance(given, dict):
        given = f"{given.get('name') or ''}={given.get('path') or ''}"
    name, _, source = str(given).partition("=")
    if not (name.strip() and source.strip()):
        raise ValueError('each must be NAME=PATH or {"name": NAME, "path": PATH}')
    return f"{name.strip()}={source.strip()}"


class AdapterSettings(Settings):
    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the model.")
    lora_modules: Annotated[list[Annotated[str, BeforeValidator(_as_name_and_source)]], OneOrMore] = Field(
        [], description="Adapters that a request may name as its `model`: `NAME=PATH`, with a folder or a Hub id."
    )

    @property
    def adapter_sources(self) -> dict[str, str]:
        """By name."""
        return {name: source for name, _, source in (module.partition("=") for module in self.lora_modules)}

    @model_validator(mode="after")
    def _usable_modules(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora")
        if len(self.adapter_sources) < len(self.lora_modules):
            raise ValueError("--lora-modules gives one name to two adapters")
        return self


class Link(Settings):
    link_secret: str | None = Field(
        None, repr=False, description="Shared by the gateway, engine and worker. Required for a TCP address."
    )


class WorkerLink(Link):
    worker_address: Address = Field(
        default_factory=lambda: default_address("worker"),
        description="Where the worker listens: `HOST:PORT` or `unix:PATH`. Default: a socket private to this user.",
    )


class Service(Settings):
    shutdown_timeout: float = Field(30, ge=0, description="The most seconds to spend draining after SIGTERM.")
    stall_timeout: float = Field(
        10, ge=1, le=86400, description="Seconds without progress after which a process counts as hung."
    )

    dual_stack: bool = Field(False, description="Listening on `0.0.0.0` takes IPv6 too, and a name may be IPv6 alone.")

    def listening(self, address: str) -> str:
        """What to bind for a host, or a `HOST:PORT`."""
        host, colon, port = address.partition(":")
        if not (self.dual_stack and host == "0.0.0.0" and socket.has_dualstack_ipv6()):
            return address
        return f"[::]:{port}" if colon else "::"

    @property
    def drain_seconds(self) -> float:
        """What is left after allowing for the exit itself."""
        return max(self.shutdown_timeout - 1, self.shutdown_timeout / 2)


class StatusPort(Service):
    status_address: Address | None = Field(
        None, description="Where to answer `/livez`, `/readyz` and `/metrics` over HTTP, such as `0.0.0.0:9090`."
    )

    @property
    def status_listening(self) -> str | None:
        return self.status_address and self.listening(self.status_address)


class ServedName(Settings):
    served_model_name: Words = Field(
        [], description="The model's names in the API; the first labels its metrics. Default: its Hub id or folder."
    )
