"""From messages to a prompt, through the model's template. transformers renders it in Jinja's sandbox."""

import contextlib
import hashlib
import inspect
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import pydantic_core

from octavo_api.errors import InvalidRequestError
from octavo_api.settings import TextSettings
from octavo_api.text.control_tokens import ControlTokens, RenderedChat
from octavo_api.text.parsers import TOOL_FORMATS, reasoning
from octavo_api.text.tokenizer import Tokenizer
from octavo_api.text.tools import one_call_a_message, spell_out_tools
from octavo_runtime.errors import StartupError, first_line

Message = Mapping[str, Any]

log = logging.getLogger(__name__)

_TRUSTED_ROLES = ("system", "developer", "assistant")


def _given_template(source: str) -> str:
    try:
        template = Path(source).read_text("utf-8-sig") if os.path.isfile(source) else source
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template {source!r}: {first_line(error)}") from None
    if "{" not in template:
        raise StartupError(f"--chat-template {source!r} is neither a Jinja template nor a file that holds one")
    return template


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InvalidRequestError("messages", "content must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "refusal"):
            raise InvalidRequestError("messages", f"only text is supported, and a content part has the type {kind!r}")
        text = part.get(kind) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InvalidRequestError("messages", "a text part's text must be a string")
        texts.append(text)
    return "\n".join(texts)


def _with_parsed_arguments(call: object) -> dict[str, Any]:
    """OpenAI has the arguments as a string, and templates expect the object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict) or "name" not in function:
        raise InvalidRequestError("messages", "each of tool_calls must have a function with a name")
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(RecursionError, TypeError, ValueError):  # a model's own broken JSON comes back to it
        arguments = pydantic_core.from_json(arguments)
    return call | {"function": function | {"arguments": arguments}}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self._apply = tokenizer.transformers.apply_chat_template
        self._reserved = set(inspect.signature(self._apply).parameters) | {"messages", "conversations"}
        given = _given_template(settings.chat_template) if settings.chat_template else None
        own: Any = given or tokenizer.transformers.chat_template or ""
        self._template: str = own.get("default", "") if isinstance(own, dict) else own
        self._tool_template: str = own.get("tool_use") or self._template if isinstance(own, dict) else own
        source = self._template + self._tool_template
        self._knows_developer = bool(re.search("""["']developer["']""", source))
        self._knows_tools = bool(re.search(r"{[{%][^}]*\btools\b", source))
        signed = (name for name, form in TOOL_FORMATS.items() if any(sign in source for sign in form.template_signs))
        recognized = next(signed, None) if self._knows_tools else None
        self.tool_format = TOOL_FORMATS[settings.tool_call_parser or recognized or "hermes"]
        self.reasons = settings.reasoning_parser != "none" and bool(
            settings.reasoning_parser or reasoning.CLOSE in source or reasoning.OPEN in source
        )
        self.control_tokens, self._guards = ControlTokens(tokenizer, source), not settings.parse_control_tokens
        if self._knows_tools and not (settings.tool_call_parser or recognized):
            log.warning("the chat template's tool format is not known; assuming hermes (see --tool-call-parser)")
        if given:
            self._check_syntax()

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
        if clash := self._reserved & set(variables or ()):
            raise InvalidRequestError("chat_template_kwargs", f"{min(clash)!r} is not a template variable")
        conversation = [self._normalized(message) for message in messages]
        if not self._knows_tools and (tools or any("tool_calls" in message for message in conversation)):
            conversation, tools = spell_out_tools(conversation, tools), ()
        apply = partial(
            self._apply,
            tools=list(tools) or None,
            chat_template=self._tool_template if tools else self._template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables or {},
        )
        try:
            try:
                prompt: str = apply(conversation)
            except jinja2.TemplateError:
                prompt = apply(one_call_a_message(conversation))
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError("messages", f"the chat template refused them: {first_line(error)}") from None
        prefill = conversation[-1]["content"] if continue_final_message else ""
        return replace(self.control_tokens.reveal(prompt), prefill=prefill)

    def _normalized(self, message: Message) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
            raise InvalidRequestError("messages", "each must be an object with a role")
        if message.get("content") is None and role != "assistant":
            raise InvalidRequestError("messages", f"a {role} message has no content")
        fields = {name: value for name, value in message.items() if value is not None}
        fields["role"] = "system" if role == "developer" and not self._knows_developer else role
        fields["content"] = _text_of(message.get("content"))
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = list(map(_with_parsed_arguments, calls if isinstance(calls, list) else [None]))
        if not self.tool_format.id_prefix:
            for holder, key in ((fields, "tool_call_id"), *((call, "id") for call in fields.get("tool_calls", ()))):
                if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", str(holder[key])):
                    holder[key] = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields["reasoning"])  # the templates' name for it
        return self.control_tokens.hide(fields) if self._guards and role not in _TRUSTED_ROLES else fields

    def _check_syntax(self) -> None:
        try:
            self._apply([{"role": "user", "content": ""}], chat_template=self._template, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
        except Exception:  # it may well refuse this conversation and take real ones
            return
