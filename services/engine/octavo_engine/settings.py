from pydantic import Field

from octavo_runtime.settings import EngineLink, WorkerLink


class EngineSettings(EngineLink, WorkerLink):
    enable_prefix_caching: bool = Field(True, description="Reuse the KV blocks of prefixes that were seen before.")
