import json
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from octavo_runtime.addresses import Address, default_address
from octavo_runtime.settings import (
    AdapterSettings,
    Count,
    ImageSettings,
    JsonObject,
    Link,
    ModelSource,
    OneOrMore,
    ProfilerSettings,
    RequestLog,
    ServedName,
    Service,
    Settings,
    StatusPort,
    Words,
)

# vLLM's names. One that has no format in `text/tool_formats/named.py` leaves the choice to the chat template.
_TOOL_PARSERS = """
    apertus cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 dots
    ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc granite4 hermes hf hunyuan_a13b
    hy_v3 hy_v4 inkling internlm jamba k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3_json llama4_json
    llama4_pythonic longcat mimo minicpm5 minimax_m2 minimax_m3 mistral muse_glimmer olmo3 openai phi4_mini_json
    plamo3 poolside_v1 pythonic qwen3_coder qwen3_json qwen3_xml seed_oss step3 step3p5 xlam
"""
_REASONING_PARSERS = """
    cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 gemma4 glm45 glm47
    granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling k2_horizon kimi_k2 kimi_k3 ling3
    mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3 mistral muse_glimmer nemotron_v3 olmo3
    openai_gptoss plamo3 poolside_v1 qwen3 seed_oss step3 step3p5
"""


def _one_of(names: str) -> AfterValidator:
    def check(name: str | None) -> str | None:
        if name and name not in names.split():
            raise ValueError(f"it must be one of {', '.join(names.split())}")
        return name

    return AfterValidator(check)


def _one_word(key: str) -> str:
    if key.split() != [key]:
        raise ValueError("a key cannot be empty or hold white space")
    return key


def _json_or_words(value: object) -> object:
    """vLLM takes these lists as JSON."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return json.loads(text) if text.startswith("[") else text.split()


JsonOrWords = Annotated[list[str], BeforeValidator(_json_or_words)]
Keys = Annotated[list[Annotated[str, AfterValidator(_one_word)]], OneOrMore]


class TenantEntry(BaseModel):
    """What --tenants gives for one name."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    api_key: Keys = Field(min_length=1, repr=False)
    max_requests: int | None = Field(None, gt=0)
    shared_cache: str | None = Field(None, min_length=1)  # tenants that give the same name share a prefix cache
    models: Words = Field([], min_length=1)  # the names that it may use. Only leaving it out allows all, not a blank.


def _checked_tenants(tenants: dict[str, Any]) -> dict[str, Any]:
    """The messages count the tenants and quote nothing, since a key may stand where a name should."""
    if not tenants:
        raise ValueError("it names no tenant")
    taken: set[str] = set()
    for place, (name, fields) in enumerate(tenants.items(), start=1):
        if not re.fullmatch(r"(?!key-\d+$)[A-Za-z0-9_.@-]{1,64}", name):
            raise ValueError(f"the name of tenant {place} must be 1 to 64 letters, digits and _.@-, and not key-N")
        try:
            keys = TenantEntry.model_validate(fields).api_key
        except ValidationError as error:
            field = next(iter(error.errors()[0]["loc"]), None)
            fault = f"a wrong {field}" if field in TenantEntry.model_fields else "an unknown field"
            form = (
                '{"api_key": one or more keys with no white space, "max_requests": an optional count above 0, '
                '"shared_cache": an optional name, "models": an optional list of one or more names}'
            )
            raise ValueError(f"tenant {place} has {fault if field else 'no fields'}: it must be {form}") from None
        if taken.intersection(keys):
            raise ValueError(f"tenant {place} has the key of another")
        taken.update(keys)
    return tenants


def _root_path(path: str) -> str:
    segments = path.strip("/")
    if not re.fullmatch(r"[\w.~/@:+=-]*", segments, re.ASCII):
        raise ValueError("it must be a URL's path, such as /llm")
    return f"/{segments}" if segments else ""


