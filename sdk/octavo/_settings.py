"""The settings of the commands that run several services."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from octavo_api.settings import HttpSettings, ServedModelSettings
from octavo_engine.settings import SchedulingSettings, StatusLineSettings
from octavo_runtime.settings import Count, JsonObject, ModelSource, OneOrMore, Settings, Words, from_json
from octavo_worker.settings import WorkerSettings

# The launcher links its own children.
LINK_FIELDS = frozenset({"worker_address", "status_address"})
# What no entry in a list of models may set, besides the settings of HTTP.
PROCESS_FIELDS = LINK_FIELDS | {"log_level", "log_format", "enable_log_requests", "shutdown_timeout", "dual_stack"}
PROCESS_FIELDS |= {"profiler_config"}  # which opens routes of the gateway


def _on(value: bool) -> bool:
    if not value:
        raise ValueError("Octavo always does this")
    return value


AlwaysOn = Annotated[bool, AfterValidator(_on), Field(description="Accepted for vLLM's sake: it is always on.")]


class AlwaysOnSettings(Settings):
    enable_chunked_prefill: AlwaysOn = True
    async_scheduling: AlwaysOn = True


class LocalSettings(SchedulingSettings, StatusLineSettings, WorkerSettings, ServedModelSettings, AlwaysOnSettings):
    """What `LLM` takes."""

    data_parallel_size: Count = Field(
        1, le=256, description="Replicas to run, each an engine and a worker. They divide the devices. Also `-dp`."
    )

    @model_validator(mode="after")
    def _replicas_on_one_node(self) -> Self:
        if self.data_parallel_size > 1 and self.nnodes > 1:
            raise ValueError("--data-parallel-size needs --nnodes 1: run the services apart for more")
        return self


_Entry = Annotated[dict[str, Any], BeforeValidator(lambda given: {"model": given} if isinstance(given, str) else given)]
_Weights = Annotated[
    dict[Annotated[str, Field(min_length=1)], Annotated[float, Field(ge=0)]],
    BeforeValidator(lambda given: {given: 1} if isinstance(given, str) else given),
]


class ModelList(Settings):
    models: Annotated[list[_Entry], OneOrMore] = Field(
        [],
        description="Several models behind one address, as with `MODEL MODEL ...`. "
        "In `--config`, each may be a map of its own flags.",
    )
    aliases: Annotated[dict[Annotated[str, Field(min_length=1)], _Weights], BeforeValidator(from_json)] = Field(
        {}, description='Names that stand for models by weight: `{"chat": {"old": 9, "new": 1}}`.'
    )


class ModelsFileContent(ModelList):
    failures: dict[str, str] = {}  # noqa: RUF012 (from `octavo serve`: why it has given up a model's replicas)


class ServeSettings(LocalSettings, HttpSettings, ModelList):
    """With a list of models, its model's settings are their defaults."""

    model: str = Field(description=ModelSource.model_fields["model"].description)
    enable_prompt_tokens_details: AlwaysOn = True
    enable_auto_tool_choice: AlwaysOn = True

    @model_validator(mode="before")
    @classmethod
    def _list_or_model(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"model": ""} | given if given.get("models") else given


class BatchFiles(Settings):
    input_file: str = Field(description="The requests, in OpenAI's batch JSONL: a path or a URL. Also `-i`.")
    output_file: str = Field(
        description="The results: a file or a pipe. Requests that the file already answers are skipped. Also `-o`."
    )


class BatchSettings(LocalSettings, BatchFiles):
    enable_log_requests: bool = Field(False, description="Log a line for each request, beside the progress bar.")


class ClientSettings(Settings):
    url: str = Field("http://127.0.0.1:8000/v1", pattern="^https?://", description="The server's base URL.")
    model_name: str | None = Field(
        None, description="The model to ask for. Also `--model`. Default: the server's first that suits."
    )
    api_key: str | None = Field(
        None, repr=False, description="The server's key, also read from `OCTAVO_API_KEY`. Default: `OPENAI_API_KEY`."
    )


class RemoteBatchSettings(ClientSettings, BatchFiles):
    model_name: str | None = Field(None, description="The model to ask for, in place of the one that a line names.")
    max_concurrency: Count = Field(512, description="The most requests in flight. After a 429 there are fewer.")
    retry_timeout: float = Field(300, ge=0, description="Seconds for which a server that is down is tried again.")


def _split_at_commas(value: object) -> object:
    words = value if isinstance(value, list) else [value]
    return [part for word in words for part in str(word).split(",")]


