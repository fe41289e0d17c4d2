"""The base of every service's settings, and the settings that several services share.

A field is the only declaration of a setting: its flag, its variable and its row in the docs derive from it.
"""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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


def _from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (RecursionError, ValueError) as error:
        raise ValueError(f"it is not JSON: {error}") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(_from_json)]
# As in vLLM, 32k is 32,000 and 32K is 32,768.
Count = Annotated[int, Field(gt=0), BeforeValidator(_expand_suffix)]
OneOrMore = BeforeValidator(_as_list)
Words = Annotated[list[str], OneOrMore]
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """A field with `repr=False` is a secret: it is never shown, and reaches a child only as a variable."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    log_level: Annotated[Literal["debug", "info", "warning", "error"], LowerCase] = Field(
        "info", description="The least severe messages to log."
    )
    log_format: Literal["text", "json"] = Field("text", description="Either way, one line for each event.")


class RequestLog(Settings):
    enable_log_requests: bool = Field(
        True, description="Log a line for each request that ends or is refused. `--disable-log-requests` turns it off."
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
        "auto", description="Whether the model writes text, or embeds and scores it. Default: as its files say."
    )
    task: Literal["auto", "generate", "embed", "embedding", "score"] = Field(
        "auto", description="The older name of `--runner`. Any task but `generate` is pooling."
    )
    convert: Literal["auto", "none", "embed"] = Field("auto", description="`embed` is the same as `--runner pooling`.")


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

    @property
    def drain_seconds(self) -> float:
        """What is left after allowing for the exit itself."""
        return max(self.shutdown_timeout - 1, self.shutdown_timeout / 2)


class StatusPort(Settings):
    status_address: Address | None = Field(
        None, description="Where to answer `/livez`, `/readyz` and `/metrics` over HTTP, such as `0.0.0.0:9090`."
    )


class ServedName(Settings):
    served_model_name: Words = Field(
        [], description="The model's names in the API; the first labels its metrics. Default: as given to `--model`."
    )
