"""How large a request's prompts and its reply may be. Both are checked before anything is generated."""

import math

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import ReplyOptions
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.sampling_params import RequestOutputKind
from octavo_api.tenants import Claim

MAX_SEQUENCES = 16384  # prompts times n
MAX_HELD_BYTES = 1 << 28
MAX_REPLY_TOKENS = 1 << 24
MAX_REPLY_LOGPROBS = 1 << 23
MAX_REPLY_EXPERT_BYTES = 1 << 28
_EXPERTS = "bytes of routed experts"
BYTES_A_TOKEN = 40  # an int and its place in a list
_BYTES_A_CHOICE = 2048


def cut_to_fit_reply(request: PreparedRequest) -> None:
    """If it names no `max_tokens`, its outputs leave half of the reply to its prompt."""
    params = request.params
    message = request.message
    if params.max_tokens is not None:
        return
    room = MAX_REPLY_LOGPROBS // (message.sampling.logprobs + 1) if _holds_logprobs(request) else MAX_REPLY_TOKENS
    room = min(room, MAX_REPLY_EXPERT_BYTES // math.prod(request.experts_shape))
    message.max_tokens = min(message.max_tokens, max(room // 2 // params.n, params.min_tokens, 1))


def _holds_logprobs(request: PreparedRequest) -> bool:
    """Those of its outputs. A stream holds none."""
    return request.params.logprobs is not None and request.params.output_kind is not RequestOutputKind.DELTA


class HeldBytes:
    """The memory that a request's prompts take while it runs."""

    def __init__(self, claim: Claim, field: str, vector_size: int = 0) -> None:
        self._claim = claim
        self._field = field
        self._vector_bytes = 4 * vector_size
        self._total = 0

    def add(self, request: PreparedRequest) -> None:
        """Each prompt has its own copy of the grammar and the parameters, which its choices share."""
        size = request.message.ByteSize() + self._vector_bytes
        size += len(request.prompt_tokens) * BYTES_A_TOKEN
        size += request.params.n * _BYTES_A_CHOICE
        self._total += size
        if self._total > MAX_HELD_BYTES:
            extras = "vector" if self._vector_bytes else "grammar and parameters"
            problem = f"the prompts, each with its {extras}, take more than {MAX_HELD_BYTES} bytes"
            raise InvalidRequestError(self._field, f"{problem}; send them in several requests")
        self._claim.reserve(size)


class Tally(HeldBytes):
    """Also adds up what the reply could hold, as the prompts are prepared."""

    def __init__(self, claim: Claim, reply: ReplyOptions, prompt_field: str, prompt_copies: int) -> None:
        super().__init__(claim, field=prompt_field)
        self._reply = reply
        self._prompt_copies = prompt_copies  # in a reply that has the prompt at all
        self._limits = {"tokens": MAX_REPLY_TOKENS, "logprobs": MAX_REPLY_LOGPROBS, _EXPERTS: MAX_REPLY_EXPERT_BYTES}
        self._of_prompts = dict.fromkeys(self._limits, 0)
        self._of_outputs = dict.fromkeys(self._limits, 0)

    def add(self, request: PreparedRequest) -> None:
        super().add(request)
        params = request.params
        sampling = request.message.sampling
        prompt_tokens = len(request.prompt_tokens) * self._prompt_copies
        output_tokens = request.message.max_tokens * params.n
        self._of_outputs["tokens"] += output_tokens
        if self._reply.has_prompt:
            self._of_prompts["tokens"] += prompt_tokens
        if params.prompt_logprobs is not None:
            self._of_prompts["logprobs"] += prompt_tokens * (sampling.prompt_logprobs + 1)
        if _holds_logprobs(request):
            self._of_outputs["logprobs"] += output_tokens * (sampling.logprobs + 1)
        expert_bytes = math.prod(request.experts_shape) if request.experts_shape else 0  # of a token
        of_prompt = (len(request.prompt_tokens) - sampling.routed_experts_start) * params.n * expert_bytes
        self._of_prompts[_EXPERTS] += of_prompt
        self._of_outputs[_EXPERTS] += output_tokens * expert_bytes
        for kind, limit in self._limits.items():
            of_prompts = self._of_prompts[kind]
            of_outputs = self._of_outputs[kind]
            if of_prompts + of_outputs > limit:
                field = self._field if of_prompts > of_outputs else self._reply.max_tokens_field
                sizes = f"{of_prompts} {kind} of prompts and {of_outputs} of outputs"
                raise InvalidRequestError(field, f"a reply holds at most {limit} {kind}, and this could have {sizes}")
        if of_prompt:
            self._claim.reserve(of_prompt)
