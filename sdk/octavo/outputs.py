"""Results, under the name of vLLM's module."""

from octavo_api.requests.outputs import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
