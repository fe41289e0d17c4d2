"""`LLM` and `AsyncLLM`: the gateway's AsyncLLM, called from the user's thread or event loop."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from tqdm.auto import tqdm

from octavo._local import LocalServer, submit
from octavo_api.chat import Message
from octavo_api.outputs import RequestOutput
from octavo_api.processor import Prompt
from octavo_api.sampling_params import RequestOutputKind, SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class _Model:
    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Start an engine and a worker, and wait until they can generate.

        `model`, or `model_path=`, is a Hub id or a folder. `flags` are those of `octavo serve`, with underscores.
        """
        self._server = LocalServer(model, flags)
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
    ) -> list[RequestOutput]:
        """Complete each prompt: a string or `{"prompt_token_ids": [...]}`. Results are in the prompts' order."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = [given] * len(listed) if isinstance(given, SamplingParams) else list(given)
        if len(params) != len(listed):
            raise ValueError(f"sampling_params: there are {len(params)} for {len(listed)} prompts")
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(listed), desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
            future = submit(self._run(listed, params, bar))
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
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        conversations: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        render = self._llm.processor.chat_template.render
        texts = [render(c, add_generation_prompt, continue_final_message, chat_template_kwargs) for c in conversations]
        return self.generate(
            [{"prompt": text, "add_special_tokens": False} for text in texts], sampling_params, use_tqdm
        )

    async def _run(self, prompts: list[Prompt], params: list[SamplingParams], bar: Any) -> list[RequestOutput]:
        final = {"output_kind": RequestOutputKind.FINAL_ONLY}
        requests = [
            (next(self._ids), await self._llm.prepare(prompt, each.model_copy(update=final)))
            for prompt, each in zip(prompts, params, strict=True)
        ]
        results: dict[int, RequestOutput] = {}
        tokens = 0
        async with aclosing(self._llm.stream(requests)) as outputs:
            async for place, output in outputs:
                results[place] = output
                tokens += sum(len(choice.token_ids) for choice in output.outputs)
                if elapsed := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / elapsed:.0f} output tokens/s", refresh=False)
                bar.update()
        return [results[place] for place in range(len(requests))]


class AsyncLLM(_Model):
    """A model for streaming, from any event loop. Making one blocks until the model is ready."""

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as `sampling_params.output_kind` says. Closing or cancelling this aborts the request."""
        params = sampling_params.clone() if sampling_params else self.get_default_sampling_params()
        request = await asyncio.wrap_future(submit(self._llm.prepare(prompt, params)))
        outputs = self._llm.stream([(request_id or next(self._ids), request)])
        turn = asyncio.Lock()  # a cancelled read must unwind before the generator can be closed

        async def read() -> tuple[int, RequestOutput] | None:
            async with turn:
                return await anext(outputs, None)

        async def close() -> None:
            async with turn:
                await outputs.aclose()

        try:
            while item := await asyncio.wrap_future(submit(read())):
                yield item[1]
        finally:
            submit(close())

    async def abort(self, request_id: str) -> None:
        """End a request. Its stream yields a last result, with the finish reason "abort"."""

        async def abort() -> None:
            self._llm.abort(request_id)

        await asyncio.wrap_future(submit(abort()))
