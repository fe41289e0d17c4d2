"""Under the name of vLLM's module."""

from octavo._llm_engine import LLMEngine

__all__ = ["LLMEngine"]
