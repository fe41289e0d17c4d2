"""Under the name of vLLM's module."""

from octavo._llm import AsyncLLM

__all__ = ["AsyncLLM"]
