"""From a body to its reply, over HTTP or in a batch."""

import base64
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from octavo_api.dialects.openai.generation import check_model
from octavo_api.dialects.openai.sizes import HeldBytes
from octavo_api.dialects.retrieval.schemas import EmbeddingBody, RerankBody, RetrievalBody, ScoreBody
from octavo_api.dialects.runs import Vectors
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.pooling import PoolingCall, check_pools
from octavo_api.tenants import Claim, cache_scope_of

Json = dict[str, Any]


class Retrieval:
    def __init__(self, llm: AsyncLLM, names: Sequence[str]) -> None:
        self._llm = llm
        self._names = names

    async def reply(self, body: RetrievalBody, claim: Claim | None = None) -> Json:
        """Its list may be an iterator, so that only the item that is being sent is unpacked."""
        check_model(body.model, self._names)
        check_pools(self._llm.processor, to_embed=isinstance(body, EmbeddingBody))
        assert self._llm.processor.pooling
        body.check_switches(self._llm.processor.pooling)
        if isinstance(body, EmbeddingBody):
            return await self._embeddings(body, claim)
        if isinstance(body, RerankBody):
            return await self._ranking(body, claim)
        assert isinstance(body, ScoreBody)
        return await self._scores(body, claim)

    async def _embeddings(self, body: EmbeddingBody, claim: Claim | None) -> Json:
        call, vectors, envelope = await self._run(
            body,
            claim,
            prefix="embd",
            field="input",
            fill=lambda call: call.add_texts(body.input, "input", body.dimensions),
        )

        def data() -> Iterator[Json]:
            for index, vector in enumerate(vectors):
                values = call.embedding(vector, body.dimensions)
                written = base64.b64encode(values).decode() if body.encoding_format == "base64" else values.tolist()
                yield {"index": index, "object": "embedding", "embedding": written}

        return envelope | {"object": "list", "created": int(time.time()), "data": data()}

    async def _scores(self, body: ScoreBody, claim: Claim | None) -> Json:
        call, vectors, envelope = await self._run(
            body,
            claim,
            prefix="score",
            field="text_2",
            fill=lambda call: call.add_pairs(
                body.text_1, body.text_2, fields=("text_1", "text_2"), max_tokens=body.max_tokens
            ),
        )
        scores = await call.scores(vectors, num_documents=len(body.text_2))
        data = ({"index": index, "object": "score", "score": score} for index, score in enumerate(scores))
        return envelope | {"object": "list", "created": int(time.time()), "data": data}

    async def _ranking(self, body: RerankBody, claim: Claim | None) -> Json:
        call, vectors, envelope = await self._run(
            body,
            claim,
            prefix="rerank",
            field="documents",
            fill=lambda call: call.add_pairs(
                [body.query], body.documents, fields=("query", "documents"), max_tokens=body.max_tokens
            ),
        )
        scores = await call.scores(vectors, num_documents=len(body.documents))
        best_first = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = (
            {
                "index": index,
                "relevance_score": scores[index],
                "document": {"text": body.documents[index]} if body.return_documents else None,
            }
            for index in best_first[: body.top_n or None]
        )
        return envelope | {"results": results}

    async def _run(
        self,
        body: RetrievalBody,
        claim: Claim | None,
        prefix: str,
        field: str,
        fill: Callable[[PoolingCall], Awaitable[None]],
    ) -> tuple[PoolingCall, list[bytes], Json]:
        """`fill` adds the texts. `field` is blamed if they are too much."""
        tenant = claim.tenant.name if claim else ""
        with self._llm.fleet.admission(tenant=tenant):
            limits = await self._llm.fleet.limits()
            held = HeldBytes(claim, field=field, vector_size=limits.vector_size)
            call = PoolingCall(
                self._llm.processor, limits, fields=body, on_request=held.add, cache_scope=cache_scope_of(claim)
            )
            await fill(call)
        run = Vectors(
            self._llm,
            f"{prefix}-{body.request_id or uuid.uuid4().hex}",
            call.requests,
            tenant=tenant,
            model=self._names[0],
            operation="embeddings",
        )
        vectors = await run.all()
        usage = {"prompt_tokens": run.prompt_tokens, "total_tokens": run.prompt_tokens}
        return call, vectors, {"id": run.id, "model": self._names[0], "usage": usage}
