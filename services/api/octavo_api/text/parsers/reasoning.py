from dataclasses import dataclass
from typing import Literal

from octavo_api.text.parsers.message import Message
from octavo_api.text.parsers.reader import Parse, Reader

OPEN = "<think>"
CLOSE = "</think>"
MAX_NEWLINES_AFTER = 2


@dataclass(frozen=True)
class Reasoning:
    """Whether the model may begin to think, or the template has already begun for it."""

    state: Literal["possible", "begun"]

    @classmethod
    def after(cls, prompt: str, prefill: str = "") -> "Reasoning | None":
        """None if it is too late to think. `prefill` is the start of the answer, if the prompt ends with one."""
        if prefill.strip() and not prefill.rstrip().endswith(CLOSE):
            is_inside_thought = prefill.rfind(OPEN) > prefill.rfind(CLOSE)
            return cls("begun") if is_inside_thought else None
        ending = prompt[-200:].rstrip()
        if ending.endswith(CLOSE):
            return None
        return cls("begun" if ending.endswith(OPEN) else "possible")

    def parse(self, reader: Reader, message: Message) -> Parse[None]:
        if (yield from reader.token(OPEN)) or self.state == "begun":
            yield from reader.until(CLOSE, message.reasoning)
            for _ in range(MAX_NEWLINES_AFTER):
                yield from reader.accept("\n")