def _host(name: str) -> str:
    """As a parsed URL has it."""
    bare = name.strip().strip("[]").lower()
    if not re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", bare):
        raise ValueError("each must be one host's name, such as images.example.com, with no scheme, port or wildcard")
    return bare.encode("idna").decode()


class MediaSettings(ImageSettings):
    allowed_media_domains: Annotated[list[Annotated[str, AfterValidator(_host)]], OneOrMore] = Field(
        [], description="The hosts from which images' URLs are fetched. Default: none, so only `data:` URLs work."
    )


class ReplyMetricsSettings(Settings):
    enable_per_request_metrics: bool = Field(
        False, description="Give every reply `metrics`, which say where its time went. A request can also ask."
    )


class TextSettings(MediaSettings, ReplyMetricsSettings, AdapterSettings, ModelSource):
    """What AsyncLLM needs, with or without HTTP in front of it."""

    tokenizer: str | None = Field(None, description="A Hub id or folder for the tokenizer. Default: the model.")
    chat_template: str | None = Field(None, description="A Jinja chat template, or its file. Default: the model's.")
    generation_config: str = Field(
        "auto",
        description="Where sampling defaults come from: `auto` (the model's generation_config.json), "
        "`vllm` (neutral values) or a folder.",
    )
    override_generation_config: JsonObject = Field({}, description="Sampling defaults that replace those.")
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="Variables for the chat template, unless a request's `chat_template_kwargs` gives them."
    )
    max_logprobs: int = Field(20, ge=-1, description="The most top logprobs that a request may ask for; -1 is any.")
    seed: int | None = Field(None, description="Makes the seeds of requests that give none repeat from run to run.")
    tool_call_parser: Annotated[str | None, _one_of(_TOOL_PARSERS)] = Field(
        None,
        description="One of vLLM's names, for a template that does not show its format. Default: the template's.",
    )
    reasoning_parser: Annotated[str | None, _one_of(f"none {_REASONING_PARSERS}")] = Field(
        None,
        description="Any of vLLM's names returns a thought as `reasoning`, between the template's marks or else think "
        "tags, and `none` leaves it in the content. Default: on if the template has marks.",
    )
    parse_control_tokens: bool = Field(
        False, description="As in vLLM, let all messages and tools spell control tokens, and so forge turns."
    )


class FleetSettings(Link, Service, ServedName, RequestLog):
    failover: bool = Field(True, description="Resume the requests of a lost replica on another. Off: they fail.")
    hold_timeout: float = Field(120, ge=0, description="The most seconds that a request waits for a ready replica.")
    control_timeout: float = Field(
        600,
        ge=0,
        description="The most seconds that requests may go on with replaced weights. "
        "A pause or a change may keep a request or its caller waiting this long beyond `--hold-timeout`.",
    )
    routing: Literal["cache", "round-robin"] = Field(
        "cache", description="`cache` weighs a replica's cached prefix against its load."
    )

    @property
    def change_timeout(self) -> float:
        return self.control_timeout + self.hold_timeout


class ServedModelSettings(TextSettings, FleetSettings):
    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]


