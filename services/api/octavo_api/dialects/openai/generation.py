"""From the body of a completion or a chat to a reply that is ready to run. Every error in a body is found here."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec

from octavo_api.dialects.openai.constraints import call_grammar, output_grammar
from octavo_api.dialects.openai.formats import ChatFormat, CompletionFormat
from octavo_api.dialects.openai.replies import Reply
from octavo_api.dialects.openai.schemas import Body, ChatBody, ChatFields, CompletionBody, GenerationBody
from octavo_api.errors import InvalidRequestError, OverloadedError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.prepared import Limits, PreparedRequest
from octavo_api.generation.processor import Shape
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
        self._llm, self._processor, self._names = llm, llm.processor, names

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in self._names:
            raise InvalidRequestError("model", f"{body.model!r} does not exist; this is {self._names[0]!r}", 404)

    async def reply(self, body: CompletionBody | ChatBody) -> Reply:
        self.check_model(body)
        body.request_id = body.request_id or uuid.uuid4().hex
        try:
            with self._llm.fleet.admission():
                limits = await self._llm.fleet.limits()
                return await (
                    self._chat(body, limits) if isinstance(body, ChatBody) else self._completion(body, limits)
                )
        except (InvalidRequestError, OverloadedError) as error:
            fault = "the queue is full" if isinstance(error, OverloadedError) else f"its {error.param} is wrong"
            log.info("refused: %s", fault, extra={"request_id": body.request_id})
            raise

    async def _completion(self, body: CompletionBody, limits: Limits) -> Reply:
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_SEQUENCES}")
        params = self._params(body, body.max_tokens, body.logprobs)
        if body.echo and body.logprobs is not None and body.prompt_logprobs != -1:
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        shape, requests, size = Shape(grammar=await output_grammar(body)), [], 0
        extras = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        for prompt in prompts:
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            requests.append(request := await self._llm.prepare({key: prompt} | extras, params, shape))
            if "max_tokens" in body.model_fields_set:
                _check_room(request, limits.max_model_len, "max_tokens")
            size = _check_size(size, request, "prompt")
            if len(prompts) > 1:
                await asyncio.sleep(0)  # a long list must not hold up other clients' streams
        tokenizer, hidden = self._processor.tokenizer, requests[0].hidden_tokens
        form = CompletionFormat(tokenizer, body.return_tokens_as_token_ids, body.echo, hidden, body.logprobs)
        return Reply(self._llm, self._names[0], body, requests, form)

    async def _chat(self, body: ChatBody, limits: Limits) -> Reply:
        template = self._processor.chat_template
        if body.echo:
            raise InvalidRequestError("echo", "Octavo supports it only for /v1/completions")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
        top = self._processor.logprobs_count("top_logprobs", body.top_logprobs, limits.vocab_size)
        params = self._params(body, body.max_completion_tokens or body.max_tokens, top if body.logprobs else None)
        rendered = await self.render(body.messages, body)
        shape, stages = await self._plan_answer(body, rendered)
        prompt = {"prompt": rendered, "cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        request = await self._llm.prepare(prompt, params, shape)
        _check_room(
            request, limits.max_model_len, "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        )
        _check_size(0, request, "n")
        names = {tool.function.name for tool in body.tools}
        form = ChatFormat(
            self._processor.tokenizer,
            body.return_tokens_as_token_ids,
            body.top_logprobs,
            lambda: MessageParser(stages, Message(names, body.parallel_tool_calls)),
            template.tool_format.id_prefix,
            "stop" if isinstance(body.tool_choice, NamedTool) else "tool_calls",  # as OpenAI and vLLM have it
        )
        return Reply(self._llm, self._names[0], body, [request], form)

    async def render(self, messages: list[dict[str, Any]], body: ChatFields) -> RenderedChat:
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        effort, variables = body.reasoning_effort, body.chat_template_kwargs
        if effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        arguments = messages, body.add_generation_prompt, body.continue_final_message, variables, tools
        if len(msgspec.json.encode(arguments)) <= _INLINE_BYTES:
            return self._processor.chat_template.render(*arguments)
        return await off_loop("texts", self._processor.chat_template.render, *arguments)

    async def _plan_answer(self, body: ChatBody, prompt: RenderedChat) -> tuple[Shape, list[Stage]]:
        """What the model is held to, and the parsers that read what it writes."""
        template, markers = self._processor.chat_template, list[str]()
        stage: Stage = calls.enforced
        if not (grammar := await call_grammar(body)):
            stage = plain
            if not (grammar := await output_grammar(body)) and body.tools and body.tool_choice == "auto":
                stage = template.tool_format.parse
        if body.tools:
            markers += template.tool_format.markers
        thinking = reasoning.Reasoning.after(prompt.text, prompt.prefill) if template.reasons else None
        if thinking:
            markers += reasoning.OPEN, reasoning.CLOSE
        return Shape("messages", grammar, thinking, markers), [thinking.parse, stage] if thinking else [stage]

    def _params(self, body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        given = {name: getattr(body, name) for name in body.model_fields_set & SamplingFields.model_fields.keys()}
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        decided = {"max_tokens": max_tokens, "logprobs": logprobs, "output_kind": kind}
        return SamplingParams.model_validate(self._processor.sampling_defaults | given | decided)


def _check_room(request: PreparedRequest, context: int, field: str) -> None:
    """Python callers get an output cut to fit, as in vLLM. OpenAI's clients expect a refusal."""
    prompt, output = len(request.prompt_tokens), request.params.max_tokens
    if output and prompt + output > context:
        sizes = f"{prompt} in the prompt and {output} in the output make {prompt + output}"
        raise InvalidRequestError(field, f"this model's maximum context length is {context} tokens, but {sizes}")


def _check_size(earlier: int, request: PreparedRequest, field: str) -> int:
    if (size := earlier + request.message.ByteSize() * request.params.n) > MAX_ENGINE_BYTES:
        raise InvalidRequestError(field, f"the prompts and grammar, times n, take more than {MAX_ENGINE_BYTES} bytes")
    return size
