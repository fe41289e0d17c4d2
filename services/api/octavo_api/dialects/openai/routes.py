from collections.abc import Collection
from itertools import chain

from fastapi import APIRouter, Request, Response

from octavo_api.dialects.openai import reply_schemas
from octavo_api.dialects.openai.reader import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody, prepare_completion
from octavo_api.dialects.openai.tokens import GenerateBody, generate
from octavo_api.dialects.openai.writer import ChatWriter, CompletionWriter
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.call import Call
from octavo_api.generation.chat import prepare_chat, tokenize_chat
from octavo_api.generation.conversation import Conversation
from octavo_api.generation.router import Router, ServedModel, first_of
from octavo_api.generation.sampling_message import check_token_ids
from octavo_api.generation.sizes import BYTES_A_TOKEN
from octavo_api.http.gate import VISIT
from octavo_api.http.routes import Json, Reply, Route, responses
from octavo_api.http.streaming import json_response
from octavo_api.loop_budget import yield_if_busy
from octavo_api.threads import Lane, off_loop
from octavo_runtime import __version__

_QUICK_TOKENS = 25_000  # more are decoded in a lane of their own


async def completions(body: CompletionBody, call: Call) -> Reply:
    return await CompletionWriter(await prepare_completion(call, body), body).reply()


async def chat(body: ChatBody, call: Call) -> Reply:
    return await ChatWriter(await prepare_chat(call, body, id_prefix="chatcmpl-"), body).reply()


async def tokenize(body: TokenizeBody, call: Call) -> Reply:
    processor = call.llm.processor
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("prompt", "give either prompt or messages")
    if body.prompt is None:
        fields: Json = dict(body) | {"add_special_tokens": bool(body.add_special_tokens)}
        tokens = await tokenize_chat(call, Conversation.model_construct(**fields))  # the body has validated them
    else:
        with call.admission():
            tokens = await processor.encode(body.prompt, body.add_special_tokens is not False, field="prompt")
    call.claim.reserve(len(tokens) * BYTES_A_TOKEN)
    token_strs = map(processor.tokenizer.transformers.convert_ids_to_tokens, tokens) if body.return_token_strs else None
    limits = await call.llm.fleet.limits()
    await yield_if_busy(size=len(tokens))
    return {"count": len(tokens), "max_model_len": limits.max_model_len, "tokens": tokens, "token_strs": token_strs}


async def detokenize(body: DetokenizeBody, call: Call) -> Reply:
    tokenizer = call.llm.processor.tokenizer
    await yield_if_busy(size=len(body.tokens))
    check_token_ids("tokens", body.tokens, tokenizer.vocab_size)
    lane: Lane = "texts" if len(body.tokens) <= _QUICK_TOKENS else "long texts"
    text = await off_loop(lane, tokenizer.decode, body.tokens)
    call.claim.reserve(2 * len(text))
    await yield_if_busy(size=len(text))
    return {"prompt": text}


ROUTES = [
    Route("/v1/completions", completions, CompletionBody, reply_schemas.Completion, streams=True, reports_aborts=True),
    Route("/v1/chat/completions", chat, ChatBody, reply_schemas.ChatCompletion, streams=True, reports_aborts=True),
    Route("/tokenize", tokenize, TokenizeBody, reply_schemas.Tokens, in_batches=False, task=None),
    Route("/detokenize", detokenize, DetokenizeBody, reply_schemas.Text, in_batches=False, task=None),
    Route("/inference/v1/generate", generate, GenerateBody, reply_schemas.Generated, streams=True, in_batches=False),
]


def _card(name: str, listing: dict[str, list[ServedModel]]) -> Json:
    """It names no model that is not in the key's listing. An alias has the context that all of its models have."""
    models = listing[name]
    model = models[0]
    is_adapter = name in model.adapters
    source = model.settings.model if name in model.names else name
    if is_adapter:
        source = model.llm.processor.adapters[name].source if model.llm else model.settings.adapter_sources[name]
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "octavo",
        "root": source,
        "parent": model.name if is_adapter and model.name in listing else None,
        "max_model_len": min((each.limits.max_model_len for each in models if each.limits), default=None),
        "task": model.task if all(each.task == model.task for each in models) else None,
    }


async def _until_one_is_known(models: Collection[ServedModel]) -> None:
    """It wakes none that has scaled to zero, since chat front ends poll the list."""

    def is_one_known() -> bool:
        return any(model.limits or model.can_serve for model in models)

    async def hear_from(model: ServedModel) -> None:
        fleet = (await model.until_loaded()).fleet
        if not fleet.is_asleep:
            await fleet.limits()

    if not is_one_known():
        await first_of(map(hear_from, models), enough=is_one_known)


def model_routes(served: Router) -> APIRouter:
    router = APIRouter()

    async def listing(http: Request) -> dict[str, list[ServedModel]]:
        tenant = http.scope[VISIT].tenant
        await _until_one_is_known(dict.fromkeys(chain.from_iterable(served.listing(tenant).values())))
        return served.listing(tenant)

    @router.get("/v1/models/", include_in_schema=False)
    @router.get("/v1/models", responses=responses(reply_schemas.ModelList))
    async def models(http: Request) -> Response:
        names = await listing(http)
        return json_response({"object": "list", "data": [_card(name, names) for name in names]})

    @router.get("/v1/models/{name:path}", responses=responses(reply_schemas.ModelCard))
    async def model(name: str, http: Request) -> Response:
        if name not in (names := await listing(http)):
            raise served.not_found(name, http.scope[VISIT].tenant)
        return json_response(_card(name, names))

    @router.get("/version", responses=responses(reply_schemas.Version))
    async def version() -> Response:
        return json_response({"version": __version__})

    return router
