from pydantic import Field

from octavo_runtime.settings import EngineLink, ModelSource, Words


class TextSettings(ModelSource):
    """What AsyncLLM needs, with or without HTTP in front of it."""

    tokenizer: str | None = Field(None, description="A Hub id or folder for the tokenizer. Default: the model.")
    chat_template: str | None = Field(None, description="A Jinja chat template, or its file. Default: the model's.")
    generation_config: str = Field(
        "auto",
        description="Where sampling defaults come from: `auto` (the model's generation_config.json), "
        "`vllm` (neutral values) or a folder.",
    )
    max_logprobs: int = Field(20, ge=-1, description="The most top logprobs that a request may ask for; -1 is any.")


class ApiSettings(EngineLink, TextSettings):
    host: str = Field("127.0.0.1", description="The address to listen on; `0.0.0.0` for all.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    served_model_name: Words = Field([], description="The model's names in the API. Default: as given to `--model`.")
    api_key: Words = Field([], repr=False, description="Require one of these bearer tokens on all routes but probes.")
