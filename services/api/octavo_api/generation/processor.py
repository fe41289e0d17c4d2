"""From what a caller asks to what an engine can run. Every check that needs the model's limits is here."""

import asyncio
import dataclasses
import hashlib
import importlib.metadata
import operator
import random
import sys
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from octavo_api.errors import ContextLengthError, InvalidRequestError
from octavo_api.fleet.identity import ModelIdentity
from octavo_api.generation.generation_config import end_tokens, max_output_tokens, sampling_defaults
from octavo_api.generation.sampling_message import SamplingWriter, check_token_ids
from octavo_api.images.reader import ImageReader
from octavo_api.requests.prepared import Limits, PreparedRequest
from octavo_api.requests.replay import DRAWN_SEEDS, digest_of, seeds_of_choices
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.tenants import scoped_salt
from octavo_api.text.structured_output import grammar_check, grammars
from octavo_api.text.structured_output.grammars import Grammar, OutputSyntax
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.templates.control_tokens import RenderedChat
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_api.threads import Lane, off_loop, pool
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import ENCODER_CACHE, PREFIX_CACHE, ControlState
from octavo_runtime import __version__
from octavo_runtime.adapters import AdapterFiles
from octavo_runtime.errors import StartupError
from octavo_runtime.image_processor import reason_for_no_images
from octavo_runtime.model_files import ModelFiles

# A string, {"prompt": text} or {"prompt_token_ids": ids}. A mapping may add "cache_salt" and "add_special_tokens".
Prompt = str | Mapping[str, Any]

MAX_CHARACTERS = 1 << 23
MAX_SALT_CHARACTERS = 1024
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "add_special_tokens"}
_INLINE_CHARACTERS = 2000  # longer texts are tokenized off the event loop
_QUICK_CHARACTERS = 100_000  # and ones longer still in a lane of their own
_NOT_A_PROMPT = 'expected a string or {"prompt_token_ids": [...]}'
_NOT_TOKEN_IDS = "token ids must be a list of integers"

_LIBRARIES = ("jinja2", "llguidance", "tokenizers", "transformers")  # whose releases may change a prompt or a mask

# Under a grammar, any end but the grammar's own would leave output that does not parse.
_NO_OTHER_ENDS = {"stop": [], "stop_token_ids": [], "ignore_eos": False, "include_stop_str_in_output": False}


@dataclass(frozen=True)
class _Common:
    """What follows from a call's parameters, whatever the prompt."""

    params: SamplingParams  # as they apply
    sampling: pb.Sampling
    grammar: str  # as a worker takes it; empty for none
    field_to_blame: str  # should a worker find that no token can come next
    hidden_tokens: frozenset[int]


@dataclass
class RouteOptions:
    """What a route knows of a request beyond its prompt and parameters.

    Prompts that come with the same two objects share the work on their parameters, which must not change meanwhile.
    """

    field: str = "prompt"  # its name for the prompt, for error messages
    grammar: Grammar | None = None  # in place of the parameters' own
    output_syntax: OutputSyntax | None = None  # for a chat
    template: ChatTemplate | None = None  # that rendered the chat, if not the model's own
    markers: str = ""  # text with the special tokens that its parsers must see
    adapter: pb.Adapter | None = None
    cache_scope: bytes = b""  # its tenant's
    has_routed_experts: bool = True  # whether its reply has room for them
    memo: tuple[SamplingParams, _Common] | None = dataclasses.field(default=None, init=False, repr=False, compare=False)


