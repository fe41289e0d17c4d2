"""Under the name of vLLM's module."""

from octavo._llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
