"""From what a caller asks to what an engine can run. Every check that needs the model's limits is here."""

import asyncio
import hashlib
import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo_api.chat import ChatTemplate
from octavo_api.errors import InvalidRequestError
from octavo_api.fleet.fleet import Limits
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.generation_config import end_tokens, sampling_defaults
from octavo_api.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb
from octavo_runtime.model_files import ModelFiles

# A string, {"prompt": text} or {"prompt_token_ids": ids}. A mapping may add "cache_salt" and "add_special_tokens".
Prompt = str | Mapping[str, Any]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "add_special_tokens"}
_INLINE_CHARACTERS = 2000  # longer texts are tokenized off the event loop


@dataclass(frozen=True)
class PreparedRequest:
    prompt: str | None
    prompt_tokens: list[int]
    params: SamplingParams
    choices: list[pb.Request]


class Processor:
    def __init__(self, settings: TextSettings) -> None:
        files = ModelFiles.open(settings.model, settings.revision, settings.download_dir)
        self.identity = ModelIdentity.of(files)
        own_tokenizer = settings.tokenizer in (None, settings.model)
        self.tokenizer = Tokenizer(
            files if own_tokenizer else ModelFiles.open(str(settings.tokenizer), None, settings.download_dir)
        )
        self.chat_template = ChatTemplate(self.tokenizer, settings.chat_template)
        self.sampling_defaults = sampling_defaults(files, settings.generation_config)
        self._end_tokens = end_tokens(files, self.tokenizer.transformers.eos_token_id)
        self._max_logprobs = settings.max_logprobs

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens)
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens)

    async def prepare(
        self, prompt: Prompt, params: SamplingParams, limits: Limits, field: str = "prompt"
    ) -> PreparedRequest:
        """`field` is what the caller calls the prompt, for error messages."""
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given.keys() <= _PROMPT_KEYS:
            raise InvalidRequestError(field, 'expected a string or {"prompt_token_ids": [...]}')
        if params.priority and not limits.schedules_by_priority:
            raise InvalidRequestError("priority", "it needs a server with --scheduling-policy priority")
        tokens = await self._prompt_tokens(given, limits, field)
        request = pb.Request(
            prompt_tokens=tokens,
            max_tokens=_max_tokens(params, len(tokens), limits.max_model_len),
            sampling=self._sampling(params, limits.vocab_size),
            cache_salt=str(given.get("cache_salt") or "").encode(),
            priority=params.priority,
        )
        seed = secrets.randbits(64) if params.seed in (None, -1) else (params.seed or 0) % 2**64
        choices = [_with_seed(request, seed, index) for index in range(params.n)]
        return PreparedRequest(given.get("prompt"), tokens, params, choices)

    async def _prompt_tokens(self, prompt: Mapping[str, Any], limits: Limits, field: str) -> list[int]:
        text, context = prompt.get("prompt"), limits.max_model_len
        if (ids := prompt.get("prompt_token_ids")) is not None:
            try:
                tokens = [operator.index(token) for token in ids]
            except TypeError:
                raise InvalidRequestError(field, "token ids must be a list of integers") from None
        elif not isinstance(text, str):
            raise InvalidRequestError(field, 'expected a string or {"prompt_token_ids": [...]}')
        elif len(text) > max(context * self.tokenizer.longest_token, _INLINE_CHARACTERS * 50):
            raise InvalidRequestError(field, _too_long(context, f"{len(text)} characters"))
        else:
            tokens = await self.encode(text, prompt.get("add_special_tokens", True))
        if not tokens:
            raise InvalidRequestError(field, "it is empty")
        if len(tokens) >= context:
            raise InvalidRequestError(field, _too_long(context, f"{len(tokens)} tokens"))
        check_token_ids(field, tokens, limits.vocab_size)
        return tokens

    def _sampling(self, params: SamplingParams, vocab_size: int) -> pb.Sampling:
        check_token_ids("logit_bias", list(params.logit_bias), vocab_size)
        check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        logprobs = vocab_size if params.logprobs == -1 else params.logprobs
        if logprobs is not None and logprobs > (limit := self.logprobs_limit(vocab_size)):
            raise InvalidRequestError("logprobs", f"it is {logprobs}, and the most is {limit} (--max-logprobs)")
        ends = () if params.ignore_eos else (token for token in self._end_tokens if token < vocab_size)
        return pb.Sampling(
            temperature=params.temperature,
            top_k=min(max(params.top_k, 0), vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias={token: min(max(bias, -100), 100) for token, bias in params.logit_bias.items()},
            min_tokens=params.min_tokens,
            stop_tokens=sorted({*params.stop_token_ids, *ends}),
            logprobs=logprobs,
            vocab_limit=min(self.tokenizer.vocab_size, vocab_size),
        )

    def logprobs_limit(self, vocab_size: int) -> int:
        return vocab_size if self._max_logprobs == -1 else min(self._max_logprobs, vocab_size)


def check_token_ids(field: str, tokens: Sequence[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequestError(field, f"token id {wrong} is outside the vocabulary (0 to {vocab_size - 1})")


def _too_long(context: int, size: str) -> str:
    # Clients recognize this error by OpenAI's words "maximum context length".
    return f"this model's maximum context length is {context} tokens, and a prompt of {size} leaves no room to answer"


def _max_tokens(params: SamplingParams, prompt_length: int, context: int) -> int:
    room = context - prompt_length
    max_tokens = min(params.max_tokens or room, room)
    if params.min_tokens > max_tokens:
        raise InvalidRequestError("min_tokens", f"it is {params.min_tokens}, but the output can have {max_tokens}")
    return max_tokens


def _with_seed(request: pb.Request, seed: int, index: int) -> pb.Request:
    """The first choice uses the seed itself, so it does not depend on `n`."""
    choice = pb.Request()
    choice.CopyFrom(request)
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    choice.sampling.seed = int.from_bytes(digest) if index else seed
    return choice
