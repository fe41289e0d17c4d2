"""Which parts of a chat may spell which control tokens. All others pass through the template under aliases.

No part may spell a token with which the template frames a turn or a result.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.text.parsers.reasoning import THINK, Marks
from octavo_api.text.templates.capabilities import SYSTEM_ROLES, Json
from octavo_api.text.templates.control_tokens import ControlTokens, Trusted
from octavo_api.text.templates.probing import Prober
from octavo_api.text.tool_formats.learning import QUESTION

# Their makers tell users to write these in a system message: Gemma 4's switch for thinking, and two lists of tools.
_SWITCHES = (("<|think|>",), ("<|tool|>", "<|/tool|>"), ("<|tool_list_start|>", "<|tool_list_end|>"))
_THINKING = {"enable_thinking": True, "thinking": True}


def _closes_a_thought(before: str, after: str, marks: Marks) -> bool:
    """From the texts around a closing mark. One that is only mentioned is in a sentence, in quotes or in code."""
    in_sentence = before.endswith(" ") or after.startswith(tuple(" .,;:)"))
    in_quotes = before.endswith(tuple("\"'*")) and after.startswith(before[-1])
    return not (in_sentence or in_quotes or before.count("`") % 2 or marks.open in before)


class ControlTokenPolicy:
    def __init__(self, control_tokens: ControlTokens, prober: Prober, source: str) -> None:
        capabilities = prober.shapes

        def render(system: str) -> str:
            answer = {"role": "assistant", "content": "a"}
            chat = [{"role": "system", "content": system}] * capabilities.takes_system + [QUESTION, answer, QUESTION]
            return prober.render(chat)

        def is_read(token: str) -> bool:
            """Whether the template looks for it in a system message. Lengths are compared, as it may write the time."""
            return len(render(f"a {token} b")) != len(turns.replace("a probe b", f"a {token} b"))

        self._control_tokens = control_tokens
        turns = render("a probe b")
        frames_all = capabilities.tool_format and capabilities.tool_format.frames_all  # then its marks also end a turn
        self._marks = None if frames_all else capabilities.marks
        asked = prober.render([QUESTION], add_generation_prompt=True, **_THINKING)
        self._opens_thoughts = bool(self._marks and asked.rstrip().endswith(self._marks.open))
        literals = capabilities.tool_format.literals if capabilities.tool_format and not frames_all else ""
        # The template's own text may show calls to the model, so only its frames around the last turns count.
        frames = control_tokens.spelt_in(" ".join([turns.partition(QUESTION["content"])[2], *capabilities.end_tokens]))

        def beside_frames(texts: Iterable[str]) -> frozenset[str]:
            return control_tokens.spelt_in(" ".join(texts)) - frames

        of_thoughts = control_tokens.spelt_in(" ".join([*(self._marks or ()), *THINK]))
        self._in_prefill = of_thoughts | beside_frames([literals])
        switches = [each for group in _SWITCHES if group[-1] in source for each in group]
        switches += filter(is_read, beside_frames([source]))
        self._in_system = self._in_prefill | beside_frames([] if frames_all else switches)

    def hidden(
        self, conversation: list[Json], tools: Sequence[Json], variables: Mapping[str, Any], has_prefill: bool
    ) -> tuple[list[Json], Sequence[Json], Mapping[str, Any]]:
        prefill = len(conversation) - 1 if has_prefill else None
        contents = [self._pieces(message, is_prefill=index == prefill) for index, message in enumerate(conversation)]
        fields = [message | {"content": ""} for message in conversation]
        untrusted = [pieces[::2] for pieces in contents]
        try:  # all at once, since one limit counts them all
            fields, untrusted, tools, variables = self._control_tokens.hide([fields, untrusted, tools, variables])
        except RecursionError:
            raise InvalidRequestError("messages", "they or the tools are nested too deeply") from None
        for message, pieces, texts in zip(fields, contents, untrusted, strict=True):
            pieces[::2] = texts
            message["content"] = "".join(pieces)
        return fields, tools, variables

    def _pieces(self, message: Json, is_prefill: bool) -> list[Any]:
        """Of its content. The odd ones are the marks around an earlier thought, which templates look for."""
        content: str = message["content"]
        if message["role"] in SYSTEM_ROLES:
            return [Trusted(content, self._in_system)]
        if message["role"] != "assistant":
            return [content]
        if is_prefill:
            return [Trusted(content, self._in_prefill)]
        if not self._marks or message.get("reasoning_content"):
            return [content]
        opening = re.match(rf"\s*{re.escape(self._marks.open)}", content)
        start = opening.end() if opening else 0
        thought, close, answer = content[start:].partition(self._marks.close)
        # The prompt may have had the opening mark in the answer's place.
        if opening or not thought.strip() or (self._opens_thoughts and _closes_a_thought(thought, answer, self._marks)):
            return ["", content[:start], thought, close, answer]
        return [content]
