"""From messages to a prompt, through the model's template. transformers renders it in Jinja's sandbox."""

import contextlib
import hashlib
import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2
import pydantic_core

from octavo_api.errors import InvalidRequestError
from octavo_api.settings import TextSettings
from octavo_api.text import template_meter
from octavo_api.text.chat_size import checked_size
from octavo_api.text.control_tokens import ControlTokens, RenderedChat
from octavo_api.text.parsers import TOOL_FORMATS, reasoning
from octavo_api.text.template_file import Templates, given_templates
from octavo_api.text.tokenizer import Tokenizer
from octavo_api.text.tools import one_call_a_message, spell_out_tools
from octavo_runtime.errors import StartupError, first_line

Message = Mapping[str, Any]

log = logging.getLogger(__name__)

_TRUSTED_ROLES = ("system", "developer", "assistant")  # whose messages may spell control tokens
_UNSET = (None, "auto")  # as in vLLM, a variable with such a value takes the server's default
_PROBE = [{"role": role, "content": f"turn {turn}"} for turn, role in enumerate(("user", "assistant", "user"))]


def _split_templates(templates: Templates) -> tuple[str, str]:
    """The template for plain chat and the one for chat with tools. A model has one for both, or several by name."""
    if not isinstance(templates, dict):
        return templates, templates
    default = templates.get("default", "")
    return default, templates.get("tool_use") or default


def _recognize_tool_format(source: str) -> str | None:
    for name, tool_format in TOOL_FORMATS.items():
        if any(sign in source for sign in tool_format.template_signs):
            return name
    return None


def _text_of_part(part: object) -> str:
    text = part
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if kind not in ("text", "refusal"):
            raise InvalidRequestError("messages", f"only text is supported, and a content part has the type {kind!r}")
        text = part.get(kind)
    if not isinstance(text, str):
        raise InvalidRequestError("messages", "a text part's text must be a string")
    return text


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError("messages", "content must be a string or a list of text parts")
    return "\n".join(map(_text_of_part, content))


def _in_parts(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in conversation]


def _with_parsed_arguments(calls: object) -> list[dict[str, Any]]:
    """OpenAI has a call's arguments as a string, and templates expect the object."""
    if not isinstance(calls, list) or not all(map(_has_named_function, calls)):
        raise InvalidRequestError("messages", "each of tool_calls must have a function with a name")
    parsed = []
    for call in calls:
        function = call["function"]
        arguments: Any = function.get("arguments") or {}
        with contextlib.suppress(RecursionError, TypeError, ValueError):  # a model's own broken JSON comes back to it
            arguments = pydantic_core.from_json(arguments)
        parsed.append(call | {"function": function | {"arguments": arguments}})
    return parsed


def _has_named_function(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def _shorten_call_id(holder: dict[str, Any], key: str) -> None:
    """To the nine letters and digits that Mistral's templates insist on. A hash keeps a call and its result paired."""
    if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", str(holder[key])):
        holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]


