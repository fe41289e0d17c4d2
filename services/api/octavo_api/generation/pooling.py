"""From texts to the requests that embed or score them, and from the engine's vectors to results."""

import math
import operator
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from octavo_api.errors import ContextLengthError, InvalidRequestError
from octavo_api.generation.processor import MAX_SALT_CHARACTERS, Processor
from octavo_api.generation.sampling_message import check_token_ids
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.prepared import Limits, PreparedRequest
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams
from octavo_api.text.tokenization.special_tokens import InputTemplate, cut_to_fit
from octavo_proto import engine_pb2 as pb
from octavo_runtime.pooling import Pooling, Similarity

Text = str | list[int]

_NO_SPECIAL_TOKENS = InputTemplate(None)
_NO_OUTPUT = SamplingParams.model_validate({"max_tokens": 0, "output_kind": RequestOutputKind.FINAL_ONLY})


class PoolingFields(BaseModel):
    """What every request to embed or score may say."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=MAX_SALT_CHARACTERS)


@dataclass
class PoolingCall:
    """One call's prompts."""

    processor: Processor
    limits: Limits
    fields: PoolingFields
    on_request: Callable[[PreparedRequest], None] | None = None  # sees each as it is made, and may refuse it
    cache_scope: bytes = b""
    classifies: bool = False  # a model that scores is given single texts, not pairs
    arrived: float | None = None  # by time.monotonic, if its call has waited before this

    def __post_init__(self) -> None:
        self._pooling = check_pools(self.processor, to_embed=False)
        self.limits.check_priority(self.fields.priority)
        self.requests: list[PreparedRequest] = []
        self._cache_salt = self.processor.prefix_salt(self.cache_scope, self.fields.cache_salt)
        self._arrived = self.arrived or time.monotonic()
        self._template = _NO_SPECIAL_TOKENS
        takes_pairs = self._pooling.scores and not self.classifies
        if self.fields.add_special_tokens or takes_pairs:
            self._template = self.processor.tokenizer.input_template(num_texts=2 if takes_pairs else 1)
        self._max_length = self.limits.max_model_len
        if (keep := self.fields.truncate_prompt_tokens) not in (None, -1):
            if not self._template.size < keep <= self._max_length:
                problem = f"it must be from {self._template.size + 1} to {self._max_length}, or -1 for all that fit"
                raise InvalidRequestError("truncate_prompt_tokens", problem)
            self._max_length = keep

    async def add_texts(
        self, texts: Sequence[Text], field: str, dimensions: int | None = None, max_tokens: int = 0
    ) -> None:
        if dimensions is not None and not 0 < dimensions <= self.limits.vector_size:
            raise InvalidRequestError("dimensions", f"it must be from 1 to this model's {self.limits.vector_size}")
        for index, text in enumerate(texts):
            await yield_if_busy(size=len(texts))
            template = self._template if isinstance(text, str) else _NO_SPECIAL_TOKENS
            text = self._pooling.usage.prompt + text if isinstance(text, str) else text
            self._add([await self._tokens(text, field, index, max_tokens)], template, field, index)

    async def add_pairs(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        fields: tuple[str, str],
        max_tokens: tuple[int, int] = (0, 0),
    ) -> None:
        """There is one query, or one for each document. Each kind is cut to its `max_tokens`, unless that is 0."""
        if len(queries) not in (1, len(documents)):
            problem = f"there are {len(queries)} for {len(documents)} in {fields[1]}: give one, or one for each"
            raise InvalidRequestError(fields[0], problem)
        if not self._pooling.scores:
            await self.add_texts(documents, fields[1], max_tokens=max_tokens[1])
            await self.add_texts(queries, fields[0], max_tokens=max_tokens[0])
            return
        query: list[int] = []
        for index, document in enumerate(documents):
            await yield_if_busy(size=len(documents))
            if index < len(queries):
                prompted = self._pooling.usage.prompt + queries[index]
                query = await self._tokens(prompted, fields[0], index, max_tokens[0])
            tokens = await self._tokens(document, fields[1], index, max_tokens[1])
            self._add([query, tokens], self._template, fields[len(tokens) >= len(query)], index)

    def embedding(self, vector: bytes, dimensions: int | None) -> "array[float]":
        values = array("f", vector)
        if dimensions is None:
            return values[: self._pooling.usage.dimensions]
        if dimensions == len(values):
            return values
        del values[dimensions:]
        norm = math.hypot(*values) if self._pooling.normalizes else 0
        return array("f", [value / norm for value in values]) if norm else values

    async def scores(self, vectors: Sequence[bytes], num_documents: int) -> list[float]:
        """Of the pairs that were added. A model that only embeds scores by its similarity."""
        queries = vectors[num_documents:]
        scores = []
        for index, vector in enumerate(vectors[:num_documents]):
            await yield_if_busy(size=num_documents)
            values = self.embedding(vector, dimensions=None)
            if queries:
                query = self.embedding(queries[index % len(queries)], dimensions=None)
                scores.append(_similarity(self._pooling.usage.similarity, query, values))
            else:
                scores.append((1 + math.tanh(values[0] / 2)) / 2 if self._pooling.has_sigmoid else values[0])
        return scores

    async def _tokens(self, text: Any, field: str, index: int, max_tokens: int) -> list[int]:
        """Token ids are checked once they are cut."""
        if isinstance(text, list):
            return text
        is_cut = max_tokens > 0 or self.fields.truncate_prompt_tokens is not None
        if len(text) > self.processor.max_characters(self.limits) and not is_cut:
            raise self._too_long(field, index, f"{len(text)} characters")
        text = text.lower() if self._pooling.lowers_case else text
        tokens = await self.processor.encode(text, add_special_tokens=False, field=field)
        return tokens[: max_tokens or None]

    def _add(self, texts: list[list[int]], template: InputTemplate, field: str, index: int) -> None:
        length = sum(map(len, texts)) + template.size
        if not length:
            raise InvalidRequestError(field, f"text {index} is empty")
        if is_cut := length > self._max_length:
            if self.fields.truncate_prompt_tokens is None:
                raise self._too_long(field, index, f"{length} tokens")
            texts = cut_to_fit(texts, room=self._max_length - template.size, side=self.fields.truncation_side)
        tokens, types = template.around(texts)
        check_token_ids(field, tokens, self.limits.vocab_size)
        message = pb.Request(
            prompt_tokens=tokens,
            token_types=types if any(types) else None,
            cache_salt=self._cache_salt,
            priority=self.fields.priority,
        )
        request = PreparedRequest(
            prompt=None,
            prompt_tokens=tokens,
            params=_NO_OUTPUT,
            message=message,
            seeds=[0],
            hidden_tokens=frozenset(),
            arrived=self._arrived,
            conditions=f"{self.processor.conditions} {self._max_length if is_cut else ''}",
        )
        if self.on_request:
            self.on_request(request)
        self.requests.append(request)

    def _too_long(self, field: str, index: int, size: str) -> InvalidRequestError:
        problem = (
            f"this model's maximum context length is {self.limits.max_model_len} tokens, and text {index} has {size}"
        )
        return ContextLengthError(field, f"{problem}: shorten it, or set truncate_prompt_tokens to -1")


def check_pools(processor: Processor, to_embed: bool) -> Pooling:
    if not processor.pooling:
        problem = "this model generates text: ask for one that embeds or reranks, or serve it with --runner pooling"
        raise InvalidRequestError("model", problem)
    if to_embed and processor.pooling.scores:
        raise InvalidRequestError("model", "this model scores pairs and has no embeddings: use /v1/rerank or LLM.score")
    return processor.pooling


def _similarity(kind: Similarity, first: Sequence[float], second: Sequence[float]) -> float:
    """sentence-transformers' score for two vectors. A distance is negated, so that the higher is always the closer."""
    match kind:
        case "dot":
            return math.fsum(map(operator.mul, first, second))
        case "cosine":
            norms = math.hypot(*first) * math.hypot(*second)
            return _similarity("dot", first, second) / norms if norms else 0.0
        case "euclidean":
            return -math.dist(first, second)
        case "manhattan":
            return -math.fsum(map(abs, map(operator.sub, first, second)))
