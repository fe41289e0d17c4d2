"""From the body of a completion or a chat to a reply that is ready to run. Every error in a body is found here."""

import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from octavo_api.dialects.openai.constraints import call_grammar, is_call_forced, may_call, output_grammar
from octavo_api.dialects.openai.formats import ChatFormat, CompletionFormat, Format
from octavo_api.dialects.openai.replies import Reply
from octavo_api.dialects.openai.schemas import Body, ChatBody, ChatFields, CompletionBody, GenerationBody
from octavo_api.dialects.openai.sizes import MAX_SEQUENCES, Tally, longest_output
from octavo_api.dialects.runs import Answer
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.cache_salts import scoped_salt
from octavo_api.generation.logprobs import PackingParams
from octavo_api.generation.prepared import Limits, PreparedRequest
from octavo_api.generation.processor import RouteOptions
from octavo_api.generation.sampling_params import RequestOutputKind, SamplingFields, SamplingParams
from octavo_api.images.prompts import PromptImages
from octavo_api.images.reader import take_images
from octavo_api.json_size import MAX_VALUES, count_values, too_many_values
from octavo_api.loop_budget import yield_if_busy
from octavo_api.tenants import Claim, cache_scope_of
from octavo_api.text.control_tokens import RenderedChat
from octavo_api.text.formats.named import JSON_LIST
from octavo_api.text.parsers.message import Message, MessageParser, Stage
from octavo_api.text.tools import NamedTool
from octavo_api.threads import off_loop

_INLINE_BYTES = 4000  # longer conversations are rendered off the event loop
_QUICK_BYTES = 100_000  # and ones longer still in a lane of their own
_QUICK_MESSAGES = 256  # as are more messages, for which some templates take quadratic time
_INLINE_PARTS = 1000

_LISTED_ADAPTERS = 32  # in an error


