"""From messages to a prompt, through the model's template. transformers renders it in Jinja's sandbox."""

import inspect
import json
import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jinja2

from octavo_api.errors import InvalidRequestError
from octavo_api.settings import TextSettings
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_api.text.prompt_images import Layouts, PromptImages
from octavo_api.text.structured_output.grammars import OutputSyntax
from octavo_api.text.templates import conversations, fields, image_parts, probing, sandbox, tool_results
from octavo_api.text.templates.capabilities import Json, TemplateCapabilities
from octavo_api.text.templates.control_token_policy import ControlTokenPolicy
from octavo_api.text.templates.control_tokens import ControlTokens, RenderedChat
from octavo_api.text.templates.files import BUILTIN, Templates, given_templates, with_preludes
from octavo_api.text.templates.messages import Message, normalized
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_api.text.tool_formats import named
from octavo_api.text.tool_formats.learning import QUESTION
from octavo_api.text.tool_formats.sections import SectionedFormat
from octavo_runtime.errors import StartupError, first_line

log = logging.getLogger(__name__)

_PROBE_TRIES = 2  # a garbage collection can use up a probe's time, which must not pass for a refusal
_DAY = "%b %d %Y"
_CLOCK = re.compile(r"""\bstrftime_now\s*\(\s*(?:["']([^"']*))?""")  # with the format, if that is written in place
_UNSET = (None, "auto")  # a variable with such a value takes the server's default, which vLLM does too


