"""Under the name of vLLM's module."""

from octavo._engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
