"""`LLM` and `AsyncLLM`: the gateway's AsyncLLM, called from the user's thread or event loop."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from octavo import _arguments, _pooling
from octavo._administration import Administered, AsyncAdministered
from octavo._arguments import Adapters, LoRARequests, Params, Priority, Progress, with_images_laid_out
from octavo._engine_args import EngineArgs
from octavo._local import LocalServer, settings_from, submit
from octavo._metrics import Metric, read_metrics
from octavo._pooling import ClassificationRequestOutput, EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from octavo._timed_outputs import TimedOutputs
from octavo.lora.request import LoRARequest
from octavo_api.generation.call import Call
from octavo_api.generation.chat import render_chat
from octavo_api.generation.conversation import Conversation
from octavo_api.generation.processor import Prompt, RouteOptions
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.outputs import RequestOutput
from octavo_api.requests.prepared import PreparedRequest
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.templates.messages import Message
from octavo_api.text.tools import Tools
from octavo_proto import engine_pb2 as pb
from octavo_runtime.errors import StartupError

_Result = TypeVar("_Result")


class PackedRequest(PreparedRequest):
    """A call's requests are all checked before any runs, so most of them wait. They do so in little memory.

    It has a message only from its submission to its end, and shares what is equal with the rest of its call.
    """

    def __init__(self, request: PreparedRequest, shared: dict[Any, Any]) -> None:
        """This uses `request` up. `shared` is one dict for the whole call."""
        vars(self).update(vars(request))
        self.drop_message()
        request.message.ClearField("prompt_tokens")
        rest = request.message.SerializeToString(deterministic=True)
        self._rest_of_message: bytes = shared.setdefault(rest, rest)
        self.hidden_tokens = shared.setdefault(request.hidden_tokens, request.hidden_tokens)

    @cached_property
    def message(self) -> pb.Request:  # type: ignore[override]
        message = pb.Request.FromString(self._rest_of_message)
        message.prompt_tokens.extend(self.prompt_tokens)
        return message

    def drop_message(self) -> None:
        vars(self).pop("message", None)


def _wait_for(work: Coroutine[Any, Any, _Result]) -> _Result:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, this aborts the requests and leaves the model ready


@contextmanager
def _naming_prompt(place: int, count: int) -> Iterator[None]:
    """An error says which of several prompts it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error} (prompt {place})" if count > 1 else str(error)) from None


