"""From the body of a completion or a chat to a reply that is ready to run. Every error in a body is found here."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from octavo_api.dialects.openai.constraints import call_grammar, output_grammar
from octavo_api.dialects.openai.formats import ChatFormat, CompletionFormat
from octavo_api.dialects.openai.replies import Reply
from octavo_api.dialects.openai.schemas import Body, ChatBody, ChatFields, CompletionBody, GenerationBody
from octavo_api.errors import InvalidRequestError, OverloadedError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.prepared import Limits, PreparedRequest
from octavo_api.generation.processor import RouteOptions
from octavo_api.generation.sampling_params import RequestOutputKind, SamplingFields, SamplingParams
from octavo_api.text.control_tokens import RenderedChat
from octavo_api.text.parsers import calls, reasoning
from octavo_api.text.parsers.message import Message, MessageParser, Stage, plain
from octavo_api.text.tools import NamedTool
from octavo_api.threads import off_loop

log = logging.getLogger(__name__)

MAX_SEQUENCES = 16384  # prompts times n
MAX_ENGINE_BYTES = 1 << 27  # each choice takes its own copy of its prompt and grammar to an engine
_INLINE_BYTES = 4000  # longer conversations are rendered off the event loop


class Generation:
    def __init__(self, llm: AsyncLLM, names: Sequence[str]) -> None:
        self._llm = llm
        self._processor = llm.processor
        self._names = names  # that the model answers to; replies carry the first

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in self._names:
            raise InvalidRequestError("model", f"{body.model!r} does not exist; this is {self._names[0]!r}", status=404)

    async def reply(self, body: CompletionBody | ChatBody) -> Reply:
        self.check_model(body)
        body.request_id = body.request_id or uuid.uuid4().hex
        try:
            with self._llm.fleet.admission():
                limits = await self._llm.fleet.limits()
                if isinstance(body, ChatBody):
                    return await self._chat(body, limits)
                return await self._completion(body, limits)
        except (InvalidRequestError, OverloadedError) as error:
            fault = "the queue is full" if isinstance(error, OverloadedError) else f"its {error.param} is wrong"
            log.info("refused: %s", fault, extra={"request_id": body.request_id})
            raise

    async def _completion(self, body: CompletionBody, limits: Limits) -> Reply:
        given: Any = body.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one_prompt else given
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_SEQUENCES}")
        params = self._params(body, max_tokens=body.max_tokens, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None and body.prompt_logprobs != -1:  # an echoed prompt has logprobs too
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        options = RouteOptions(grammar=await output_grammar(body))
        extras = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        requests = []
        total_bytes = 0
        for prompt in prompts:
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            request = await self._llm.prepare({key: prompt} | extras, params, options)
            requests.append(request)
            if "max_tokens" in body.model_fields_set:  # the default is cut to fit
                _check_room(request, context=limits.max_model_len, field="max_tokens")
            total_bytes += _engine_bytes(request)
            _check_engine_bytes(total_bytes, field="prompt")
            if len(prompts) > 1:
                await asyncio.sleep(0)  # a long list must not hold up other clients' streams
        reply_format = CompletionFormat(
            tokenizer=self._processor.tokenizer,
            as_ids=body.return_tokens_as_token_ids,
            echo=body.echo,
            hidden_tokens=requests[0].hidden_tokens,
            top_logprobs=body.logprobs,
        )
        return Reply(self._llm, model=self._names[0], body=body, requests=requests, reply_format=reply_format)

    async def _chat(self, body: ChatBody, limits: Limits) -> Reply:
        if body.echo:
            raise InvalidRequestError("echo", "Octavo supports it only for /v1/completions")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
        top_logprobs = self._processor.logprobs_count("top_logprobs", body.top_logprobs, limits.vocab_size)
        max_tokens_field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        params = self._params(
            body,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=top_logprobs if body.logprobs else None,
        )
        rendered = await self.render(body.messages, body)
        options, stages = await self._plan_answer(body, rendered)
        prompt = {"prompt": rendered, "cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        request = await self._llm.prepare(prompt, params, options)
        _check_room(request, context=limits.max_model_len, field=max_tokens_field)
        _check_engine_bytes(_engine_bytes(request), field="n")
        tool_names = {tool.function.name for tool in body.tools}
        reply_format = ChatFormat(
            tokenizer=self._processor.tokenizer,
            as_ids=body.return_tokens_as_token_ids,
            top_logprobs=body.top_logprobs,
            make_parser=lambda: MessageParser(stages, Message(tool_names, parallel_calls=body.parallel_tool_calls)),
            call_id_prefix=self._processor.chat_template.tool_format.id_prefix,
            reason_after_calls="stop" if isinstance(body.tool_choice, NamedTool) else "tool_calls",  # as with OpenAI
        )
        return Reply(self._llm, model=self._names[0], body=body, requests=[request], reply_format=reply_format)

    async def render(self, messages: list[dict[str, Any]], body: ChatFields) -> RenderedChat:
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        variables = body.chat_template_kwargs
        if effort := body.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        render = partial(
            self._processor.chat_template.render,
            messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=variables,
            tools=tools,
        )
        size = len(msgspec.json.encode([messages, variables, tools]))
        return render() if size <= _INLINE_BYTES else await off_loop("texts", render)

    async def _plan_answer(self, body: ChatBody, prompt: RenderedChat) -> tuple[RouteOptions, list[Stage]]:
        """What the model is held to, and the parsers that read what it writes."""
        template = self._processor.chat_template
        stages: list[Stage] = []
        markers: list[str] = []

        thinking = reasoning.Reasoning.after(prompt.text, prompt.prefill) if template.has_reasoning else None
        if thinking:
            stages.append(thinking.parse)
            markers += [reasoning.OPEN, reasoning.CLOSE]

        grammar = await call_grammar(body)
        if grammar:
            stages.append(calls.enforced)
        else:
            grammar = await output_grammar(body)
            may_call = not grammar and bool(body.tools) and body.tool_choice == "auto"
            stages.append(template.tool_format.parse if may_call else plain)
        if body.tools:
            markers += template.tool_format.markers

        return RouteOptions(field="messages", grammar=grammar, reasoning=thinking, markers=markers), stages

    def _params(self, body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        """Only the fields that the body itself gives override the model's defaults."""
        given_names = body.model_fields_set & SamplingFields.model_fields.keys()
        given = {name: getattr(body, name) for name in given_names}
        output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        decided = {"max_tokens": max_tokens, "logprobs": logprobs, "output_kind": output_kind}
        return SamplingParams.model_validate(self._processor.sampling_defaults | given | decided)


def _check_room(request: PreparedRequest, context: int, field: str) -> None:
    """Python callers get an output cut to fit, as in vLLM. OpenAI's clients expect a refusal."""
    prompt = len(request.prompt_tokens)
    output = request.params.max_tokens
    if output and prompt + output > context:
        sizes = f"{prompt} in the prompt and {output} in the output make {prompt + output}"
        raise InvalidRequestError(field, f"this model's maximum context length is {context} tokens, but {sizes}")


def _engine_bytes(request: PreparedRequest) -> int:
    return request.message.ByteSize() * request.params.n


def _check_engine_bytes(size: int, field: str) -> None:
    if size > MAX_ENGINE_BYTES:
        raise InvalidRequestError(field, f"the prompts and grammar, times n, take more than {MAX_ENGINE_BYTES} bytes")
