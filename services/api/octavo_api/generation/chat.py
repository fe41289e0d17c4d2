"""From a conversation to a run that is ready to start. All its errors are found here, but for some of a grammar's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.call import Call
from octavo_api.generation.constraints import call_grammar, may_call, output_grammar
from octavo_api.generation.conversation import Conversation
from octavo_api.generation.processor import RouteOptions
from octavo_api.generation.run import Run
from octavo_api.generation.sizes import Tally, cut_to_fit_reply
from octavo_api.images.reader import take_images
from octavo_api.json_size import MAX_VALUES, count_values, too_many_values
from octavo_api.loop_budget import yield_if_busy
from octavo_api.tenants import scoped_salt
from octavo_api.text.parsers.message import Message, MessageParser, Stage
from octavo_api.text.prompt_images import PromptImages
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.templates.control_tokens import RenderedChat
from octavo_api.text.tool_formats.named import JSON_LIST
from octavo_api.threads import off_loop

_INLINE_BYTES = 4000  # longer conversations are rendered off the event loop
_QUICK_BYTES = 100_000  # and ones longer still in a lane of their own
_QUICK_MESSAGES = 256  # as are more messages, for which some templates take quadratic time
_INLINE_PARTS = 1000


async def prepare_chat(call: Call, chat: Conversation, id_prefix: str) -> Run:
    async with call.admitted_to_generate(chat) as limits:
        reply = chat.reply_options()
        logprobs = call.llm.processor.sampling_writer.logprobs_count("top_logprobs", reply.logprobs, limits.vocab_size)
        params = call.sampling_params(chat, max_tokens=getattr(chat, reply.max_tokens_field), logprobs=logprobs)
        rendered = await render_chat(call, chat)
        options, stages = await _plan_answer(call, chat, rendered)
        options.has_routed_experts = reply.has_routed_experts
        await yield_if_busy(size=len(rendered.text))
        prompt = {"prompt": rendered, "cache_salt": chat.cache_salt, "add_special_tokens": chat.add_special_tokens}
        request = await call.llm.prepare(prompt, params, options)
        cut_to_fit_reply(request)
        copies = chat.n if chat.stream else 1  # each choice's first chunk has the prompt
        Tally(call.claim, reply, prompt_field="messages", prompt_copies=copies).add(request)
        await yield_if_busy(size=chat.n)  # for making the choices, while it still has its place
    schemas = {tool.function.name: tool.function.parameters or {} for tool in chat.tools}
    needs_answer = rendered.needs_answer  # so that the run does not keep the whole text

    def make_parser() -> MessageParser:
        return MessageParser(stages, Message(schemas, chat.parallel_tool_calls, needs_answer))

    return Run(call, [request], limits, id_prefix=id_prefix, operation="chat", make_parser=make_parser)


async def tokenize_chat(call: Call, chat: Conversation) -> list[int]:
    with call.admission():
        return await call.llm.processor.encode(await render_chat(call, chat), chat.add_special_tokens, "messages")


async def render_chat(call: Call, chat: Conversation, template: ChatTemplate | None = None) -> RenderedChat:
    """With the model's own template, unless another is given."""
    messages, images = await _take_images(call, chat)
    tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
    variables = chat.chat_template_kwargs
    if effort := chat.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    render = partial(
        (template or call.llm.processor.chat_template).render,
        messages,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        variables=variables,
        tools=tools,
        images=images,
    )
    await yield_if_busy(size=len(messages) + len(tools))
    try:
        size = len(msgspec.json.encode([messages, variables, tools], enc_hook=str))
    except (RecursionError, TypeError, ValueError):  # Python callers can give what is not JSON
        size = _QUICK_BYTES
    if size <= _INLINE_BYTES:
        return render()
    if size <= _QUICK_BYTES and len(messages) <= _QUICK_MESSAGES:
        return await off_loop("chats", render)
    arguments = await off_loop("long chats", _call_arguments, messages)
    if sum([await count_values(text.encode(errors="replace")) for text in arguments]) > MAX_VALUES:
        raise InvalidRequestError("messages", too_many_values("the arguments of their tool calls have"))
    return await off_loop("long chats", render)


async def _take_images(call: Call, chat: Conversation) -> tuple[list[dict[str, Any]], PromptImages | None]:
    contents = (message.get("content") for message in chat.messages if isinstance(message, Mapping))
    if sum(len(content) for content in contents if isinstance(content, list)) <= _INLINE_PARTS:
        bare, sources = take_images(chat.messages)
    else:
        bare, sources = await off_loop("long chats", take_images, chat.messages)
    if not sources:
        return bare, None
    if chat.mm_processor_kwargs:
        raise InvalidRequestError("mm_processor_kwargs", "only the server's --mm-processor-kwargs can resize images")
    limits = await call.llm.fleet.limits()
    salt = scoped_salt(call.claim.tenant.cache_scope, chat.cache_salt or "")
    reader = call.llm.processor.image_reader("messages")
    return bare, await reader.read(sources, "messages", limits.max_model_len, reserve=call.claim.reserve, salt=salt)


def _call_arguments(messages: Sequence[object]) -> list[str]:
    """The JSON that rendering will parse. What is not a proper message or call is left for it to refuse."""
    found = []
    for message in (each for each in messages if isinstance(each, Mapping)):
        calls = message.get("tool_calls")
        legacy = {"function": message.get("function_call")}
        for tool_call in [*(calls if isinstance(calls, list) else ()), legacy]:
            match tool_call:
                case {"function": {"arguments": str(arguments)}}:
                    found.append(arguments)
    return found


async def _plan_answer(call: Call, chat: Conversation, prompt: RenderedChat) -> tuple[RouteOptions, list[Stage]]:
    """What the model is held to, and the parsers that read what it writes."""
    template = call.llm.processor.chat_template
    output_syntax = template.output_syntax(prompt)
    has_calls = may_call(chat)
    if has_calls and not chat.is_call_forced and template.capabilities.tool_format is None:
        problem = "this model's format of calls is not known: use required, or start the server with --tool-call-parser"
        raise InvalidRequestError("tool_choice", problem)
    if chat.is_call_forced and not template.capabilities.knows_tools:  # it has no format of its own
        output_syntax = replace(output_syntax, tool_format=JSON_LIST)
    grammar = await (call_grammar(chat, output_syntax) if has_calls else output_grammar(chat))
    stages = output_syntax.tool_format.stages(output_syntax.thinking, may_call=has_calls, is_forced=chat.is_call_forced)
    markers = output_syntax.markers(has_calls)
    options = call.route_options(field="messages", grammar=grammar, output_syntax=output_syntax, markers=markers)
    return options, stages
