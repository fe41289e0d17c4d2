from fastapi import APIRouter, Request, Response

from octavo_api.dialects.openai.reply_schemas import replies
from octavo_api.dialects.retrieval import schemas
from octavo_api.dialects.retrieval.replies import Retrieval
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import claim_of, request_id_of
from octavo_api.http.streaming import Abandonable, id_header, long_json_response


class RetrievalRoutes:
    def __init__(self, retrieval: Retrieval) -> None:
        self._retrieval = retrieval

    def router(self) -> APIRouter:
        router = APIRouter(route_class=LenientRoute)
        router.post("/v1/embeddings", responses=replies(schemas.Embeddings))(self.embeddings)
        router.post("/v1/rerank", responses=replies(schemas.Ranking))(self.rerank)
        router.post("/v1/score", responses=replies(schemas.Scores))(self.score)
        router.post("/rerank", include_in_schema=False)(self.rerank)
        router.post("/v2/rerank", include_in_schema=False)(self.cohere_rerank)
        router.post("/score", include_in_schema=False)(self.score)
        return router

    async def embeddings(self, body: schemas.EmbeddingBody, http: Request) -> Response:
        return self._answer(body, http)

    async def rerank(self, body: schemas.RerankBody, http: Request) -> Response:
        return self._answer(body, http)

    async def cohere_rerank(self, body: schemas.CohereRerankBody, http: Request) -> Response:
        return self._answer(body, http)

    async def score(self, body: schemas.ScoreBody, http: Request) -> Response:
        return self._answer(body, http)

    def _answer(self, body: schemas.RetrievalBody, http: Request) -> Response:
        claim = claim_of(http.scope)
        request_id = body.request_id = request_id_of(http.scope, given=body.request_id)

        async def make() -> Response:
            return await long_json_response(await self._retrieval.reply(body, claim), headers=id_header(request_id))

        return Abandonable(make)
