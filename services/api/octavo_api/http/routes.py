import asyncio
import time
import uuid
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from octavo_api.async_llm import AsyncLLM
from octavo_api.errors import InvalidRequestError
from octavo_api.fleet.fleet import Limits
from octavo_api.http.bodies import LenientRoute
from octavo_api.http.formats import ChatFormat, CompletionFormat
from octavo_api.http.replies import Reply
from octavo_api.http.responses import json_response
from octavo_api.http.schemas import (
    Body,
    ChatBody,
    ChatFields,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from octavo_api.processor import PreparedRequest, check_token_ids
from octavo_api.sampling_params import RequestOutputKind, SamplingFields, SamplingParams
from octavo_runtime import __version__

MAX_SEQUENCES = 16384  # prompts times n


class Routes:
    def __init__(self, llm: AsyncLLM, model: str, names: Sequence[str]) -> None:
        self._llm, self._tokenizer = llm, llm.processor.tokenizer
        self._model, self._names = model, names
        self._created = int(time.time())

    def router(self) -> APIRouter:
        router = APIRouter(route_class=LenientRoute)
        router.get("/version")(self.version)
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        router.post("/v1/completions")(self.completions)
        router.post("/v1/chat/completions")(self.chat_completions)
        router.post("/tokenize")(self.tokenize)
        router.post("/detokenize")(self.detokenize)
        return router

    async def version(self) -> Response:
        return json_response({"version": __version__})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [await self._card(name) for name in self._names]})

    async def model(self, name: str) -> Response:
        if not name:
            return await self.models()
        self._check_model(Body(model=name))
        return json_response(await self._card(name))

    async def completions(self, body: CompletionBody, http: Request) -> Response:
        limits = await self._accept(body, http)
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_SEQUENCES}")
        params = self._params(body, body.max_tokens, body.logprobs)
        extras = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        requests = []
        for prompt in prompts:
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            requests.append(await self._llm.prepare({key: prompt} | extras, params))
            if "max_tokens" in body.model_fields_set:
                _check_room(requests[-1], limits.max_model_len, "max_tokens")
            await asyncio.sleep(0)  # a long list must not hold up other clients' streams
        form = CompletionFormat(self._tokenizer, body.return_tokens_as_token_ids)
        return Reply(self._llm, self._names[0], body, requests, form).response()

    async def chat_completions(self, body: ChatBody, http: Request) -> Response:
        limits = await self._accept(body, http)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
        if body.top_logprobs > (limit := self._llm.processor.logprobs_limit(limits.vocab_size)):
            raise InvalidRequestError("top_logprobs", f"it is {body.top_logprobs}, and the most is {limit}")
        logprobs = body.top_logprobs if body.logprobs else None
        params = self._params(body, body.max_completion_tokens or body.max_tokens, logprobs)
        text = await self._render(body.messages, body)
        prompt = {"prompt": text, "cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        request = await self._llm.prepare(prompt, params, "messages")
        _check_room(
            request, limits.max_model_len, "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        )
        form = ChatFormat(self._tokenizer, body.return_tokens_as_token_ids, body.top_logprobs)
        return Reply(self._llm, self._names[0], body, [request], form).response()

    async def tokenize(self, body: TokenizeBody) -> Response:
        self._check_model(body)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequestError("prompt", "give either prompt or messages")
        text = await self._render(body.messages or [], body) if body.prompt is None else body.prompt
        special = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        tokens = await self._llm.processor.encode(text, special)
        pieces = self._tokenizer.transformers.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        context = (await self._llm.fleet.limits()).max_model_len
        return json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces})

    async def detokenize(self, body: DetokenizeBody) -> Response:
        self._check_model(body)
        check_token_ids("tokens", body.tokens, self._tokenizer.vocab_size)
        return json_response({"prompt": await asyncio.to_thread(self._tokenizer.decode, body.tokens)})

    async def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "octavo", "root": self._model}
        return card | {"max_model_len": (await self._llm.fleet.limits()).max_model_len}

    async def _accept(self, body: GenerationBody, http: Request) -> Limits:
        """Turn a request away before any work is spent on it."""
        self._check_model(body)
        self._llm.fleet.admit()
        body.request_id = body.request_id or http.headers.get("x-request-id", "")[:256] or uuid.uuid4().hex
        return await self._llm.fleet.limits()

    def _check_model(self, body: Body) -> None:
        if body.model and body.model not in self._names:
            raise InvalidRequestError("model", f"{body.model!r} does not exist; this is {self._names[0]!r}", 404)

    def _params(self, body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        given = {name: getattr(body, name) for name in body.model_fields_set & SamplingFields.model_fields.keys()}
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        decided = {"max_tokens": max_tokens, "logprobs": logprobs, "output_kind": kind}
        return SamplingParams.model_validate(self._llm.processor.sampling_defaults | given | decided)

    async def _render(self, messages: list[dict[str, Any]], body: ChatFields) -> str:
        options = body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs
        return await asyncio.to_thread(self._llm.processor.chat_template.render, messages, *options)


def _check_room(request: PreparedRequest, context: int, field: str) -> None:
    """Python callers get an output cut to fit, as in vLLM. OpenAI's clients expect a refusal."""
    prompt, output = len(request.prompt_tokens), request.params.max_tokens
    if output and prompt + output > context:
        sizes = f"{prompt} in the prompt and {output} in the output make {prompt + output}"
        raise InvalidRequestError(field, f"this model's maximum context length is {context} tokens, but {sizes}")
