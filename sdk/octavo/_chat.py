"""`octavo chat`: a terminal chat with a running server."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from octavo._client import CHAT, Client, ServerError, Timing, connect
from octavo._settings import ChatSettings

T = TypeVar("T")

_HELP = """\
/clear        Forget the conversation, but keep the system prompt.
/model        List the server's models that can chat.
/model NAME   Go on with another model.
/exit         Leave, as Ctrl-D does.
/help         Show this.
Ctrl-C stops an answer. To send a command as a message, put a space before it."""


def _note(text: str) -> None:
    """Only answers go to stdout."""
    print(text, file=sys.stderr)


def _show(delta: dict[str, Any]) -> None:
    print(delta.get("reasoning") or delta.get("reasoning_content") or "", end="", flush=True, file=sys.stderr)
    print(delta.get("content") or "", end="", flush=True)


def _speed(timing: Timing) -> str:
    facts = [f"{timing.output_tokens} token{'s' * (timing.output_tokens != 1)}", f"the first after {timing.ttft:.2f} s"]
    if timing.tpot:
        facts.append(f"then {1 / timing.tpot:.1f} tokens/s")
    return f"[{', '.join(facts)}]"


class _Chat:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._opening = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
        self._turns: list[dict[str, str]] = []
        self.model, _ = self._call(partial(Client.find_model, name=settings.model_name, routes=[CHAT]))

    def _call(self, action: Callable[[Client], Awaitable[T]]) -> T:
        """Each call has its own loop, so that Ctrl-C ends that call alone."""

        async def call() -> T:
            async with connect(self._settings.url, self._settings.api_key) as client:
                return await action(client)

        return asyncio.run(call())

    def ask(self, text: str) -> None:
        """A question that fails or is stopped leaves the conversation as it was."""
        turns = [*self._turns, {"role": "user", "content": text}]
        body = {"model": self.model, "messages": self._opening + turns}
        body |= self._settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        timing = self._call(partial(Client.timed, route=CHAT, body=body, on_delta=_show))
        print(flush=True)
        self._turns = [*turns, {"role": "assistant", "content": timing.text}]
        if timing.finish_reason == "length":
            _note("[cut off by --max-tokens or the model's context]")
        if self._settings.stats:
            _note(_speed(timing))

    def obey(self, line: str) -> None:
        match line.split(maxsplit=1) if line.startswith("/") else []:
            case ["/clear"]:
                self._turns = []
                _note("The conversation is cleared.")
            case ["/model"]:
                for name, task in self._call(Client.models).items():
                    if task in (None, "generate"):
                        _note(f"{'*' if name == self.model else ' '} {name}")
            case ["/model", name]:
                self._call(partial(Client.probe, model=name.strip(), route=CHAT))
                self.model = name.strip()
                _note(f"Chatting with {self.model}.")
            case ["/exit" | "/quit"]:
                raise EOFError
            case ["/help" | "/?"]:
                _note(_HELP)
            case [word] if re.fullmatch("/[a-z]+", word):  # a path, or Qwen's /no_think, is a message
                _note(f"{word} is not a command; /help lists them.")
            case _ if line.strip():
                self.ask(line)


def run(settings: ChatSettings) -> None:
    chat = _Chat(settings)
    if settings.quick is not None:
        chat.ask(settings.quick)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)
    _note(f"Chatting with {chat.model}. /help lists the commands, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            try:
                chat.obey(line)
            except KeyboardInterrupt:
                print()
            except ServerError as error:
                _note(f"octavo: error: {error}")
