"""From messages to a prompt, through the model's template. transformers renders it in Jinja's sandbox."""

import contextlib
import hashlib
import inspect
import itertools
import json
import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2
import pydantic_core

from octavo_api.errors import InvalidRequestError
from octavo_api.images.prompts import PromptImages
from octavo_api.settings import TextSettings
from octavo_api.text import conversations, efforts, image_parts, pairing, preambles, template_meter, trust
from octavo_api.text.chat_size import checked_size
from octavo_api.text.control_tokens import ControlTokens, RenderedChat
from octavo_api.text.formats import named
from octavo_api.text.formats.harmony import Harmony
from octavo_api.text.formats.learning import QUESTION
from octavo_api.text.formats.sections import SectionedFormat
from octavo_api.text.grammars import Speaker
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_api.text.template_file import Templates, given_templates
from octavo_api.text.template_habits import OWN_VARIABLE_FOR_TOOLS, Conversation, Habits, find_habits
from octavo_api.text.tokenizer import Tokenizer
from octavo_runtime.errors import StartupError, first_line

Message = Mapping[str, Any]

log = logging.getLogger(__name__)

_PROBE_TRIES = 2  # a garbage collection can use up a probe's time, which must not pass for a refusal
_UNSET = (None, "auto")  # as in vLLM, a variable with such a value takes the server's default
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys


def _split_templates(templates: Templates) -> tuple[str, str]:
    """The template for plain chat and the one for chat with tools. A model has one for both, or several by name."""
    if not isinstance(templates, dict):
        return templates, templates
    default = templates.get("default", "")
    return default, templates.get("tool_use") or default


