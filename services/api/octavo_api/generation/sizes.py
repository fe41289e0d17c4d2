"""How large a request's prompts and its reply may be. Both are checked before anything is generated."""

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import GenerationFields, ReplyOptions
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.sampling_params import RequestOutputKind
from octavo_api.tenants import Claim

MAX_SEQUENCES = 16384  # prompts times n
MAX_HELD_BYTES = 1 << 28
MAX_REPLY_TOKENS = 1 << 24
MAX_REPLY_LOGPROBS = 1 << 23
BYTES_A_TOKEN = 40  # an int and its place in a list
_BYTES_A_CHOICE = 2048


def longest_output(fields: GenerationFields, logprobs: int | None) -> int:
    """The tokens for each choice of a request that names no number. They leave half of the reply to its prompt."""
    room = MAX_REPLY_TOKENS if logprobs is None or fields.stream else MAX_REPLY_LOGPROBS // (logprobs + 1)
    return max(room // 2 // fields.n, fields.min_tokens, 1)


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
        self._of_prompts = {"tokens": 0, "logprobs": 0}
        self._of_outputs = {"tokens": 0, "logprobs": 0}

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
        if params.logprobs is not None and params.output_kind is not RequestOutputKind.DELTA:  # a stream holds none
            self._of_outputs["logprobs"] += output_tokens * (sampling.logprobs + 1)
        for kind, limit in (("tokens", MAX_REPLY_TOKENS), ("logprobs", MAX_REPLY_LOGPROBS)):
            of_prompts = self._of_prompts[kind]
            of_outputs = self._of_outputs[kind]
            if of_prompts + of_outputs > limit:
                field = self._field if of_prompts > of_outputs else self._reply.max_tokens_field
                sizes = f"{of_prompts} {kind} of prompts and {of_outputs} of outputs"
                raise InvalidRequestError(field, f"a reply holds at most {limit} {kind}, and this could have {sizes}")
