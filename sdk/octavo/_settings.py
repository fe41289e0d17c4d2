"""The settings of the commands that run several services."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from octavo_api.settings import FleetSettings, HttpSettings, TextSettings
from octavo_engine.settings import SchedulingSettings
from octavo_runtime.settings import Count
from octavo_worker.settings import WorkerSettings

# The launcher links its own children.
LINK_FIELDS = frozenset({"worker_address", "status_address"})


def _on(value: bool) -> bool:
    if not value:
        raise ValueError("Octavo always does this")
    return value


AlwaysOn = Annotated[bool, AfterValidator(_on), Field(description="Accepted for vLLM's sake: it is always on.")]


class LocalSettings(SchedulingSettings, WorkerSettings, FleetSettings, TextSettings):
    """What `LLM` takes."""

    data_parallel_size: Count = Field(
        1, le=256, description="Replicas to run, each an engine and a worker. They divide the devices. Also `-dp`."
    )
    enable_chunked_prefill: AlwaysOn = True
    async_scheduling: AlwaysOn = True

    @model_validator(mode="after")
    def _replicas_on_one_node(self) -> Self:
        if self.data_parallel_size > 1 and self.nnodes > 1:
            raise ValueError("--data-parallel-size needs --nnodes 1: run the services apart for more")
        return self


class ServeSettings(LocalSettings, HttpSettings):
    enable_prompt_tokens_details: AlwaysOn = True
