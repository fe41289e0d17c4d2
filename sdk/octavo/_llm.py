"""`LLM` and `AsyncLLM`: the gateway's AsyncLLM, called from the user's thread or event loop."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import TypeAdapter
from tqdm.auto import tqdm

from octavo._local import LocalServer, settings_from, submit
from octavo_api.generation.outputs import RequestOutput
from octavo_api.generation.processor import Prompt, RouteOptions
from octavo_api.generation.sampling_params import RequestOutputKind, SamplingParams
from octavo_api.text.chat import Message
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_api.text.tools import Tools

Params = SamplingParams | Sequence[SamplingParams] | None


def _checked(params: object, **changes: Any) -> SamplingParams:
    """A copy, validated again since a list in it may have been changed in place."""
    if not isinstance(params, SamplingParams):
        raise ValueError(f"sampling_params: expected SamplingParams, not {type(params).__name__}")
    return SamplingParams(**dict(params) | {name: value for name, value in changes.items() if value is not None})


class _Model:
    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Start an engine and a worker, and wait until they can generate.

        `model`, or `model_path=`, is a Hub id or a folder. `flags` are those of `octavo serve`, with underscores.
        """
        self._server = LocalServer(settings_from(model, flags))
        self._llm = self._server.llm
        self._ids = map(str, itertools.count())

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._llm.processor.tokenizer.transformers

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for. Used when a call gives no parameters."""
        return SamplingParams(**self._llm.processor.sampling_defaults)

    def shutdown(self) -> None:
        """End the processes now. They also end with this object and with the program."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class LLM(_Model):
    """A model for batches of prompts."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a string or `{"prompt_token_ids": [...]}`. Results are in the prompts' order."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._generate([(prompt, RouteOptions()) for prompt in listed], sampling_params, use_tqdm, priority)

    def _generate(
        self,
        listed: list[tuple[Prompt, RouteOptions]],
        sampling_params: Params,
        use_tqdm: bool | Callable[..., Any],
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = list(given) if isinstance(given, list | tuple) else [given] * len(listed)
        for name, values in (("sampling_params", params), ("priority", listed if priority is None else priority)):
            if len(values) != len(listed):
                raise ValueError(f"{name}: there are {len(values)} for {len(listed)} prompts")
        ranks = [None] * len(listed) if priority is None else priority
        final = RequestOutputKind.FINAL_ONLY
        checked = [_checked(each, priority=rank, output_kind=final) for each, rank in zip(params, ranks, strict=True)]
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(listed), desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
            future = submit(self._run(listed, checked, bar))
            try:
                return future.result()
            finally:
                future.cancel()  # after Ctrl-C, this aborts the requests and leaves the model ready

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        if not isinstance(messages, list | tuple):
            raise ValueError(f"messages: expected a list of messages, not {type(messages).__name__}")
        conversations: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        template = self._llm.processor.chat_template
        prompts: list[tuple[Prompt, RouteOptions]] = []
        offered = [tool.model_dump(exclude_none=True) for tool in TypeAdapter(Tools).validate_python(tools or [])]
        for conversation in conversations:
            chat = template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
                tools=offered,
            )
            reasoning = Reasoning.after(chat.text, chat.prefill) if template.has_reasoning else None
            options = RouteOptions(field="messages", reasoning=reasoning)
            prompts.append(({"prompt": chat, "add_special_tokens": False}, options))
        return self._generate(prompts, sampling_params, use_tqdm)

    async def _run(
        self, prompts: list[tuple[Prompt, RouteOptions]], params: list[SamplingParams], bar: Any
    ) -> list[RequestOutput]:
        requests = []
        for place, ((prompt, options), each) in enumerate(zip(prompts, params, strict=True)):
            try:
                requests.append((next(self._ids), await self._llm.prepare(prompt, each, options)))
            except ValueError as error:
                raise ValueError(f"{error} (prompt {place})" if len(prompts) > 1 else str(error)) from None
        results: dict[int, RequestOutput] = {}
        tokens = 0
        with self._llm.stream(requests) as outputs:
            async for place, output in (item async for item in outputs if item):
                results[place] = output
                tokens += sum(len(choice.token_ids) for choice in output.outputs)
                if elapsed := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / elapsed:.0f} output tokens/s", refresh=False)
                bar.update()
        return [results[place] for place in range(len(requests))]


class AsyncLLM(_Model):
    """A model for streaming, from any event loop. Making one blocks until the model is ready."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        super().__init__(model, **flags)
        self._preparing: dict[object, str] = {}  # an abort removes its request from here

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as `sampling_params.output_kind` says. Closing or cancelling this aborts the request."""
        params = _checked(sampling_params or self.get_default_sampling_params(), priority=priority)
        outputs = self._run(prompt, params, request_id or next(self._ids))
        turn = asyncio.Lock()  # a cancelled read must unwind before the generator can be closed

        async def read() -> RequestOutput | None:
            async with turn:
                return await anext(outputs, None)

        async def close() -> None:
            async with turn:
                await outputs.aclose()

        try:
            while output := await asyncio.wrap_future(submit(read())):
                yield output
        finally:
            submit(close())

    async def abort(self, request_id: str) -> None:
        """End a request. Its stream yields a last result, with the finish reason "abort"."""

        async def abort() -> None:
            self._preparing = {key: other for key, other in self._preparing.items() if other != request_id}
            self._llm.abort(request_id)

        await asyncio.wrap_future(submit(abort()))

    async def _run(
        self, prompt: Prompt, params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        self._preparing[key := object()] = request_id
        try:
            request = await self._llm.prepare(prompt, params)
        finally:
            aborted = self._preparing.pop(key, None) is None
        with self._llm.stream([(request_id, request)]) as outputs:
            if aborted:
                outputs.abort(request_id)
            async for item in outputs:
                if item:
                    yield item[1]