class HttpsSettings(Settings):
    ssl_certfile: str | None = Field(None, description="Serve HTTPS with this PEM certificate, and then its chain.")
    ssl_keyfile: str | None = Field(None, description="Its private key. Default: in the certificate's file.")
    ssl_ca_certs: str | None = Field(None, description="The authorities whose client certificates are accepted.")
    ssl_cert_reqs: int | None = Field(
        None,
        ge=0,
        le=2,
        description="Client certificates: 0 is none, 1 optional and 2 required. Default: 2 with `--ssl-ca-certs`.",
    )
    ssl_ciphers: str | None = Field(None, description="OpenSSL's list of ciphers, for TLS 1.2.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise ValueError("the other --ssl flags need --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError("--ssl-cert-reqs needs --ssl-ca-certs")
        return self


def _collector(endpoint: str) -> str:
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    has_host = re.fullmatch(r"[\w.:-]+", url.hostname or "")
    if url.scheme not in ("grpc", "http", "https") or not has_host or url.port == 0:
        raise ValueError("it must be like grpc://HOST:4317, https://HOST:4317 or http://HOST:4318/v1/traces")
    return url.geturl()


class TraceSettings(Settings):
    otlp_traces_endpoint: Annotated[str, AfterValidator(_collector)] | None = Field(
        None, description="Send traces to this OTLP collector: by HTTP if the URL has a path, and else by gRPC."
    )


class TrainerSettings(Settings):
    enable_trainer_routes: bool = Field(
        False, description="Open the routes that load adapters, replace weights, pause, sleep and reset caches."
    )
    trainer_dirs: Words = Field([], description="The folders under which those routes may read adapters and weights.")
    allow_runtime_lora_updating: bool = Field(
        False, description="Open the adapters' two routes, and let adapters and weights be any path or Hub id."
    )
    admin_key: Keys = Field(
        [],
        repr=False,
        description="Those routes and the profiler's need one of these bearer tokens, if there is any key at all.",
    )


class HttpSettings(HttpsSettings, TraceSettings, TrainerSettings):
    host: str = Field("127.0.0.1", description="The address to listen on; `0.0.0.0` for all.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    http_keep_alive_timeout: int = Field(
        620, gt=0, description="Seconds until an idle connection is closed. Keep it above your proxy's own."
    )
    root_path: Annotated[str, AfterValidator(_root_path)] = Field(
        "", description="The path under which a proxy serves the API. Routes answer both with it and without."
    )
    api_key: Keys = Field(
        [], repr=False, description="Require one of these bearer tokens on all routes but probes and metrics."
    )
    tenants: Annotated[JsonObject, AfterValidator(_checked_tenants)] = Field(
        {},
        repr=False,
        description='Named keys, with caps on requests in flight: `{"NAME": {"api_key": "KEY", "max_requests": 8}}`.',
    )
    tenant_memory_bytes: Count = Field(
        2 << 30, description="The memory that one tenant's requests may hold in a gateway before large ones get a 429."
    )
    allowed_origins: JsonOrWords = Field([], description="The origins whose pages may call the API (CORS); `*` is all.")
    allowed_methods: JsonOrWords = Field(["*"], description="The methods that they may use.")
    allowed_headers: JsonOrWords = Field(["*"], description="The headers that they may send.")
    allow_credentials: bool = Field(False, description="Let them send cookies.")


class EngineLinkSettings(FleetSettings):
    """For engines that this process did not start."""

    link_ca_certs: str | None = Field(None, description="Talk to engines over TLS, trusting these authorities.")
    link_server_name: str | None = Field(
        None, description="The name that their certificates must have. Default: the host in each one's address."
    )
    scale_to_zero: bool = Field(False, description="Having no engine is normal: stay healthy, and hold requests.")

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.scale_to_zero and not self.failover:
            raise ValueError("--scale-to-zero holds requests, which --no-failover forbids")
        return self


class ModelSettings(EngineLinkSettings, ServedModelSettings):
    """What a gateway has for each of its models."""

    engine_address: Annotated[list[Address], OneOrMore] = Field(
        default_factory=lambda: [default_address("engine")],
        description="The engines to use, one or more. Default: a socket private to this user.",
    )
    engine_service: str | None = Field(
        None, description="In Kubernetes, find the engines behind this Service instead: `NAME` or `NAMESPACE/NAME`."
    )


class ModelsFile(Settings):
    models_file: str | None = Field(
        None,
        description="A YAML or JSON file of `models` and `aliases`, or `configmap:NAME/KEY`. Changes apply at once.",
    )


class ApiSettings(HttpSettings, ModelSettings, ModelsFile, ProfilerSettings, StatusPort):
    """With a file of models, its model's settings are their defaults."""

    model: str = Field(description=ModelSource.model_fields["model"].description)
    engine_metrics: bool = Field(
        False, description="Show the engines' metrics at `/metrics` too. For when nothing scrapes the engines."
    )

    @model_validator(mode="before")
    @classmethod
    def _file_or_model(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"model": ""} | given if given.get("models_file") else given
