"""Settings from the environment: `OCTAVO_*`, and below those the variables of vLLM's that a user would miss."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from octavo._flags import vllm_serve
from octavo._flags.fields import Fields, holds_keys, is_list, variable
from octavo._flags.foreign import is_on
from octavo._flags.report import Report


class Inherited(NamedTuple):
    variable: str
    value: Any


def _gibibytes(text: str) -> str | None:
    return f"{text}G" if is_on(text) else None


def _log_level(text: str) -> Any:
    return vllm_serve.log_level(text, {})["log_level"]


# Each setting's variable in vLLM, and how to read that. Its key is one key, spaces or not.
_VLLM_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "allow_runtime_lora_updating": ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", str),
    "api_key": ("VLLM_API_KEY", str),
    "batch_invariant": ("VLLM_BATCH_INVARIANT", str),
    "enable_trainer_routes": ("VLLM_SERVER_DEV_MODE", str),
    "http_keep_alive_timeout": ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str),
    "kv_cache_memory_bytes": ("VLLM_CPU_KVCACHE_SPACE", _gibibytes),
    "log_level": ("VLLM_LOGGING_LEVEL", _log_level),
    "log_stats_interval": ("VLLM_LOG_STATS_INTERVAL", str),
}
# To ignore these would serve other weights than were meant, or requests that were meant to be refused.
_LACKED = (
    "VLLM_MODEL_REDIRECT_PATH",
    "VLLM_USE_MODELSCOPE",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
    "VLLM_MAX_COMPLETION_PROMPTS",
    "VLLM_MAX_NUM_BAD_WORDS",
    "VLLM_MAX_N_SEQUENCES",
    "VLLM_MAX_STOP_STRINGS",
    "VLLM_MAX_STOP_TOKEN_IDS",
    "VLLM_MAX_TOKENIZE_TOKENS",
    "VLLM_STRICT_QUANT_SCHEME",
)
_UNHEEDED = (
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_ENABLE_RESPONSES_API_STORE",
    "VLLM_HOST_IP",
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE",
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_LORA_RESOLVER_CACHE_DIR",
    "VLLM_MAX_IMAGE_PIXELS",
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB",
    "VLLM_MAX_MEDIA_PREPROCESSING_BYTES",
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES",
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB",
    "VLLM_PLUGINS",
    "VLLM_TORCH_PROFILER_DIR",
    "VLLM_REQUEST_BODY_LOG_LEVEL",
)
VLLM_VARIABLES = frozenset({*(name for name, _ in _VLLM_SETTINGS.values()), *_LACKED, *_UNHEEDED})


def read(fields: Fields, report: Report) -> dict[str, Inherited]:
    """A blank variable counts as unset, unless it is for keys."""
    found = {}
    loads_model = "model" in fields
    for name, field in fields.items():
        ours = variable(name)
        # VLLM_API_KEY is the key of a server on this machine, which a client must not send to another.
        is_clients_key = name == "api_key" and not loads_model
        theirs, parse = (ours, str) if is_clients_key else _VLLM_SETTINGS.get(name, (ours, str))
        text = os.environ.get(ours, "")
        # Kubernetes gives every pod OCTAVO_PORT=tcp://... if there is a Service named octavo.
        if name.endswith("port") and text.startswith("tcp://"):
            continue
        if text.strip():
            found[name] = Inherited(ours, text.split() if is_list(field) else text)
        elif text := os.environ.get(theirs, "").strip():
            if (value := parse(text)) is not None:
                found[name] = Inherited(theirs, value)
        elif holds_keys(field) and (ours in os.environ or theirs in os.environ):
            found[name] = Inherited(ours if ours in os.environ else theirs, None)
    if loads_model:
        report.lacking += [name for name in _LACKED if is_on(os.environ.get(name))]
        report.unheeded += [name for name in _UNHEEDED if is_on(os.environ.get(name))]
    return found