class ChatTemplate:
    """What the model can do, such as calling tools or reasoning, is read from its template's source."""

    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._apply = tokenizer.transformers.apply_chat_template
        # A template variable with one of these names would be taken as an argument instead.
        self._reserved = set(inspect.signature(self._apply).parameters) | {"messages", "conversations"}
        self._default_variables = settings.default_chat_template_kwargs
        if clash := self._reserved & self._default_variables.keys():
            raise StartupError(f"--default-chat-template-kwargs: {min(clash)!r} is not a template variable")
        given = given_templates(settings.chat_template) if settings.chat_template else None
        self._template, self._tool_template = _split_templates(given or tokenizer.transformers.chat_template or "")
        source = self._template + self._tool_template
        self._knows_developer = bool(re.search("""["']developer["']""", source))
        self._knows_tools = bool(re.search(r"{[{%][^}]*\btools\b", source))

        format_name = settings.tool_call_parser
        if self._knows_tools and not format_name:
            format_name = _recognize_tool_format(source)
            if format_name is None:
                log.warning("the chat template's tool format is not known; assuming hermes (see --tool-call-parser)")
        self.tool_format = TOOL_FORMATS[format_name or "hermes"]

        if settings.reasoning_parser:
            self.has_reasoning = settings.reasoning_parser != "none"
        else:
            self.has_reasoning = reasoning.OPEN in source or reasoning.CLOSE in source

        self.control_tokens = ControlTokens(tokenizer, source)
        self._hides_control_tokens = not settings.parse_control_tokens
        self._takes_parts = False
        if self._template:
            self._compile(is_given=bool(given))
            self._takes_parts = not self._shows_text(as_parts=False) and self._shows_text(as_parts=True)
            if self._hides_control_tokens:
                self.control_tokens.prepare()

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] = (),
    ) -> RenderedChat:
        if not self._template:
            raise InvalidRequestError("messages", "this model has no chat template; give one with --chat-template")
        if not messages:
            raise InvalidRequestError("messages", "there must be at least one")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        variables = self._with_defaults(variables or {})
        conversation = [self._normalized(message) for message in messages]
        size = checked_size(conversation, tools, variables)
        conversation = self._hidden(conversation)
        uses_tools = bool(tools) or any("tool_calls" in message for message in conversation)
        if uses_tools and not self._knows_tools:
            conversation = spell_out_tools(conversation, tools)
            tools = ()
        prefill = conversation[-1]["content"] if continue_final_message else ""
        if self._takes_parts:
            conversation = _in_parts(conversation)
        template = self._tool_template if tools else self._template
        apply = partial(
            self._apply,
            tools=list(tools) or None,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
        try:
            with template_meter.metered(template, size):
                try:
                    prompt: str = apply(conversation)
                except jinja2.TemplateError:  # some templates refuse a message with several calls
                    prompt = apply(one_call_a_message(conversation))
        except template_meter.OverBudgetError as error:
            raise InvalidRequestError("messages", f"the chat template was stopped: {error}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError("messages", f"the chat template refused them: {first_line(error)}") from None
        return replace(self.control_tokens.reveal(prompt), prefill=prefill)

    def _shows_text(self, as_parts: bool) -> bool:
        """A template for images may read only lists of parts, and silently drop a string."""
        try:
            with template_meter.metered(self._template, checked_size(_PROBE, (), {})):
                conversation = _in_parts(_PROBE) if as_parts else _PROBE
                prompt = self._apply(conversation, chat_template=self._template, tokenize=False)
        except Exception:  # a template is a program, and can raise anything
            return False
        return all(message["content"] in prompt for message in _PROBE)

    def _with_defaults(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if clash := self._reserved & variables.keys():
            raise InvalidRequestError("chat_template_kwargs", f"{min(clash)!r} is not a template variable")
        defaults = {name: value for name, value in self._default_variables.items() if variables.get(name) in _UNSET}
        return {**variables, **defaults}

    def _hidden(self, conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With aliases for the control tokens that users and tools spell."""
        if not self._hides_control_tokens:
            return conversation
        untrusted = [message for message in conversation if message["role"] not in _TRUSTED_ROLES]
        try:
            hidden = iter(self.control_tokens.hide(untrusted))
        except RecursionError:
            raise InvalidRequestError("messages", "they are nested too deeply") from None
        return [message if message["role"] in _TRUSTED_ROLES else next(hidden) for message in conversation]

    def _normalized(self, message: Message) -> dict[str, Any]:
        """A copy of the message in the form that templates expect."""
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str):
            raise InvalidRequestError("messages", "each must be an object with a role")
        if message.get("content") is None and role != "assistant":
            raise InvalidRequestError("messages", f"a {role} message has no content")
        fields = {name: value for name, value in message.items() if value is not None}
        if role == "developer" and not self._knows_developer:
            fields["role"] = "system"
        fields["content"] = _text_of(message.get("content"))
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = _with_parsed_arguments(calls)
        if not self.tool_format.id_prefix:
            _shorten_call_id(fields, "tool_call_id")
            for call in fields.get("tool_calls", ()):
                _shorten_call_id(call, "id")
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields["reasoning"])  # the templates' name for it
        return fields

    def _compile(self, is_given: bool) -> None:
        """Now, so that no request waits for it. A model whose own template is broken still serves completions."""
        try:
            template_meter.install(self._template)
            template_meter.install(self._tool_template)
        except jinja2.TemplateSyntaxError as error:
            if is_given:
                raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
            log.warning("the model's chat template is broken at line %d: %s", error.lineno, error.message)