def _objective(word: str) -> str:
    if not re.fullmatch(r"(ttft|tpot|e2el):\d+\.?\d*", word):
        raise ValueError("give ttft, tpot or e2el with its milliseconds, such as ttft:500")
    return word


class BenchOutput(Settings):
    output_json: str | None = Field(None, description="A file for the results of all loads.")
    save_result: bool | None = Field(None, description="Write each load's result to a file of its own, as vLLM does.")
    result_dir: str | None = Field(None, description="The folder for those files.")
    result_filename: str | None = Field(None, description="One name for them. The file has a line for each load.")
    append_result: bool = Field(False, description="Keep the lines that the file has.")
    save_detailed: bool = Field(False, description="Results also list each request's lengths, gaps and text.")
    metric_percentiles: Annotated[list[Annotated[float, Field(ge=0, le=100)]], BeforeValidator(_split_at_commas)] = (
        Field([], description="Percentiles for the results to hold beside 50, 90 and 99, such as `75,99.9`.")
    )
    label: str | None = Field(None, description="The run's name in its results and in a plot.")
    metadata: Annotated[list[Annotated[str, Field(pattern=".=")]], OneOrMore] = Field(
        [], description="More keys for the results, such as `gpu=H100`."
    )
    plot: str | None = Field(
        None, pattern=r"\.(png|svg|pdf)$", description="A .png, .svg or .pdf file for latency against throughput."
    )
    compare: Words = Field([], description="Files of earlier results, Octavo's or vLLM's, to draw in the plot too.")
    plot_only: bool = Field(False, description="Measure nothing, and draw only the files of `--compare`.")

    @model_validator(mode="after")
    def _something_to_draw(self) -> Self:
        if self.plot_only and not self.compare:
            raise ValueError("--plot-only needs --compare")
        if self.compare and not self.plot:
            raise ValueError("--compare needs --plot")
        return self


class BenchSettings(ClientSettings, BenchOutput):
    backend: Literal["openai", "vllm", "openai-chat", "openai-embeddings", "vllm-rerank"] | None = Field(
        None, description="The route to call. Default: completions, or else embeddings, or else reranking."
    )
    max_concurrency: Annotated[list[Count], OneOrMore] = Field(
        [], description="Requests in flight at once; several values make a sweep. Default: 1 4 16, or with a rate, any."
    )
    request_rate: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=True)]], OneOrMore] = Field(
        [], description="Requests a second, arriving at random; `inf` is all at once. Several values make a sweep."
    )
    burstiness: float = Field(
        1, ge=0.001, allow_inf_nan=True, description="At a rate, 1 is a Poisson process, less is burstier, `inf` even."
    )
    num_prompts: Count | None = Field(
        None, description="Prompts at each load. Default: enough for 32 requests, or for 4 for each at once."
    )
    input_len: Count = Field(128, description="Words in a synthetic prompt, which are about a token each.")
    random_prefix_len: int = Field(0, ge=0, description="Words that synthetic prompts share, before their own.")
    num_prefixes: Count = Field(1, description="How many such prefixes there are. Each is used equally often.")
    random_batch_size: Count = Field(1, description="Prompts in a request to an embedder or a reranker.")
    output_len: Count = Field(
        64, description="`max_tokens`, unless a request has its own. If given, it replaces ShareGPT's lengths."
    )
    dataset: str | None = Field(
        None, description="A JSONL or JSON file of `prompt`s, `messages`, batch requests or ShareGPT conversations."
    )
    extra_body: JsonObject = Field({}, description="Fields to add to every request, as JSON.")
    chat: bool = Field(False, description="Send prompts as chat messages.")
    ignore_eos: bool = Field(True, description="Ask for all of `max_tokens`. Turn it off for servers that lack it.")
    goodput: Annotated[list[Annotated[str, AfterValidator(_objective)]], OneOrMore] = Field(
        [], description="Count the requests that keep to limits in milliseconds, such as `ttft:500 tpot:50 e2el:9000`."
    )

    @property
    def objectives(self) -> dict[str, float]:
        """In seconds."""
        return {name: float(most) / 1000 for name, most in (each.split(":") for each in self.goodput)}


class ChatSettings(ClientSettings):
    system_prompt: str | None = Field(None, description="A system message to begin with.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Default: the server's.")
    max_tokens: Count | None = Field(None, description="The most tokens in an answer. Default: the server's.")
    stats: bool = Field(True, description="After each answer, show its tokens and speed on stderr.")
    quick: str | None = Field(None, description="Send this one message, print the answer and exit. Also `-q`.")
