"""The settings of the commands that run several services."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from octavo_api.settings import FleetSettings, HttpSettings, TextSettings
from octavo_engine.settings import SchedulingSettings
from octavo_runtime.settings import Count, JsonObject, OneOrMore, Settings
from octavo_worker.settings import WorkerSettings

# The launcher links its own children.
LINK_FIELDS = frozenset({"worker_address", "status_address"})


def _on(value: bool) -> bool:
    if not value:
        raise ValueError("Octavo always does this")
    return value


AlwaysOn = Annotated[bool, AfterValidator(_on), Field(description="Accepted for vLLM's sake: it is always on.")]


class AlwaysOnSettings(Settings):
    enable_chunked_prefill: AlwaysOn = True
    async_scheduling: AlwaysOn = True


class LocalSettings(SchedulingSettings, WorkerSettings, FleetSettings, TextSettings, AlwaysOnSettings):
    """What `LLM` takes."""

    data_parallel_size: Count = Field(
        1, le=256, description="Replicas to run, each an engine and a worker. They divide the devices. Also `-dp`."
    )

    @model_validator(mode="after")
    def _replicas_on_one_node(self) -> Self:
        if self.data_parallel_size > 1 and self.nnodes > 1:
            raise ValueError("--data-parallel-size needs --nnodes 1: run the services apart for more")
        return self


class ServeSettings(LocalSettings, HttpSettings):
    enable_prompt_tokens_details: AlwaysOn = True
    enable_auto_tool_choice: AlwaysOn = True


class BatchFiles(Settings):
    input_file: str = Field(description="The requests, in OpenAI's batch JSONL: a path or a URL. Also `-i`.")
    output_file: str = Field(
        description="The results: a file or a pipe. Requests that the file already answers are skipped. Also `-o`."
    )


class BatchSettings(LocalSettings, BatchFiles):
    enable_log_requests: bool = Field(False, description="Log a line for each request, beside the progress bar.")


class ClientSettings(Settings):
    url: str = Field("http://127.0.0.1:8000/v1", pattern="^https?://", description="The server's base URL.")
    model_name: str | None = Field(None, description="The model to ask for. Default: the server's first.")
    api_key: str | None = Field(None, repr=False, description="The server's key. Default: `OPENAI_API_KEY`.")


class RemoteBatchSettings(ClientSettings, BatchFiles):
    model_name: str | None = Field(None, description="The model to ask for, in place of the one that a line names.")
    max_concurrency: Count = Field(512, description="The most requests in flight. After a 429 there are fewer.")
    retry_timeout: float = Field(300, ge=0, description="Seconds for which a server that is down is tried again.")


class BenchSettings(ClientSettings):
    max_concurrency: Annotated[list[Count], OneOrMore] = Field(
        [], description="Requests in flight at once; several values make a sweep. Default: 1 4 16, or with a rate, any."
    )
    request_rate: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=True)]], OneOrMore] = Field(
        [], description="Requests a second, arriving at random; `inf` is all at once. Several values make a sweep."
    )
    num_prompts: Count | None = Field(None, description="Requests at each load. Default: 32, or 4 for each at once.")
    input_len: Count = Field(128, description="Words in a synthetic prompt, which are about a token each.")
    output_len: Count = Field(64, description="`max_tokens`, unless the dataset gives its own.")
    dataset: str | None = Field(
        None, description="A JSONL or JSON file of `prompt`s, `messages`, batch requests or ShareGPT conversations."
    )
    extra_body: JsonObject = Field({}, description="Fields to add to every request, as JSON.")
    chat: bool = Field(False, description="Send prompts as chat messages.")
    ignore_eos: bool = Field(True, description="Ask for all of `max_tokens`. Turn it off for servers that lack it.")
    output_json: str | None = Field(None, description="A file for the results.")
    plot: str | None = Field(
        None, pattern=r"\.(png|svg|pdf)$", description="A .png, .svg or .pdf file for latency against throughput."
    )


class ChatSettings(ClientSettings):
    system_prompt: str | None = Field(None, description="A system message to begin with.")
    quick: str | None = Field(None, description="Send this one message, print the answer and exit. Also `-q`.")
