"""How large a request's prompts and its reply may be. Both are checked before anything is generated."""

from octavo_api.dialects.openai.schemas import GenerationBody
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.prepared import PreparedRequest
from octavo_api.tenants import Claim

MAX_SEQUENCES = 16384  # prompts times n
MAX_HELD_BYTES = 1 << 28
MAX_REPLY_TOKENS = 1 << 24
MAX_REPLY_LOGPROBS = 1 << 23
_BYTES_A_TOKEN = 40  # an int and its place in a list
_BYTES_A_CHOICE = 2048


def longest_output(body: GenerationBody, logprobs: int | None) -> int:
    """The tokens for each choice of a request that names no number. They leave half of the reply to its prompt."""
    if logprobs is None or body.stream:
        return MAX_REPLY_TOKENS // 2 // body.n
    return max(MAX_REPLY_LOGPROBS // 2 // (body.n * (logprobs + 1)), 1)


class HeldBytes:
    """The memory that a request's prompts take while it runs."""

    def __init__(self, claim: Claim | None, field: str, vector_size: int = 0) -> None:
        self._claim = claim
        self._field = field
        self._vector_bytes = 4 * vector_size
        self._total = 0

    def add(self, request: PreparedRequest) -> None:
        """Each prompt has its own copy of the grammar and the parameters, which its choices share."""
        size = request.message.ByteSize() + self._vector_bytes
        size += len(request.prompt_tokens) * _BYTES_A_TOKEN
        size += request.params.n * _BYTES_A_CHOICE
        self._total += size
        if self._total > MAX_HELD_BYTES:
            extras = "vector" if self._vector_bytes else "grammar and parameters"
            problem = f"the prompts, each with its {extras}, take more than {MAX_HELD_BYTES} bytes"
            raise InvalidRequestError(self._field, f"{problem}; send them in several requests")
        if self._claim:
            self._claim.reserve(size)


class Tally:
    """Adds up a request's prompts as they are prepared. The field names are the route's, for error messages."""

    def __init__(
        self, body: GenerationBody, claim: Claim | None, prompt_field: str, output_field: str, prompt_copies: int
    ) -> None:
        self._body = body
        self._held = HeldBytes(claim, field=prompt_field)
        self._prompt_field = prompt_field
        self._output_field = output_field
        self._prompt_copies = prompt_copies  # in a reply that has the prompt at all
        self._prompt_tokens = 0
        self._prompt_logprobs = 0
        self._output_tokens = 0
        self._output_logprobs = 0

    def add(self, request: PreparedRequest) -> None:
        self._held.add(request)
        self._count_reply(request)
        self._check("tokens", self._prompt_tokens, self._output_tokens, limit=MAX_REPLY_TOKENS)
        self._check("logprobs", self._prompt_logprobs, self._output_logprobs, limit=MAX_REPLY_LOGPROBS)

    def _count_reply(self, request: PreparedRequest) -> None:
        body = self._body
        sampling = request.message.sampling
        prompt_tokens = len(request.prompt_tokens) * self._prompt_copies
        output_tokens = request.message.max_tokens * body.n
        self._output_tokens += output_tokens
        if body.echo or body.return_token_ids:
            self._prompt_tokens += prompt_tokens
        if request.params.prompt_logprobs is not None:
            self._prompt_logprobs += prompt_tokens * (sampling.prompt_logprobs + 1)
        if request.params.logprobs is not None and not body.stream:  # a stream's are sent as they come
            self._output_logprobs += output_tokens * (sampling.logprobs + 1)

    def _check(self, kind: str, of_prompts: int, of_outputs: int, limit: int) -> None:
        if of_prompts + of_outputs > limit:
            field = self._prompt_field if of_prompts > of_outputs else self._output_field
            sizes = f"{of_prompts} {kind} of prompts and {of_outputs} of outputs"
            raise InvalidRequestError(field, f"a reply holds at most {limit} {kind}, and this could have {sizes}")
