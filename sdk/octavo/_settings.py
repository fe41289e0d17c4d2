"""The settings of the commands that run several services."""

from pydantic import Field

from octavo_api.settings import ApiSettings, TextSettings
from octavo_engine.settings import EngineSettings
from octavo_worker.settings import WorkerSettings

# The launcher links its own children.
LINK_FIELDS = frozenset({"engine_address", "worker_address"})


class LocalSettings(EngineSettings, WorkerSettings, TextSettings):
    """What `LLM` takes."""

    enable_chunked_prefill: bool = Field(True, description="Accepted for vLLM's sake: it is always on.")
    async_scheduling: bool = Field(True, description="Accepted for vLLM's sake: it is always on.")


class ServeSettings(LocalSettings, ApiSettings):
    enable_prompt_tokens_details: bool = Field(True, description="Accepted for vLLM's sake: it is always on.")
