"""`octavo chat`: a terminal chat with a running server."""

import asyncio
import contextlib
import sys

from octavo._client import ServerError, connect
from octavo._settings import ChatSettings


async def _first_model(settings: ChatSettings) -> str:
    async with connect(settings.url, settings.api_key) as client:
        return await client.first_model()


async def _answer(settings: ChatSettings, model: str, messages: list[dict[str, str]]) -> str:
    pieces = []
    async with connect(settings.url, settings.api_key) as client:
        async for event in client.stream("/chat/completions", {"model": model, "messages": messages}):
            for delta in (choice["delta"] for choice in event["choices"]):
                print(delta.get("reasoning") or "", end="", flush=True, file=sys.stderr)
                pieces.append(delta.get("content") or "")
                print(pieces[-1], end="", flush=True)
    print()
    return "".join(pieces)


def run(settings: ChatSettings) -> None:
    model = settings.model_name or asyncio.run(_first_model(settings))
    history = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    if settings.quick is not None:
        asyncio.run(_answer(settings, model, [*history, {"role": "user", "content": settings.quick}]))
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)
    print(f"Chatting with {model}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            asked = [{"role": "user", "content": input("> " if sys.stdin.isatty() else "")}]
        except (EOFError, KeyboardInterrupt):
            return
        try:
            if asked[0]["content"].strip():
                answer = asyncio.run(_answer(settings, model, history + asked))
                history += [*asked, {"role": "assistant", "content": answer}]
        except KeyboardInterrupt:
            print()
        except ServerError as error:  # the conversation so far is kept
            print(f"octavo: error: {error}", file=sys.stderr)
