"""Request bodies. A chat's is a conversation as it stands, and a completion's is prepared here."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.call import Call
from octavo_api.generation.constraints import output_grammar
from octavo_api.generation.conversation import (
    Conversation,
    GenerationFields,
    Messages,
    ReplyOptions,
    RequestFields,
    TemplateFields,
    TokenIds,
)
from octavo_api.generation.run import Run
from octavo_api.generation.sizes import MAX_SEQUENCES, Tally
from octavo_api.loop_budget import yield_if_busy


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(GenerationFields):
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False


class ChatBody(Conversation, GenerationBody):
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, lt=2**32)

    def reply_options(self) -> ReplyOptions:
        if self.echo:
            raise InvalidRequestError("echo", "Octavo supports it only for /v1/completions")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
        return ReplyOptions(
            logprobs=self.top_logprobs if self.logprobs else None,
            has_prompt=self.return_token_ids,
            has_routed_experts=True,
            max_tokens_field="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
        )


class CompletionBody(GenerationBody):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    logprobs: int | None = Field(None, ge=0, lt=2**32)
    add_special_tokens: bool = True


class TokenizeBody(RequestFields, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and not for a chat, whose template writes them
    return_token_strs: bool = False


class DetokenizeBody(RequestFields):
    tokens: TokenIds


async def prepare_completion(call: Call, body: CompletionBody) -> Run:
    given: Any = body.prompt
    is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = [given] if is_one_prompt else given
    async with call.admitted_to_generate(body) as limits:
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_SEQUENCES}")
        params = call.sampling_params(body, max_tokens=body.max_tokens, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None and body.prompt_logprobs != -1:  # an echoed prompt has logprobs too
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        params.seed = call.llm.processor.seed_for(params)  # one for all the prompts
        options = call.route_options(grammar=await output_grammar(body))
        extras = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        reply = ReplyOptions(has_prompt=body.echo or body.return_token_ids)
        tally = Tally(call.claim, reply, prompt_field="prompt", prompt_copies=body.n)
        requests = []
        for place, prompt in enumerate(prompts):
            await yield_if_busy(size=len(prompt) * len(prompts))
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            requests.append(await call.llm.prepare({key: prompt} | extras, params, options, place))
            tally.add(requests[-1])
        await yield_if_busy(size=len(requests) * body.n)  # for making the choices, while it still has its place
    return Run(call, requests, limits, id_prefix="cmpl-", operation="text_completion")
