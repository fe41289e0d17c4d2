"""Where vLLM's users import these from."""

from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
