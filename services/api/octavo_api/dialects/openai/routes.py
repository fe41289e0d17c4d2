import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from octavo_api.dialects.openai import reply_schemas
from octavo_api.dialects.openai.generation import Generation
from octavo_api.dialects.openai.schemas import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.sampling_message import check_token_ids
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.gate import claim_of, request_id_of
from octavo_api.http.streaming import Abandonable, json_response, long_json_response
from octavo_api.loop_budget import yield_if_busy
from octavo_api.tenants import Claim
from octavo_api.threads import Lane, off_loop
from octavo_runtime import __version__

_QUICK_TOKENS = 25_000  # more are decoded in a lane of their own
_BYTES_A_TOKEN = 40


class Routes:
    def __init__(self, llm: AsyncLLM, model: str, names: Sequence[str]) -> None:
        self._llm = llm
        self._tokenizer = llm.processor.tokenizer
        self._model = model
        self._names = names or [model]
        self._adapters = llm.processor.adapters
        self._generation = Generation(llm, self._names)
        self._created = int(time.time())

    def router(self) -> APIRouter:
        router = APIRouter(route_class=LenientRoute)
        replies = reply_schemas.replies
        router.post("/v1/completions", responses=replies(reply_schemas.Completion, streams=True))(self.completions)
        router.post("/v1/chat/completions", responses=replies(reply_schemas.ChatCompletion, streams=True))(self.chat)
        router.post("/tokenize", responses=replies(reply_schemas.Tokens))(self.tokenize)
        router.post("/detokenize", responses=replies(reply_schemas.Text))(self.detokenize)
        router.get("/v1/models", responses=replies(reply_schemas.ModelList))(self.models)
        router.get("/v1/models/", include_in_schema=False)(self.models)
        router.get("/v1/models/{name:path}", responses=replies(reply_schemas.ModelCard))(self.model)
        router.get("/version", responses=replies(reply_schemas.Version))(self.version)
        return router

    async def completions(self, body: CompletionBody, http: Request) -> Response:
        return self._answer(body, http)

    async def chat(self, body: ChatBody, http: Request) -> Response:
        return self._answer(body, http)

    async def tokenize(self, body: TokenizeBody, http: Request) -> Response:
        return Abandonable(partial(self._tokenize, body, claim_of(http.scope)))

    async def _tokenize(self, body: TokenizeBody, claim: Claim) -> Response:
        self._generation.check_model(body)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequestError("prompt", "give either prompt or messages")
        is_chat = body.prompt is None
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = not is_chat  # a chat template writes its own
        field = "messages" if is_chat else "prompt"
        with self._llm.fleet.admission(tenant=claim.tenant.name):
            text = (
                await self._generation.render(body.messages or [], body, claim) if body.prompt is None else body.prompt
            )
            tokens = await self._llm.processor.encode(text, add_special_tokens, field)
        claim.reserve(len(tokens) * _BYTES_A_TOKEN)
        token_strs = map(self._tokenizer.transformers.convert_ids_to_tokens, tokens) if body.return_token_strs else None
        limits = await self._llm.fleet.limits()
        await yield_if_busy(size=len(tokens))
        return await long_json_response(
            {"count": len(tokens), "max_model_len": limits.max_model_len, "tokens": tokens, "token_strs": token_strs}
        )

    async def detokenize(self, body: DetokenizeBody, http: Request) -> Response:
        return Abandonable(partial(self._detokenize, body, claim_of(http.scope)))

    async def _detokenize(self, body: DetokenizeBody, claim: Claim) -> Response:
        self._generation.check_model(body)
        await yield_if_busy(size=len(body.tokens))
        check_token_ids("tokens", body.tokens, self._tokenizer.vocab_size)
        lane: Lane = "texts" if len(body.tokens) <= _QUICK_TOKENS else "long texts"
        text = await off_loop(lane, self._tokenizer.decode, body.tokens)
        claim.reserve(2 * len(text))
        await yield_if_busy(size=len(text))
        return json_response({"prompt": text})

    async def models(self) -> Response:
        return json_response(
            {"object": "list", "data": [await self._card(name) for name in (*self._names, *self._adapters)]}
        )

    async def model(self, name: str) -> Response:
        self._generation.check_model(Body(model=name))
        return json_response(await self._card(name))

    async def version(self) -> Response:
        return json_response({"version": __version__})

    def _answer(self, body: CompletionBody | ChatBody, http: Request) -> Response:
        claim = claim_of(http.scope)

        async def make() -> Response:
            reply = await self._generation.reply(body, claim=claim)
            return await reply.response()

        body.request_id = request_id_of(http.scope, given=body.request_id)
        return Abandonable(make)

    async def _card(self, name: str) -> dict[str, Any]:
        limits = await self._llm.fleet.limits_without_waking()  # chat front ends poll this
        adapter = self._adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "octavo",
            "root": adapter.source if adapter else self._model,
            "parent": self._names[0] if adapter else None,
            "max_model_len": limits.max_model_len if limits else None,
        }