def _text_of_part(part: object) -> str:
    text = part
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise InvalidRequestError("messages", f"a content part has the type {kind!r}, which is not supported")
        text = part.get(_TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise InvalidRequestError("messages", "a text part's text must be a string")
    return text


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError("messages", "content must be a string or a list of text parts")
    runs = itertools.groupby(content, key=lambda part: part is image_parts.IMAGE_PART)
    return "".join(
        image_parts.MARK * len(list(run)) if are_images else "\n".join(map(_text_of_part, run))
        for are_images, run in runs
    )


def _thought_and_text(content: object) -> tuple[str, str]:
    """Some clients send an earlier thought as a part."""
    if not isinstance(content, list):
        return "", _text_of(content)
    thoughts = []
    others = []
    for part in content:
        if isinstance(part, dict) and part.get("type") == "thinking":
            thoughts.append(_text_of(part.get("thinking")))
        else:
            others.append(part)
    return "\n".join(thoughts), _text_of(others)


def _with_parsed_arguments(calls: object) -> list[dict[str, Any]]:
    """OpenAI has a call's arguments as a string, and templates expect the object."""
    if not isinstance(calls, list) or not all(map(_has_named_function, calls)):
        raise InvalidRequestError("messages", "each of tool_calls must have a function with a name")
    parsed = []
    for call in calls:
        function = call["function"]
        arguments: Any = function.get("arguments") or {}
        with contextlib.suppress(RecursionError, TypeError, ValueError):  # a model's own broken JSON comes back to it
            arguments = pydantic_core.from_json(arguments, allow_inf_nan=False)
        parsed.append(call | {"function": function | {"arguments": {} if arguments is None else arguments}})
    return parsed


def _has_named_function(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def _shorten_call_id(holder: dict[str, Any], key: str) -> None:
    """To the nine letters and digits that Mistral's templates insist on. A hash keeps a call and its result paired."""
    if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", str(holder[key])):
        holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]


def _broken(error: jinja2.TemplateSyntaxError) -> str:
    return f"the model's chat template is broken at line {error.lineno}: {error.message}"


class ChatTemplate:
    """What the model can do, such as calling tools or reasoning, is found by trying its template."""

    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._apply_template = tokenizer.transformers.apply_chat_template
        # A template variable with one of these names would be taken as an argument instead.
        self._reserved = set(inspect.signature(self._apply_template).parameters) | {"messages", "conversations"}
        self._default_variables = settings.default_chat_template_kwargs
        if clash := self._reserved & self._default_variables.keys():
            raise StartupError(f"--default-chat-template-kwargs: {min(clash)!r} is not a template variable")
        given = given_templates(settings.chat_template) if settings.chat_template else None
        self._template, self._tool_template = _split_templates(given or tokenizer.transformers.chat_template or "")
        source = self._template + self._tool_template
        self.habits = Habits()
        self._takes_functions = bool(re.search(OWN_VARIABLE_FOR_TOOLS, source))
        self._no_tools: list[dict[str, Any]] | None = None
        if self._template:
            self._compile(is_given=bool(given))
            if not self._attempt([QUESTION]) and self._attempt([QUESTION], tools=[]):  # it loops over them regardless
                self._no_tools = []
            self.habits = find_habits(self._attempt, source, settings.tool_call_parser, settings.reasoning_parser)
        self.tool_format = self.habits.tool_format or named.JSON_LIST
        spoken = " ".join([source, self.tool_format.literals, *(self.habits.marks or ())])
        self._added_tokens = {
            text: token for text, token in tokenizer.added_tokens().items() if text.strip() and text in spoken
        }
        named_ends = (tokenizer.added_tokens().get(text) for text in self.habits.end_tokens)
        self.end_tokens = tokenizer.special_ids.intersection(named_ends)

        self.control_tokens = ControlTokens(tokenizer, source)
        self._trust = None
        if self._template and not settings.parse_control_tokens:
            self._trust = trust.Trust(self.control_tokens, self.habits, self._attempt, source)
            self.control_tokens.prepare()

    def speaker(self, chat: RenderedChat) -> Speaker:
        marks = self.habits.marks
        after = self.tool_format.thinking_after if isinstance(self.tool_format, SectionedFormat) else Reasoning.after
        thinking = after(chat.text, chat.prefill, marks) if marks else None
        return Speaker(tool_format=self.tool_format, thinking=thinking, added_tokens=self._added_tokens)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] = (),
        images: PromptImages | None = None,
    ) -> RenderedChat:
        """`images` are those that were taken out of the messages."""
        if not self._template:
            raise InvalidRequestError("messages", "this model has no chat template; give one with --chat-template")
        if not messages:
            raise InvalidRequestError("messages", "there must be at least one")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        inputs = trust.Inputs([self._normalized(message) for message in messages], tools, variables or {})
        size = checked_size(inputs.conversation, tools, self._with_defaults(inputs.variables))
        conversation, tools, variables = self._trust.hidden(inputs, continue_final_message) if self._trust else inputs
        variables = self._with_defaults(variables)
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = efforts.nearest(variables["reasoning_effort"], self.habits.efforts)
        conversation, images = self._paired(conversation, images)
        if tools or any("tool_calls" in message for message in conversation):
            try:
                conversation = conversations.with_tools_spelt_out(conversation, tools, self.habits)
            except (TypeError, ValueError) as error:
                raise InvalidRequestError("messages", f"a tool or an earlier call is not JSON: {error}") from None
            tools = tools if self.habits.knows_tools else ()
        if not self.habits.takes_two_calls:
            conversation = conversations.one_call_a_message(conversation)
        conversation = conversations.with_roles_that_it_takes(conversation, self.habits)
        conversation = conversations.with_turns_that_it_takes(conversation, self.habits, has_tools=bool(tools))
        if isinstance(self.tool_format, Harmony):
            conversation = list(map(conversations.with_harmonys_thought, conversation))
        prefill = conversation[-1]["content"] if continue_final_message else ""
        template = self._tool_template if tools else self._template

        def render(shaped: Conversation, tools: Sequence[dict[str, Any]]) -> str:
            ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
            return self._apply(template, shaped, list(tools) or None, variables | ending)

        def apply(conversation: Conversation, tools: Sequence[dict[str, Any]]) -> str:
            if self.habits.opening_after_preamble:
                return preambles.rendered(
                    conversation, partial(lay_out, tools=tools), self.habits.opening_after_preamble
                )
            return lay_out(conversation, tools)

        def lay_out(conversation: Conversation, tools: Sequence[dict[str, Any]]) -> str:
            shaped = self.habits.in_its_shapes(conversation)
            if not images:
                return render(shaped, tools)
            with contextlib.suppress(jinja2.TemplateError, TypeError):
                if images.are_all_in(prompt := render(image_parts.as_parts(shaped), tools)):
                    return prompt
            # It has no place for an image in some message, such as a tool's result.
            return render(shaped, tools).replace(image_parts.MARK, images.layouts.in_text)

        try:
            with template_meter.metered(template, size):
                try:
                    prompt = apply(conversation, tools)
                except (jinja2.TemplateError, TypeError):
                    prompt = apply(*conversations.completed(conversation, tools))
        except template_meter.OverBudgetError as error:
            raise InvalidRequestError("messages", f"the chat template was stopped: {error}") from None
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError("messages", f"{_broken(error)}; give another with --chat-template") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError("messages", f"the chat template refused them: {first_line(error)}") from None
        prompt = images.laid_out(prompt) if images else prompt
        return replace(self.control_tokens.reveal(prompt), prefill=prefill, images=images)

    def _apply(
        self, template: str, conversation: Conversation, tools: list[dict[str, Any]] | None, variables: dict[str, Any]
    ) -> str:
        if self._takes_functions:  # the day alone, so that prompts share a prefix
            functions = json.dumps([tool["function"] for tool in tools or ()], indent=4, ensure_ascii=False)
            variables = {"functions": functions, "datetime": time.strftime("%b %d %Y")} | variables
        tools = self._no_tools if tools is None else tools
        return str(self._apply_template(conversation, tools=tools, chat_template=template, tokenize=False, **variables))

    def _attempt(self, conversation: Conversation, tools: list[dict[str, Any]] | None = None, **variables: Any) -> str:
        """Nothing if the template refuses."""
        template = self._tool_template if tools else self._template
        for _ in range(_PROBE_TRIES):
            try:
                with template_meter.metered(template, checked_size(conversation, tools)):
                    return self._apply(template, conversation, tools, variables)
            except template_meter.OverBudgetError:
                continue
            except Exception:  # a template is a program, and can raise anything
                break
        return ""

    def _with_defaults(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if clash := self._reserved & variables.keys():
            raise InvalidRequestError("chat_template_kwargs", f"{min(clash)!r} is not a template variable")
        defaults = {name: value for name, value in self._default_variables.items() if variables.get(name) in _UNSET}
        return {**variables, **defaults}

    def _paired(
        self, conversation: Conversation, images: PromptImages | None
    ) -> tuple[Conversation, PromptImages | None]:
        pair = partial(pairing.paired, keeps_lone_results=self.habits.takes_lone_results)
        if not images:
            return pair(conversation), None
        conversation, order = image_parts.rearranged(conversation, pair)
        return conversation, replace(images, pictures=[images.pictures[index] for index in order])

    def _normalized(self, message: Message) -> dict[str, Any]:
        """A copy of the message in the form that templates expect."""
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str):
            raise InvalidRequestError("messages", "each must be an object with a role")
        if message.get("content") is None and role not in ("assistant", "function"):
            raise InvalidRequestError("messages", f"a {role} message has no content")
        fields = {name: value for name, value in message.items() if value is not None}
        if role == "developer" and not self.habits.takes_developer:
            fields["role"] = "system"
        if role == "function":  # this and `function_call` are OpenAI's older form, in which only names make pairs
            fields["role"] = "tool"
        if (function := fields.pop("function_call", None)) and not fields.get("tool_calls"):
            fields["tool_calls"] = [{"type": "function", "function": function}]
        thought, fields["content"] = _thought_and_text(message.get("content"))
        if thought:
            fields.setdefault("reasoning", thought)
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = _with_parsed_arguments(calls)
        if self.habits.takes_short_ids:
            _shorten_call_id(fields, "tool_call_id")
            for call in fields.get("tool_calls", ()):
                _shorten_call_id(call, "id")
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields["reasoning"])  # most templates' name for it
        return fields

    def _compile(self, is_given: bool) -> None:
        """Now, so that no request waits for it. A model whose own template is broken still serves completions."""
        try:
            template_meter.install(self._template)
            template_meter.install(self._tool_template)
        except jinja2.TemplateSyntaxError as error:
            if is_given:
                raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
            log.warning("%s, so chats that need it are refused", _broken(error))
