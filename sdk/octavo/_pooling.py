"""What `LLM.embed`, `LLM.classify` and `LLM.score` take and give, with vLLM's names, and how they run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import StrictInt, TypeAdapter, ValidationError

from octavo._arguments import Progress, checked_tokenization, progress_bar
from octavo_api.errors import EngineUnavailableError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.pooling import PoolingCall, PoolingFields, Text, check_pools

_TEXT: TypeAdapter[Text] = TypeAdapter(str | list[StrictInt])


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]


@dataclass(slots=True)
class ClassificationRequestOutput:
    outputs: ClassificationOutput
    prompt_token_ids: list[int]


@dataclass(slots=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: list[int]


def fields_of(params: PoolingParams | None, truncate: int | None, options: Mapping[str, Any] | None) -> PoolingFields:
    if params and truncate is None:
        truncate = params.truncate_prompt_tokens
    return PoolingFields.model_validate({"truncate_prompt_tokens": truncate, **checked_tokenization(options)})


def texts_of(prompts: Any, name: str, takes_tokens: bool) -> list[Any]:
    """One prompt or several. Each is a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
    texts = []
    for index, prompt in enumerate([prompts] if isinstance(prompts, str | Mapping) else prompts):
        text = prompt
        if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
            (text,) = prompt.values()
        try:
            texts.append(_TEXT.validate_python(text))
        except ValidationError:
            raise ValueError(f"{name}: item {index} is neither a string nor token ids") from None
        if not (takes_tokens or isinstance(texts[-1], str)):
            raise ValueError(f"{name}: item {index} is not a string")
    return texts


async def embed(
    llm: AsyncLLM, texts: Sequence[Text], fields: PoolingFields, dimensions: int | None, progress: Progress
) -> list[EmbeddingRequestOutput]:
    check_pools(llm.processor, to_embed=True)
    call = PoolingCall(llm.processor, await llm.fleet.limits(), fields)
    await call.add_texts(texts, field="prompts", dimensions=dimensions)
    vectors = await _vectors(llm, call, progress)
    return [
        EmbeddingRequestOutput(
            outputs=EmbeddingOutput(call.embedding(vector, dimensions).tolist()), prompt_token_ids=request.prompt_tokens
        )
        for vector, request in zip(vectors, call.requests, strict=True)
    ]


async def classify(
    llm: AsyncLLM, texts: Sequence[Text], fields: PoolingFields, progress: Progress
) -> list[ClassificationRequestOutput]:
    if not (llm.processor.pooling and llm.processor.pooling.scores):
        raise ValueError("model: it has no classifier, which takes an architecture that ends in SequenceClassification")
    call = PoolingCall(llm.processor, await llm.fleet.limits(), fields, classifies=True)
    await call.add_texts(texts, field="prompts")
    scores = await call.scores(await _vectors(llm, call, progress), num_documents=len(texts))
    return [
        ClassificationRequestOutput(outputs=ClassificationOutput([value]), prompt_token_ids=request.prompt_tokens)
        for value, request in zip(scores, call.requests, strict=True)
    ]


async def score(
    llm: AsyncLLM, queries: Sequence[str], documents: Sequence[str], fields: PoolingFields, progress: Progress
) -> list[ScoringRequestOutput]:
    check_pools(llm.processor, to_embed=False)
    call = PoolingCall(llm.processor, await llm.fleet.limits(), fields)
    await call.add_pairs(queries, documents, fields=("data_1", "data_2"))
    scores = await call.scores(await _vectors(llm, call, progress), num_documents=len(documents))
    return [
        ScoringRequestOutput(outputs=ScoringOutput(value), prompt_token_ids=request.prompt_tokens)
        for value, request in zip(scores, call.requests, strict=False)  # embedded queries follow the documents
    ]


async def _vectors(llm: AsyncLLM, call: PoolingCall, progress: Progress) -> list[bytes]:
    with (
        progress_bar(progress, total=len(call.requests), title="Pooling") as bar,
        llm.stream([("pooling", request) for request in call.requests]) as outputs,
    ):
        async for item in outputs:
            bar.update(1 if item else 0)
    if len(outputs.vectors) < len(call.requests):
        raise EngineUnavailableError("the call was aborted, for a sleep or for new weights")
    return [outputs.vectors[place] for place in range(len(call.requests))]