class Generation:
    def __init__(self, llm: AsyncLLM, names: Sequence[str]) -> None:
        self._llm = llm
        self._processor = llm.processor
        self._names = names  # that the model answers to; replies carry the first

    def check_model(self, body: Body) -> None:
        check_model(body.model, self._names, adapters=self._processor.adapters)

    def _name_in_reply(self, body: Body) -> str:
        return body.model if body.model and body.model in self._processor.adapters else self._names[0]

    async def reply(self, body: CompletionBody | ChatBody, claim: Claim | None = None) -> Reply:
        """`claim` is the request's with its tenant, if it came over HTTP."""
        self.check_model(body)
        self._processor.check_generates()
        body.request_id = body.request_id or uuid.uuid4().hex
        tenant = claim.tenant.name if claim else ""
        reply_format: Format
        with self._llm.fleet.admission(tenant=tenant):
            limits = await self._llm.fleet.limits()
            await yield_if_busy()
            if isinstance(body, ChatBody):
                requests, reply_format = await self._chat(body, limits, claim)
            else:
                requests, reply_format = await self._completion(body, claim)
            await yield_if_busy(size=len(requests) * body.n)  # for making the choices, while it still has its place
        return Reply(
            self._llm,
            model=self._name_in_reply(body),
            body=body,
            requests=requests,
            reply_format=reply_format,
            tenant=tenant,
        )

    async def answer(self, body: ChatBody, claim: Claim, reply_id: str) -> Answer:
        """For the other dialects, which turn their request into a chat. It has one choice."""
        self.check_model(body)
        self._processor.check_generates()
        with self._llm.fleet.admission(tenant=claim.tenant.name):
            limits = await self._llm.fleet.limits()
            await yield_if_busy()
            request, make_parser = await self._prepare_chat(body, limits, claim)
        return Answer(
            self._llm,
            reply_id,
            request,
            tenant=claim.tenant.name,
            parser=make_parser(),
            context=limits.max_model_len,
            model=self._name_in_reply(body),
        )

    async def _completion(self, body: CompletionBody, claim: Claim | None) -> tuple[list[PreparedRequest], Format]:
        given: Any = body.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one_prompt else given
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise InvalidRequestError("prompt", f"the prompts times n must be at most {MAX_SEQUENCES}")
        params = self._params(body, max_tokens=body.max_tokens, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None and body.prompt_logprobs != -1:  # an echoed prompt has logprobs too
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        options = RouteOptions(
            grammar=await output_grammar(body),
            adapter=self._processor.adapters.get(body.model or ""),
            cache_scope=cache_scope_of(claim),
        )
        extras = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        requests = []
        tally = Tally(body, claim=claim, prompt_field="prompt", output_field="max_tokens", prompt_copies=body.n)
        for prompt in prompts:
            await yield_if_busy(size=len(prompt) * len(prompts))
            key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
            request = await self._llm.prepare({key: prompt} | extras, params, options)
            requests.append(request)
            tally.add(request)
        reply_format = CompletionFormat(
            tokenizer=self._processor.tokenizer,
            as_ids=body.return_tokens_as_token_ids,
            echo=body.echo,
            hidden_tokens=requests[0].hidden_tokens,
            top_logprobs=body.logprobs,
        )
        return requests, reply_format

    async def _chat(self, body: ChatBody, limits: Limits, claim: Claim | None) -> tuple[list[PreparedRequest], Format]:
        request, make_parser = await self._prepare_chat(body, limits, claim)
        reply_format = ChatFormat(
            tokenizer=self._processor.tokenizer,
            as_ids=body.return_tokens_as_token_ids,
            top_logprobs=body.top_logprobs,
            make_parser=make_parser,
            call_id_prefix="" if self._processor.chat_template.habits.takes_short_ids else "call_",
            reason_after_calls="stop" if isinstance(body.tool_choice, NamedTool) else "tool_calls",  # as with OpenAI
        )
        return [request], reply_format

    async def _prepare_chat(
        self, body: ChatBody, limits: Limits, claim: Claim | None
    ) -> tuple[PreparedRequest, Callable[[], MessageParser]]:
        if body.echo:
            raise InvalidRequestError("echo", "Octavo supports it only for /v1/completions")
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
        top_logprobs = self._processor.logprobs_count("top_logprobs", body.top_logprobs, limits.vocab_size)
        max_tokens_field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        max_tokens = body.max_completion_tokens or body.max_tokens
        logprobs = top_logprobs if body.logprobs else None
        params = self._params(body, max_tokens=max_tokens, logprobs=logprobs)
        rendered = await self.render(body.messages, body, claim)
        options, stages = await self._plan_answer(body, rendered, claim)
        prompt = {"prompt": rendered, "cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        await yield_if_busy(size=len(rendered.text))
        request = await self._llm.prepare(prompt, params, options)
        if max_tokens is None:  # the default is cut to fit
            longest = max(longest_output(body, logprobs), body.min_tokens)
            request.message.max_tokens = min(request.message.max_tokens, longest)
        copies = body.n if body.stream else 1  # each choice's first chunk has the prompt
        tally = Tally(body, claim=claim, prompt_field="messages", output_field=max_tokens_field, prompt_copies=copies)
        tally.add(request)
        schemas = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
        return request, lambda: MessageParser(stages, Message(schemas, parallel_calls=body.parallel_tool_calls))

    async def render(self, messages: list[dict[str, Any]], body: ChatFields, claim: Claim | None) -> RenderedChat:
        messages, images = await self._take_images(messages, body, claim)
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
            images=images,
        )
        await yield_if_busy(size=len(messages) + len(tools))
        size = len(msgspec.json.encode([messages, variables, tools], enc_hook=str))
        if size <= _INLINE_BYTES:
            return render()
        if size <= _QUICK_BYTES and len(messages) <= _QUICK_MESSAGES:
            return await off_loop("chats", render)
        arguments = await off_loop("long chats", _call_arguments, messages)
        if await _count_all_values(arguments) > MAX_VALUES:
            raise InvalidRequestError("messages", too_many_values("the arguments of their tool calls have"))
        return await off_loop("long chats", render)

    async def _take_images(
        self, messages: list[dict[str, Any]], body: ChatFields, claim: Claim | None
    ) -> tuple[list[dict[str, Any]], PromptImages | None]:
        num_parts = sum(len(content) for message in messages if isinstance(content := message.get("content"), list))
        if not num_parts:
            return messages, None
        bare, sources = (
            take_images(messages) if num_parts <= _INLINE_PARTS else await off_loop("long chats", take_images, messages)
        )
        if not sources:
            return messages, None
        if body.mm_processor_kwargs:
            raise InvalidRequestError(
                "mm_processor_kwargs", "only the server's --mm-processor-kwargs can resize images"
            )
        limits = await self._llm.fleet.limits()
        salt = scoped_salt(cache_scope_of(claim), body.cache_salt or "")
        reserve = claim.reserve if claim else None
        return bare, await self._processor.read_images(sources, "messages", limits, reserve=reserve, salt=salt)

    async def _plan_answer(
        self, body: ChatBody, prompt: RenderedChat, claim: Claim | None
    ) -> tuple[RouteOptions, list[Stage]]:
        """What the model is held to, and the parsers that read what it writes."""
        template = self._processor.chat_template
        speaker = template.speaker(prompt)
        has_calls = may_call(body)
        if has_calls and not is_call_forced(body) and template.habits.tool_format is None:
            problem = (
                "this model's format of calls is not known: use required, or start the server with --tool-call-parser"
            )
            raise InvalidRequestError("tool_choice", problem)
        if is_call_forced(body) and not template.habits.knows_tools:  # it has no format of its own
            speaker = replace(speaker, tool_format=JSON_LIST)
        grammar = await (call_grammar(body, speaker) if has_calls else output_grammar(body))
        options = RouteOptions(
            field="messages",
            grammar=grammar,
            speaker=speaker,
            markers=speaker.markers(has_calls),
            adapter=self._processor.adapters.get(body.model or ""),
            cache_scope=cache_scope_of(claim),
        )
        return options, speaker.tool_format.stages(speaker.thinking, may_call=has_calls, is_forced=is_call_forced(body))

    def _params(self, body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        """Only the fields that the body itself gives override the model's defaults."""
        given_names = body.model_fields_set & SamplingFields.model_fields.keys()
        given = {name: getattr(body, name) for name in given_names}
        output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        decided = {"max_tokens": max_tokens, "logprobs": logprobs, "output_kind": output_kind}
        return PackingParams.model_validate(self._processor.sampling_defaults | given | decided)


def check_model(model: str | None, names: Sequence[str], adapters: Collection[str] = ()) -> None:
    if not model or model in names or model in adapters:
        return
    problem = f"{model[:256]!r} does not exist; this is {names[0]!r}"
    if adapters:
        problem += f", with the adapters {', '.join(map(repr, islice(adapters, _LISTED_ADAPTERS)))}"
    if len(adapters) > _LISTED_ADAPTERS:
        problem += " and others in /v1/models"
    raise InvalidRequestError("model", problem, status=404)


def _call_arguments(messages: list[dict[str, Any]]) -> list[str]:
    """The JSON that rendering will parse. What is not a proper call is left for it to refuse."""
    found = []
    for message in messages:
        calls = message.get("tool_calls")
        legacy = {"function": message.get("function_call")}
        for call in [*(calls if isinstance(calls, list) else ()), legacy]:
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    found.append(arguments)
    return found


async def _count_all_values(texts: list[str]) -> int:
    return sum([await count_values(text.encode(errors="replace")) for text in texts])