class _Model:
    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Start an engine and a worker, and wait until they can generate.

        `model`, or `model_path=`, is a Hub id or a folder. `flags` are those of `octavo serve`, with underscores.
        """
        self._server = LocalServer(settings_from(model, flags))
        self._llm = self._server.llm
        self._adapters = Adapters(self._server.settings)
        self._ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def get_metrics(self) -> list[Metric]:
        """Each series that a server would have at `/metrics`, as it is now."""
        return _wait_for(read_metrics(self._llm.fleet))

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


class LLM(_Model, Administered):
    """A model for batches of prompts."""

    _given_template: tuple[str, ChatTemplate] | None = None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a string or `{"prompt_token_ids": [...]}`. Results are in the prompts' order."""
        _arguments.refuse_if_given(mm_processor_kwargs=mm_processor_kwargs)
        tokenization = _arguments.checked_tokenization(tokenization_kwargs)
        given = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        adapters = self._adapters.for_each(len(given), lora_request)
        options = {id(adapter): RouteOptions(adapter=adapter) for adapter in adapters}
        listed = [
            (_arguments.plain_prompt(each, tokenization.get("add_special_tokens")), options[id(adapter)])
            for each, adapter in zip(given, adapters, strict=True)
        ]
        return self._generate(listed, sampling_params, use_tqdm, priority, tokenization)

    def _generate(
        self,
        listed: list[tuple[Prompt, RouteOptions]],
        sampling_params: Params,
        use_tqdm: Progress,
        priority: Priority,
        tokenization: Mapping[str, Any],
    ) -> list[RequestOutput]:
        self._check_awake()
        checked = _arguments.params_for_each(
            count=len(listed),
            params=self.get_default_sampling_params() if sampling_params is None else sampling_params,
            priority=priority,
            truncate=tokenization.get("truncate_prompt_tokens"),
        )
        with _arguments.progress_bar(use_tqdm, total=len(listed), title="Generating") as bar:
            return _wait_for(self._run(listed, checked, bar))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        priority: Priority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        self._llm.processor.check_generates()
        _arguments.refuse_if_given(mm_processor_kwargs=mm_processor_kwargs)
        tokenization = _arguments.checked_tokenization(tokenization_kwargs)
        if chat_template_content_format not in ("auto", "string"):
            raise ValueError("chat_template_content_format: it must be auto or string, since a template is given text")
        if not isinstance(messages, list | tuple):
            raise ValueError(f"messages: expected a list of messages, not {type(messages).__name__}")
        histories: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        template = self._template(chat_template) if chat_template else self._llm.processor.chat_template
        empty = Conversation.model_construct(  # unchecked, since the template checks messages and images of any kind
            messages=[],
            tools=TypeAdapter(Tools).validate_python(tools or []),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=dict(chat_template_kwargs or {}),
            add_special_tokens=tokenization.get("add_special_tokens", False),
        )
        chats = (empty.model_copy(update={"messages": history}) for history in histories)
        prompts = _wait_for(self._render(chats, template, self._adapters.for_each(len(histories), lora_request)))
        return self._generate(prompts, sampling_params, use_tqdm, priority, tokenization)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
    ) -> list[EmbeddingRequestOutput]:
        """The embedding of each prompt, in the prompts' order."""
        self._check_awake()
        _arguments.refuse_if_given(lora_request=lora_request)
        fields = _pooling.fields_of(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        texts = _pooling.texts_of(prompts, "prompts", takes_tokens=True)
        dimensions = pooling_params.dimensions if pooling_params else None
        return _wait_for(_pooling.embed(self._llm, texts, fields, dimensions=dimensions, progress=use_tqdm))

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """What a classifier with one label makes of each prompt."""
        self._check_awake()
        fields = _pooling.fields_of(pooling_params, None, tokenization_kwargs)
        texts = _pooling.texts_of(prompts, "prompts", takes_tokens=True)
        return _wait_for(_pooling.classify(self._llm, texts, fields, progress=use_tqdm))

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each of `data_2` answers `data_1`, which is one query or one for each."""
        self._check_awake()
        _arguments.refuse_if_given(lora_request=lora_request)
        fields = _pooling.fields_of(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        queries = _pooling.texts_of(data_1, "data_1", takes_tokens=False)
        documents = _pooling.texts_of(data_2, "data_2", takes_tokens=False)
        return _wait_for(_pooling.score(self._llm, queries, documents, fields, progress=use_tqdm))

    def _template(self, source: str) -> ChatTemplate:
        """The last is kept, since a script gives the same one with each call."""
        if self._given_template is None or self._given_template[0] != source:
            settings = self._server.settings.model_copy(update={"chat_template": source})
            try:
                self._given_template = source, ChatTemplate(self._llm.processor.tokenizer, settings)
            except StartupError as error:
                raise ValueError(str(error).replace("--chat-template", "chat_template")) from None
        return self._given_template[1]

    async def _render(
        self, chats: Iterator[Conversation], template: ChatTemplate, adapters: list[pb.Adapter | None]
    ) -> list[tuple[Prompt, RouteOptions]]:
        """vLLM's `chat` gives a model's text unparsed, so from here on each is a prompt like any other."""
        prompts: list[tuple[Prompt, RouteOptions]] = []
        call = Call(self._llm)
        for place, (chat, adapter) in enumerate(zip(chats, adapters, strict=True)):
            with _naming_prompt(place, count=len(adapters)):
                rendered = await render_chat(call, chat, template)
            prompt = {"prompt": rendered, "add_special_tokens": chat.add_special_tokens}
            output_syntax = template.output_syntax(rendered)
            options = RouteOptions("messages", output_syntax=output_syntax, template=template, adapter=adapter)
            prompts.append((prompt, options))
        return prompts

    async def _run(
        self, prompts: list[tuple[Prompt, RouteOptions]], params: list[SamplingParams], bar: Any
    ) -> list[RequestOutput]:
        requests: list[tuple[str, PackedRequest]] = []
        shared: dict[Any, Any] = {}
        for place, ((prompt, options), each) in enumerate(zip(prompts, params, strict=True)):
            await yield_if_busy()  # the loop also carries other threads' streams, and the engines' heartbeats
            with _naming_prompt(place, count=len(prompts)):
                request = await self._llm.prepare(await with_images_laid_out(self._llm, prompt), each, options)
            requests.append((next(self._ids), PackedRequest(request, shared)))
        results: dict[int, RequestOutput] = {}
        tokens = 0
        with TimedOutputs(self._llm, requests) as outputs:
            async for place, output in (item async for item in outputs if item):
                results[place] = output
                requests[place][1].drop_message()
                tokens += sum(len(choice.token_ids) for choice in output.outputs)
                if elapsed := bar.format_dict["elapsed"]:
                    bar.set_postfix_str(f"{tokens / elapsed:.0f} output tokens/s", refresh=False)
                bar.update()
        return [results[place] for place in range(len(requests))]


class AsyncLLM(_Model, AsyncAdministered):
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
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as `sampling_params.output_kind` says. Closing or cancelling this aborts the request."""
        adapter = await asyncio.to_thread(self._adapters.find, lora_request) if lora_request else None
        params = _arguments.checked(sampling_params or self.get_default_sampling_params(), priority=priority)
        options = RouteOptions(adapter=adapter)
        outputs = self._run(_arguments.plain_prompt(prompt), params, options, request_id or next(self._ids))
        lock = asyncio.Lock()  # a cancelled read must unwind before the generator can be closed

        async def read() -> RequestOutput | None:
            async with lock:
                return await anext(outputs, None)

        async def close() -> None:
            async with lock:
                await outputs.aclose()

        try:
            while output := await asyncio.wrap_future(submit(read())):
                yield output
        finally:
            submit(close())

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one request or several. Each stream yields a last result, with the finish reason "abort"."""
        request_ids = _arguments.id_set(request_id)

        async def abort() -> None:
            self._preparing = {key: other for key, other in self._preparing.items() if other not in request_ids}
            for each in request_ids:
                self._llm.abort(each)

        await asyncio.wrap_future(submit(abort()))

    async def _run(
        self, prompt: Prompt, params: SamplingParams, options: RouteOptions, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        self._preparing[key := object()] = request_id
        try:
            request = await self._llm.prepare(await with_images_laid_out(self._llm, prompt), params, options)
        finally:
            aborted = self._preparing.pop(key, None) is None
        with TimedOutputs(self._llm, [(request_id, request)]) as outputs:
            if aborted:
                outputs.abort(request_id)
            async for item in outputs:
                if item:
                    yield item[1]


AsyncLLMEngine = AsyncLLM  # vLLM has both names
