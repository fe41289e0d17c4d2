"""Octavo's Python API. The names here are public; the `_` submodules and every `octavo_*` package are internal."""

import importlib
from typing import TYPE_CHECKING, Any

from octavo_runtime import __version__

if TYPE_CHECKING:
    from octavo._engine_args import AsyncEngineArgs, EngineArgs
    from octavo._llm import LLM, AsyncLLM, AsyncLLMEngine
    from octavo._llm_engine import LLMEngine
    from octavo._pooling import ClassificationRequestOutput, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
    from octavo.inputs import TextPrompt, TokensPrompt
    from octavo.lora.request import LoRARequest
    from octavo_api.errors import EngineUnavailableError
    from octavo_api.requests.outputs import CompletionOutput, Logprob, RequestOutput
    from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from octavo_runtime.errors import StartupError

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineUnavailableError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Imported on first use, since each service starts through this package with only its own requirements installed.
_NAMES_BY_MODULE = {
    "octavo._engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "octavo._llm": ("LLM", "AsyncLLM", "AsyncLLMEngine"),
    "octavo._llm_engine": ("LLMEngine",),
    "octavo._pooling": (
        "ClassificationRequestOutput",
        "EmbeddingRequestOutput",
        "PoolingParams",
        "ScoringRequestOutput",
    ),
    "octavo.inputs": ("TextPrompt", "TokensPrompt"),
    "octavo.lora.request": ("LoRARequest",),
    "octavo_api.errors": ("EngineUnavailableError",),
    "octavo_api.requests.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "octavo_api.requests.sampling_params": ("RequestOutputKind", "SamplingParams", "StructuredOutputsParams"),
    "octavo_runtime.errors": ("StartupError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'octavo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
