"""Results, with vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Sequence[dict[int, Logprob]] | None  # for each token: itself first, then the likeliest
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop string or stop token id; None for the model's own end token
    num_reasoning_tokens: int = 0  # so far, in an answer over HTTP
    routed_experts: "np.ndarray | None" = field(default=None, compare=False)  # [tokens - 1, layers, k], at its end

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestStateStats:
    arrival_time: float  # by the wall clock; those that end in _ts are by time.monotonic()
    queued_ts: float
    scheduled_ts: float = 0.0  # this and the rest are 0 until the first token
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0  # so far, of all its choices


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    seed: int = 0  # as given or drawn
    system_fingerprint: str | None = None  # of all else that decided its tokens
    metrics: RequestStateStats | None = field(default=None, compare=False)  # only in the Python API