class Processor:
    def __init__(self, settings: TextSettings) -> None:
        self.settings = settings
        self.model_names: list[str] = getattr(settings, "served_model_name", None) or [settings.model]
        files = ModelFiles.of_model(settings)
        self.pooling = files.pooling
        tokenizer_files = files
        if settings.tokenizer is not None and settings.tokenizer != settings.model:
            tokenizer_files = ModelFiles.beside_model(settings.tokenizer, settings)
        self.tokenizer = Tokenizer(tokenizer_files, model=files)
        self.chat_template = ChatTemplate(self.tokenizer, settings)
        self._reason_for_no_images = reason_for_no_images(files, settings)
        self._images = None if self._reason_for_no_images else ImageReader(files, self.tokenizer, settings)
        self.identity = ModelIdentity.of(files, image_settings=self._images.settings_hash if self._images else "")
        self._flags_adapters = _named_adapters(settings, self.model_names)
        self.adapters = self._flags_adapters  # by name
        # Each goes into a cache's keys, and is empty until that cache is first reset.
        self._prefix_cache_epoch = b""
        self._encoder_cache_epoch = b""
        self.sampling_defaults = sampling_defaults(files, settings)
        self._max_output_tokens = max_output_tokens(settings)
        self._end_tokens = end_tokens(files, self.tokenizer.transformers.eos_token_id) | self.chat_template.end_tokens
        marks = self.chat_template.capabilities.marks
        self.sampling_writer = SamplingWriter(self.tokenizer, self._end_tokens, marks, settings.max_logprobs)
        self.conditions = self._digest_of_settings()
        self._seeds = random.Random(settings.seed)
        self._vocabulary: Future[pb.Vocabulary] | None = None

    def follow(self, state: ControlState) -> None:
        named = self._flags_adapters | state.adapters
        self.adapters = {name: adapter for name, adapter in named.items() if adapter}
        self._prefix_cache_epoch = _epoch(state.stamp(PREFIX_CACHE))
        self._encoder_cache_epoch = _epoch(state.stamp(ENCODER_CACHE))

    def prefix_salt(self, cache_scope: bytes, cache_salt: str) -> bytes:
        return scoped_salt(cache_scope + self._prefix_cache_epoch, cache_salt)

    def check_generates(self) -> None:
        if self.pooling:
            work = "scores" if self.pooling.scores else "embeds"
            instead = "/v1/rerank or LLM.score" if self.pooling.scores else "/v1/embeddings or LLM.embed"
            raise InvalidRequestError("model", f"this model {work} text and generates none: use {instead}")

    def image_reader(self, field: str) -> ImageReader:
        if not self._images:
            raise InvalidRequestError(field, f"there is an image, and {self._reason_for_no_images}")
        return self._images

    async def encode(
        self, prompt: str | RenderedChat, add_special_tokens: bool, field: str, template: ChatTemplate | None = None
    ) -> list[int]:
        rendered = _as_rendered(prompt)
        text = rendered.text
        if len(text) > MAX_CHARACTERS:
            raise InvalidRequestError(field, f"it has {len(text)} characters, and the most is {MAX_CHARACTERS}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(field, "it is not valid Unicode") from None
        if aliased := rendered.aliased:  # never inline: the first builds a second tokenizer
            control_tokens = (template or self.chat_template).control_tokens
            tokens = await off_loop(_lane(aliased), control_tokens.encode, aliased, add_special_tokens)
        elif len(text) > _INLINE_CHARACTERS:
            tokens = await off_loop(_lane(text), self.tokenizer.encode, text, add_special_tokens)
        else:
            tokens = self.tokenizer.encode(text, add_special_tokens)
        return rendered.images.with_runs(tokens) if rendered.images else tokens

    async def prepare(
        self, prompt: Prompt, params: SamplingParams, limits: Limits, options: RouteOptions, place: int = 0
    ) -> PreparedRequest:
        """`place` is the prompt's among those that share one seed."""
        arrived = time.monotonic()
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given.keys() <= _PROMPT_KEYS:
            raise InvalidRequestError(options.field, _NOT_A_PROMPT)
        limits.check_priority(params.priority)
        cache_salt = str(given.get("cache_salt") or "")
        if len(cache_salt) > MAX_SALT_CHARACTERS:
            problem = f"it has {len(cache_salt)} characters, and the most is {MAX_SALT_CHARACTERS}"
            raise InvalidRequestError("cache_salt", problem)
        common = await self._common(params, limits, options)
        params = common.params

        all_tokens = await self._prompt_tokens(given, params, limits, options)
        tokens = _checked_prompt(_truncated(all_tokens, params, limits.max_model_len), limits, options.field)
        rendered = _as_rendered(given.get("prompt"))
        images = rendered.images
        if images and len(tokens) < len(all_tokens):
            raise InvalidRequestError("truncate_prompt_tokens", "a prompt with images cannot be truncated")
        message = pb.Request(
            prompt_tokens=tokens,
            max_tokens=_max_tokens(params, room=limits.max_model_len - len(tokens), cap=self._max_output_tokens),
            sampling=common.sampling,
            cache_salt=self.prefix_salt(options.cache_scope, cache_salt),
            priority=params.priority,
            grammar=_salted_grammar(common.grammar, scoped_salt(options.cache_scope, cache_salt)),
            adapter=options.adapter,
        )
        if images:
            images.check_choices(params.n)
            images.write(message, tokens)
            for image in message.images if self._encoder_cache_epoch else ():
                image.digest = hashlib.sha256(image.digest + self._encoder_cache_epoch).digest()
        if (budget := params.thinking_token_budget) is not None and budget >= 0:
            thinking = self.sampling_writer.thinking_budget(budget, tokens, options.output_syntax, limits.vocab_size)
            if thinking is not None:
                message.sampling.thinking.CopyFrom(thinking)
        experts_shape = limits.experts_shape if options.has_routed_experts else ()
        if experts_shape:
            if (start := params.routed_experts_prompt_start) > len(tokens):
                problem = f"it is {start}, and the prompt has {len(tokens)} tokens"
                raise InvalidRequestError("routed_experts_prompt_start", problem)
            message.sampling.routed_experts_start = start
        seed = self.seed_for(params)
        return PreparedRequest(
            prompt=rendered.text if len(tokens) == len(all_tokens) else None,
            prompt_tokens=tokens,
            params=params,
            message=message,
            seeds=seeds_of_choices(seed, params.n, place),
            hidden_tokens=common.hidden_tokens,
            arrived=arrived,
            before_answer=options.output_syntax.before_answer if options.output_syntax and options.markers else None,
            grammar_field=common.field_to_blame,
            vocabulary=await self._grammar_vocabulary(limits) if common.grammar else None,
            seed=seed,
            conditions=self._conditions_for(params, limits, options),
            experts_shape=experts_shape,
        )

    def seed_for(self, params: SamplingParams) -> int:
        return self._seeds.choice(DRAWN_SEEDS) if params.seed is None or params.seed == -1 else params.seed

    def max_characters(self, limits: Limits) -> int:
        """A long text that cannot fit even in the longest tokens is refused without the cost of tokenizing it."""
        return max(limits.max_model_len * self.tokenizer.longest_token, _QUICK_CHARACTERS)

    async def _common(self, params: SamplingParams, limits: Limits, options: RouteOptions) -> _Common:
        if options.memo and options.memo[0] is params:
            return options.memo[1]
        grammar = options.grammar
        if params.structured_outputs and not grammar:
            grammar = await off_loop("grammars", grammars.for_output, params.structured_outputs, "structured_outputs")
        in_force = params.model_copy(update=_NO_OTHER_ENDS) if grammar and not grammar.has_free_text else params
        write = partial(self.sampling_writer.write, in_force, limits.vocab_size)
        sampling = write() if self.sampling_writer.is_quick(params) else await off_loop("texts", write)
        for_worker = ""
        if grammar:
            await grammar_check.check(grammar.lark, grammar.field)
            for_worker = grammars.for_worker(grammar, options.output_syntax if options.markers else None)
        common = _Common(
            params=in_force,
            sampling=sampling,
            grammar=for_worker,
            field_to_blame=grammar.field if grammar else "bad_words" if params.bad_words else "",
            hidden_tokens=self._special_ids_outside(options.markers) if params.skip_special_tokens else frozenset(),
        )
        options.memo = params, common
        return common

    async def _prompt_tokens(
        self, prompt: Mapping[str, Any], params: SamplingParams, limits: Limits, options: RouteOptions
    ) -> list[int]:
        """All of them, before any truncation or check."""
        field = options.field
        if params.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens", "it must be positive, or -1 for all that fit")
        ids = prompt.get("prompt_token_ids")
        if ids is not None:
            try:
                return ids if isinstance(ids, list) else list(ids)
            except TypeError:
                raise InvalidRequestError(field, _NOT_TOKEN_IDS) from None
        text = prompt.get("prompt")
        if not isinstance(text, str | RenderedChat):
            raise InvalidRequestError(field, _NOT_A_PROMPT)
        num_characters = len(_as_rendered(text).text)
        if num_characters > self.max_characters(limits) and not params.truncate_prompt_tokens:
            raise ContextLengthError(field, _too_long(limits.max_model_len, f"{num_characters} characters"))
        return await self.encode(text, prompt.get("add_special_tokens", True), field, options.template)

    @lru_cache(maxsize=16)  # noqa: B019 (a processor lasts as long as its process)
    def _special_ids_outside(self, markers: str) -> frozenset[int]:
        added_tokens = self.tokenizer.added_tokens()
        return self.tokenizer.special_ids - {token for text, token in added_tokens.items() if text in markers}

    def _digest_of_settings(self) -> str:
        """Of all that stands between a request and what an engine is given. No name or path is part of it."""
        return digest_of(
            [__version__, *map(importlib.metadata.version, _LIBRARIES)],
            [self.identity.config_hash, self.identity.image_settings],
            [self.tokenizer.json, self.tokenizer.transformers.special_tokens_map, self.chat_template.sources],
            [self.sampling_defaults, self._max_output_tokens, sorted(self._end_tokens)],
        )

    def _conditions_for(self, params: SamplingParams, limits: Limits, options: RouteOptions) -> str:
        """With what only some requests depend on: an adapter, a template's date, and a context that cuts a prompt."""
        extras = [
            options.adapter.digest.hex() if options.adapter else "",
            (options.template or self.chat_template).date() if options.output_syntax else "",
            str(limits.max_model_len) if params.truncate_prompt_tokens == -1 else "",
        ]
        return sys.intern(" ".join([self.conditions, *extras]))  # a call's requests share one copy

    async def _grammar_vocabulary(self, limits: Limits) -> pb.Vocabulary:
        """Packed once, when the first grammar needs it."""

        def pack() -> pb.Vocabulary:
            return pb.Vocabulary(
                tokenizer=zlib.compress(self.tokenizer.json.encode(), level=1),
                end_tokens=sorted(token for token in self._end_tokens if token < limits.vocab_size),
            )

        if self._vocabulary is None:
            self._vocabulary = pool("grammars").submit(pack)
        if not self._vocabulary.done():  # other requests may be waiting for it too, so it must not be cancelled
            await asyncio.shield(asyncio.wrap_future(self._vocabulary))
        return self._vocabulary.result()


def describe_adapter(source: str, settings: TextSettings) -> pb.Adapter:
    """All that any worker needs to find an adapter."""
    adapter = AdapterFiles.open(source, settings)
    return pb.Adapter(digest=adapter.digest(), source=adapter.source, revision=adapter.files.commit)


def _named_adapters(settings: TextSettings, model_names: list[str]) -> dict[str, pb.Adapter]:
    if taken := settings.adapter_sources.keys() & model_names:
        raise StartupError(f"--lora-modules: {min(taken)!r} is the model's own name")
    return {name: describe_adapter(source, settings) for name, source in settings.adapter_sources.items()}


def _epoch(stamp: int) -> bytes:
    return stamp.to_bytes(8) if stamp else b""


def _lane(text: str) -> Lane:
    return "long texts" if len(text) > _QUICK_CHARACTERS else "texts"


def _as_rendered(prompt: Any) -> RenderedChat:
    """A plain text is a rendering with no aliases and no images."""
    return prompt if isinstance(prompt, RenderedChat) else RenderedChat(prompt)


def _salted_grammar(grammar: str, salt: bytes) -> str:
    """An engine keeps compiled grammars by their text, a JSON object, in which llguidance skips an unknown key."""
    if not grammar or not salt:
        return grammar
    return f'{{"salt": "{hashlib.sha256(salt).hexdigest()}", {grammar.removeprefix("{")}'


def _truncated(tokens: list[int], params: SamplingParams, context: int) -> list[int]:
    """As much of the prompt as `truncate_prompt_tokens` keeps."""
    keep = params.truncate_prompt_tokens
    if not keep:
        return tokens
    if keep == -1:  # all that leaves room for the output
        output = params.max_tokens or 1
        keep = context - (output if output < context else 1)  # an output that can never fit is capped instead
    return tokens[:keep] if params.truncation_side == "right" else tokens[-keep:]


def _checked_prompt(ids: list[Any], limits: Limits, field: str) -> list[int]:
    """Its length comes first, so that no work is spent on what cannot fit."""
    if not ids:
        raise InvalidRequestError(field, "it is empty")
    if len(ids) >= limits.max_model_len:
        raise ContextLengthError(field, _too_long(limits.max_model_len, f"{len(ids)} tokens"))
    try:
        tokens = list(map(operator.index, ids))
    except TypeError:
        raise InvalidRequestError(field, _NOT_TOKEN_IDS) from None
    check_token_ids(field, tokens, limits.vocab_size)
    return tokens


def _too_long(context: int, size: str) -> str:
    # Clients recognize this error by OpenAI's words "maximum context length".
    return f"this model's maximum context length is {context} tokens, and a prompt of {size} leaves no room to answer"


def _max_tokens(params: SamplingParams, room: int, cap: int | None) -> int:
    room = min(room, cap or room)
    max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
    if params.min_tokens > max_tokens:
        raise InvalidRequestError("min_tokens", f"it is {params.min_tokens}, but the output can have {max_tokens}")
    return max(max_tokens, 1)  # an engine always samples one, which a choice that wants none drops
