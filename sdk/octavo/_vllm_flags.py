"""vLLM's flags that are not settings of ours, so that a launch script either works or says what Octavo lacks."""

from collections.abc import Mapping
from typing import Any

from octavo_runtime.errors import StartupError

# These change nothing here. No code from a model folder runs, and the rest tune parts that Octavo does not have.
_IDLE_SWITCHES = {
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "enable_request_id_headers",
    "trust_remote_code",
}
_IDLE_OPTIONS = {"distributed_executor_backend", "guided_decoding_backend", "swap_space", "uvicorn_log_level"}

# These ask for what Octavo lacks, unless they have one of the values given.
_LACKED_SWITCHES = {"enable_lora", "enable_sleep_mode", "skip_tokenizer_init"}
_LACKED_OPTIONS: dict[str, tuple[str, ...]] = {
    "compilation_config": (),
    "cpu_offload_gb": ("0",),
    "kv_cache_dtype": ("auto",),
    "kv_transfer_config": (),
    "limit_mm_per_prompt": (),
    "lora_modules": (),
    "max_lora_rank": (),
    "max_loras": (),
    "pipeline_parallel_size": ("1",),
    "runner": ("auto", "generate"),
    "ssl_certfile": (),
    "ssl_keyfile": (),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
}

SWITCHES = _IDLE_SWITCHES | _LACKED_SWITCHES
OPTIONS = _IDLE_OPTIONS | _LACKED_OPTIONS.keys()


def without_vllm_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        if value if name in _LACKED_SWITCHES else str(value) not in _LACKED_OPTIONS.get(name, [str(value)]):
            given = "" if name in SWITCHES else f" {value}"
            raise StartupError(f"Octavo does not support vLLM's --{name.replace('_', '-')}{given}")
    return {name: value for name, value in values.items() if name not in SWITCHES | OPTIONS}