def _split_templates(templates: Templates) -> tuple[str, str]:
    """The template for plain chat and the one for chat with tools. A model has one for both, or several by name."""
    if not isinstance(templates, dict):
        return templates, templates
    default = templates.get("default", "")
    return default, templates.get("tool_use") or default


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
        templates = given or tokenizer.transformers.chat_template or BUILTIN.get(tokenizer.model_type, "")
        self._template, self._tool_template = map(with_preludes, _split_templates(templates))
        source = self._template + self._tool_template
        self.capabilities = TemplateCapabilities()
        self._takes_functions = bool(re.search(probing.OWN_VARIABLE_FOR_TOOLS, source))
        self._date_formats = [found or _DAY for found in _CLOCK.findall(source)] + [_DAY] * self._takes_functions
        flags = settings.tool_call_parser, settings.reasoning_parser, settings.parse_control_tokens
        self.sources = self._template, self._tool_template, self._default_variables, flags  # all that it is made from
        self._no_tools: list[Json] | None = None
        if self._template:
            self._compile(is_given=bool(given))
            if not self._attempt([QUESTION]) and self._attempt([QUESTION], tools=[]):  # it loops over them regardless
                self._no_tools = []
            parsers = settings.tool_call_parser, settings.reasoning_parser
            self.capabilities = probing.find_capabilities(self._attempt, source, *parsers)
        self.tool_format = self.capabilities.tool_format or named.JSON_LIST
        spoken = " ".join([source, self.tool_format.literals, *(self.capabilities.marks or ())])
        added = tokenizer.added_tokens()
        self._added_tokens = {text: token for text, token in added.items() if text.strip() and text in spoken}
        self.end_tokens = tokenizer.special_ids.intersection(map(added.get, self.capabilities.end_tokens))

        self.control_tokens = ControlTokens(tokenizer, source)
        self._policy = None
        if self._template and not settings.parse_control_tokens:
            prober = probing.Prober(self._attempt, self.capabilities)
            self._policy = ControlTokenPolicy(self.control_tokens, prober, source)
            self.control_tokens.prepare()

    def date(self) -> str:
        """What it would now read from the clock. Most templates read nothing."""
        return "".join(map(time.strftime, self._date_formats))

    def output_syntax(self, chat: RenderedChat) -> OutputSyntax:
        marks = self.capabilities.marks
        after = self.tool_format.thinking_after if isinstance(self.tool_format, SectionedFormat) else Reasoning.after
        thinking = after(chat.text, chat.prefill, marks) if marks else None
        return OutputSyntax(tool_format=self.tool_format, thinking=thinking, added_tokens=self._added_tokens)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Json] = (),
        images: PromptImages | None = None,
    ) -> RenderedChat:
        """`images` are those that were taken out of the messages."""
        if not self._template:
            raise InvalidRequestError("messages", "this model has no chat template; give one with --chat-template")
        if not messages:
            raise InvalidRequestError("messages", "there must be at least one")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError("continue_final_message", "it needs add_generation_prompt to be false")
        conversation = [normalized(message, self.capabilities) for message in messages]
        variables = variables or {}
        size = sandbox.checked_size(conversation, tools, self._with_defaults(variables))
        if self._policy:
            conversation, tools, variables = self._policy.hidden(conversation, tools, variables, continue_final_message)
        variables = self._with_defaults(variables)
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = self.capabilities.nearest_effort(variables["reasoning_effort"])
        variables |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        conversation, images = self._paired(conversation, images)
        conversation = conversations.reshaped(conversation, tools, self.capabilities)
        tools = tools if self.capabilities.knows_tools else ()  # or else the messages now describe them
        try:
            prompt = self._prompt(conversation, tools, variables, images.layouts if images else None, size)
        except sandbox.OverBudgetError as error:
            raise InvalidRequestError("messages", f"the chat template was stopped: {error}") from None
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError("messages", f"{_broken(error)}; give another with --chat-template") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError("messages", f"the chat template refused them: {first_line(error)}") from None
        prompt = images.laid_out(prompt) if images else prompt
        prefill = conversation[-1]["content"] if continue_final_message else ""
        needs_answer = variables.get("force_nonempty_content") is True
        return replace(self.control_tokens.reveal(prompt), prefill=prefill, images=images, needs_answer=needs_answer)

    def _prompt(
        self, conversation: list[Json], tools: Sequence[Json], variables: Json, layouts: Layouts | None, size: int
    ) -> str:
        """The one rendering of a chat. The capabilities say in which form the template takes it."""
        capabilities = self.capabilities
        if capabilities.required_fields:
            whole = fields.Completed(conversation, tools)
            if whole.missing & capabilities.required_fields:
                conversation, tools = whole.conversation, whole.tools
        texts: list[str] = []
        if capabilities.call_opening:
            conversation, texts = fields.without_texts_beside_calls(conversation)
        roles_with_images = {each["role"] for each in conversation if layouts and image_parts.MARK in each["content"]}
        conversation = fields.in_its_shapes(conversation, capabilities)
        if layouts and all(capabilities.writes_image(role, layouts.placeholder) for role in roles_with_images):
            conversation = image_parts.as_parts(conversation)
        prompt = self._apply(conversation, list(tools) or None, variables, size)
        if texts:
            prompt = fields.with_texts_before_calls(prompt, texts, capabilities.call_opening)
        return prompt.replace(image_parts.MARK, layouts.in_text) if layouts else prompt

    def _apply(self, conversation: list[Json], tools: list[Json] | None, variables: Json, size: int) -> str:
        template = self._tool_template if tools else self._template
        if self._takes_functions:  # the day alone, so that prompts share a prefix
            functions = json.dumps([tool["function"] for tool in tools or ()], indent=4, ensure_ascii=False)
            variables = {"functions": functions, "datetime": time.strftime(_DAY)} | variables
        tools = self._no_tools if tools is None else tools
        with sandbox.metered(template, size):
            text = self._apply_template(conversation, tools=tools, chat_template=template, tokenize=False, **variables)
        return str(text)

    def _attempt(self, conversation: list[Json], tools: list[Json] | None = None, **variables: Any) -> str:
        """For a probe. Nothing if the template refuses."""
        for _ in range(_PROBE_TRIES):
            try:
                return self._apply(conversation, tools, variables, sandbox.checked_size(conversation, tools))
            except sandbox.OverBudgetError:
                continue
            except Exception:  # a template is a program, and can raise anything
                break
        return ""

    def _with_defaults(self, variables: Mapping[str, Any]) -> Json:
        if clash := self._reserved & variables.keys():
            raise InvalidRequestError("chat_template_kwargs", f"{min(clash)!r} is not a template variable")
        defaults = {name: value for name, value in self._default_variables.items() if variables.get(name) in _UNSET}
        merged = {**variables, **defaults}
        if merged.get("enable_thinking") is False and variables.get("thinking") in _UNSET:
            merged["thinking"] = False  # the only switch that Kimi's templates read
        return merged

    def _paired(self, conversation: list[Json], images: PromptImages | None) -> tuple[list[Json], PromptImages | None]:
        pair = partial(tool_results.paired, keeps_lone_results=self.capabilities.takes_lone_results)
        if not images:
            return pair(conversation), None
        conversation, order = image_parts.rearranged(conversation, pair)
        return conversation, replace(images, pictures=[images.pictures[index] for index in order])

    def _compile(self, is_given: bool) -> None:
        """Now, so that no request waits for it. A model whose own template is broken still serves completions."""
        try:
            sandbox.install(self._template)
            sandbox.install(self._tool_template)
        except jinja2.TemplateSyntaxError as error:
            if is_given:
                raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
            log.warning("%s, so chats that need it are refused", _broken(error))
