"""A reply's list is an iterator, so that only the item that is being sent is unpacked."""

import base64
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from octavo_api.dialects.retrieval import schemas
from octavo_api.generation.call import Call
from octavo_api.generation.pooling import PoolingCall, check_pools
from octavo_api.generation.run import Run
from octavo_api.generation.sizes import HeldBytes
from octavo_api.http.routes import Json, Reply, Route


async def embeddings(body: schemas.EmbeddingBody, call: Call) -> Reply:
    async with _admitted(call, body, field="input") as texts:
        await texts.add_texts(body.input, "input", body.dimensions)
    vectors, envelope = await _run(call, texts, id_prefix="embd-")

    def data() -> Iterator[Json]:
        for index, vector in enumerate(vectors):
            values = texts.embedding(vector, body.dimensions)
            written = base64.b64encode(values).decode() if body.encoding_format == "base64" else values.tolist()
            yield {"index": index, "object": "embedding", "embedding": written}

    return envelope | {"object": "list", "created": int(time.time()), "data": data()}


async def score(body: schemas.ScoreBody, call: Call) -> Reply:
    async with _admitted(call, body, field="text_2") as pairs:
        await pairs.add_pairs(body.text_1, body.text_2, fields=("text_1", "text_2"), max_tokens=body.max_tokens)
    vectors, envelope = await _run(call, pairs, id_prefix="score-")
    scores = await pairs.scores(vectors, num_documents=len(body.text_2))
    data = ({"index": index, "object": "score", "score": value} for index, value in enumerate(scores))
    return envelope | {"object": "list", "created": int(time.time()), "data": data}


async def rerank(body: schemas.RerankBody, call: Call) -> Reply:
    async with _admitted(call, body, field="documents") as pairs:
        await pairs.add_pairs([body.query], body.documents, fields=("query", "documents"), max_tokens=body.max_tokens)
    vectors, envelope = await _run(call, pairs, id_prefix="rerank-")
    scores = await pairs.scores(vectors, num_documents=len(body.documents))
    best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)

    def result(index: int) -> Json:
        document = {"text": body.documents[index]} if body.return_documents else None
        return {"index": index, "relevance_score": scores[index], "document": document}

    return envelope | {"results": map(result, best_first[: body.top_n or None])}


ROUTES = [
    Route("/v1/embeddings", embeddings, schemas.EmbeddingBody, schemas.Embeddings),
    Route("/v1/rerank", rerank, schemas.RerankBody, schemas.Ranking),
    Route("/v1/score", score, schemas.ScoreBody, schemas.Scores),
    Route("/rerank", rerank, schemas.RerankBody, schemas.Ranking, is_alias=True),
    Route("/v2/rerank", rerank, schemas.CohereRerankBody, schemas.Ranking, is_alias=True),
    Route("/score", score, schemas.ScoreBody, schemas.Scores, is_alias=True),
]


@asynccontextmanager
async def _admitted(call: Call, body: schemas.RetrievalBody, field: str) -> AsyncIterator[PoolingCall]:
    """For adding the texts. `field` is blamed if they are too much."""
    processor = call.llm.processor
    call.id = body.request_id or call.id
    call.check_model(body.model, takes_adapters=False)
    body.check_switches(check_pools(processor, to_embed=isinstance(body, schemas.EmbeddingBody)))
    with call.admission():
        limits = await call.llm.fleet.limits()
        held = HeldBytes(call.claim, field=field, vector_size=limits.vector_size)
        scope = call.claim.tenant.cache_scope
        yield PoolingCall(processor, limits, fields=body, on_request=held.add, cache_scope=scope)


async def _run(call: Call, texts: PoolingCall, id_prefix: str) -> tuple[list[bytes], Json]:
    """The vectors, and the fields that every reply has."""
    run = Run(call, texts.requests, texts.limits, id_prefix=id_prefix, operation="embeddings")
    vectors = [run.vectors[delta.place] for delta in await run.finished()]
    usage = {"prompt_tokens": run.usage.prompt_tokens, "total_tokens": run.usage.prompt_tokens}
    return vectors, {"id": run.id, "model": run.model, "system_fingerprint": run.fingerprint, "usage": usage}
