"""From messages to a prompt, through the model's template. transformers renders it in Jinja's sandbox."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from octavo_api.errors import InvalidRequestError
from octavo_api.tokenizer import Tokenizer
from octavo_runtime.errors import StartupError, first_line

Message = Mapping[str, Any]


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


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None) -> None:
        self._apply = tokenizer.transformers.apply_chat_template
        self._reserved = set(inspect.signature(self._apply).parameters) | {"messages", "conversations"}
        own = tokenizer.transformers.chat_template
        self._template = _given_template(override) if override else own.get("default") if isinstance(own, dict) else own
        self._knows_developer = bool(re.search("""["']developer["']""", self._template or ""))
        if override:
            self._check_syntax()

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self._template:
            raise InvalidRequestError("messages", "this model has no chat template; give one with --chat-template")
        if not messages:
            raise InvalidRequestError("messages", "there must be at least one")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        if clash := self._reserved & set(variables or ()):
            raise InvalidRequestError("chat_template_kwargs", f"{min(clash)!r} is not a template variable")
        conversation = [self._normalized(message) for message in messages]
        try:
            prompt: str = self._apply(
                conversation,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables or {},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError("messages", f"the chat template refused them: {first_line(error)}") from None
        return prompt

    def _normalized(self, message: Message) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
            raise InvalidRequestError("messages", "each must be an object with a role")
        if message.get("content") is None and role != "assistant":
            raise InvalidRequestError("messages", f"a {role} message has no content")
        if role == "developer" and not self._knows_developer:
            role = "system"
        present = {name: value for name, value in message.items() if value is not None}
        return present | {"role": role, "content": _text_of(message.get("content"))}

    def _check_syntax(self) -> None:
        try:
            self._apply([{"role": "user", "content": ""}], chat_template=self._template, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
        except Exception:  # it may well refuse this conversation and take real ones
            return
