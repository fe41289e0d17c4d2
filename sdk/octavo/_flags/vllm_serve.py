"""Every flag of `vllm serve` that is not a setting of ours, with some that its older releases had."""

from octavo._flags import foreign
from octavo._flags.foreign import LackingError, Meaning, Table, Takes, Values, each, ignored, is_on, lacking, only

SHORT_FLAGS = {
    "-O": "optimization_level",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-r": "node_rank",
    "-sc": "speculative_config",
}

# These tune parts that Octavo does not have, or ask for what it always does. No code from a model folder runs.
_IDLE_SWITCHES = """
    aggregate-engine-logging allow-deprecated-quantization cohere-is-reasoning-model cudagraph-metrics dcp-q-replicate
    disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce disable-frontend-multiprocessing
    disable-hybrid-kv-cache-manager disable-log-stats disable-mm-preprocessor-cache
    disable-nccl-for-dp-synchronization disable-uvicorn-access-log enable-batch-sharded-sampling enable-cumem-allocator
    enable-dbo enable-ep-weight-filter enable-eplb enable-flash-late-interaction enable-flashinfer-autotune
    enable-hc-sp enable-layerwise-nvtx-tracing enable-log-deltas enable-logging-iteration-details
    enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint enable-mfu-metrics
    enable-nccl-comm-suspend enable-offline-docs enable-reasoning enable-request-id-headers enable-shm-tensor-arena
    fail-on-environ-validation jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill
    log-error-stack long-prefill-token-threshold-adaptive mm-device-do-normalize numa-bind ray-workers-use-nsight
    scheduler-reserve-full-isl skip-mm-profiling sleep-mode-offload-cudagraph swa-bounded-replay trust-remote-code
    enable-ssl-refresh fully-sharded-loras specialize-active-lora use-fp64-gumbel use-replayssm
    use-tqdm-on-load use-v2-block-manager
"""
_IDLE_OPTIONS = """
    additional-config all2all-backend anthropic-disabled-thinking-effort api-server-count attention-backend
    code-revision cohere-format compilation-config cp-kv-cache-interleave-size cpu-distributed-timeout-seconds
    data-parallel-address data-parallel-backend data-parallel-rpc-port data-parallel-supervisor-port
    dbo-decode-token-threshold dbo-prefill-token-threshold dcp-comm-backend dcp-kv-cache-interleave-size
    disable-access-log-for-endpoints distributed-executor-backend distributed-timeout-seconds
    dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s dp-sync-interval
    ec-manager-config eplb-config expert-placement-strategy gdn-prefill-backend guided-decoding-backend ir-op-priority
    jit-monitor-mode kda-decode-backend kda-prefill-backend kernel-config kv-cache-metrics-sample kv-offloading-backend
    linear-backend long-prefill-token-threshold mamba-backend mamba-block-size mamba-cache-dtype mamba-cache-mode
    mamba-cache-philox-rounds mamba-ssm-cache-dtype mamba-ssu-algorithm max-cudagraph-capture-size max-log-len
    max-long-partial-prefills max-num-active-seqs max-num-partial-prefills max-num-scheduled-tokens
    max-parallel-loading-workers max-seq-len-to-capture mm-encoder-attn-backend mm-encoder-tp-mode mm-hasher-algorithm
    mm-ipc-gpu-memory-gb mm-processor-cache-type mm-processor-device
    mm-shm-cache-max-object-size-mb mm-tensor-ipc model-impl model-loader-extra-config moe-backend num-scheduler-steps
    offload-backend offload-num-in-group offload-prefetch-step optimization-level performance-mode preemption-mode
    prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit
    pt-load-map-location renderer-num-workers replayssm-buffer-len safetensors-load-strategy
    safetensors-prefetch-block-size safetensors-prefetch-num-threads show-hidden-metrics-for-version
    max-cpu-loras sparse-indexer-topk-backend stream-interval swap-space ubatch-size uvicorn-log-level watermark
"""
_IDLE_LISTS = """
    cpu-offload-params cuda-graph-sizes cudagraph-capture-sizes ignore-patterns kv-cache-dtype-skip-layers
    collect-detailed-traces numa-bind-cpus numa-bind-nodes offload-params sleep-preserve-parameter-names
"""

# To ignore these would change results, replies, safety or the shape of a deployment.
_LACKED_SWITCHES = """
    calculate-kv-scales data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb
    disable-fastapi-docs disable-sliding-window enable-elastic-ep enable-fault-tolerance enable-force-include-usage
    enable-log-outputs enable-mixed-moe-lora-format enable-mm-embeds enable-moe-shared-loras
    enable-per-request-metrics enable-prompt-embeds enable-scale-out
    enable-server-load-tracking enable-tokenizer-info-endpoint
    enable-tower-connector-lora enable-trace-replay exclude-tools-when-tool-choice-none grpc
    interleave-mm-strings mm-encoder-only return-sampling-mask return-tokens-as-token-ids skip-tokenizer-init
    tokens-only trust-request-chat-template trust-request-mm-kwargs
"""
_LACKED_OPTIONS = """
    allowed-local-media-path aux-output-config custom-histogram-buckets default-mm-loras diffusion-config
    ec-transfer-config elastic-ep-max-dp-size engram-config fault-tolerance-config fingerprint-value grpc-port
    h11-max-header-count h11-max-incomplete-event-size hf-config-path io-processor-plugin kv-events-config
    kv-transfer-config log-config-file max-lora-cls-labels
    max-num-queued-tokens media-io-kwargs middleware mm-encoder-attn-dtype mm-encoder-fp8-scale-path
    mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path model-class-overrides
    offload-group-size otlp-traces-endpoint pooler-config profiler-config quantization-config reasoning-parser-plugin
    scheduler-cls sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile
    tool-parser-plugin tool-server uds video-pruning-method video-pruning-rate watermark-config weight-transfer-config
    worker-extension-cls
"""
_LACKED_LISTS = "logits-processors lora-target-modules"
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "data_parallel_rank": (),
    "data_parallel_start_rank": (0,),
    "decode_context_parallel_size": (1,),
    "fingerprint_mode": ("full", "hash", "none"),
    "lora_dtype": ("auto",),
    "per_request_spec_decode_metrics": ("none",),
    "pipeline_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
    "response_role": ("assistant",),
    "tool_strict_level": ("auto",),
    "worker_cls": ("auto",),
}

_OTHER_LOADERS = ("fastsafetensors", "hf", "instanttensor", "runai_streamer")  # of the very same files
_LOG_LEVELS = {"critical": "error", "notset": "debug", "warn": "warning"}


def log_level(value: object, given: Values) -> Values:
    return {"log_level": _LOG_LEVELS.get(str(value).lower(), value)}


def _load_format(value: object, given: Values) -> Values:
    return {} if value in _OTHER_LOADERS else {"load_format": value}


def _hf_token(value: object, given: Values) -> Values:
    """With no value it asks for the token that is stored or in HF_TOKEN, which is our default."""
    return {} if str(value).lower() in ("true", "") else {"hf_token": value}


def _only_a_matter_of_speed(name: str) -> Meaning:
    return lambda value, given: {name: value} if is_on(value) else {}


def _if_equal_to(name: str, default: object) -> Meaning:
    def meaning(value: object, given: Values) -> Values:
        if str(value) != str(given.get(name, default)):
            raise LackingError(f" {value}")
        return {}

    return meaning


def _headless(value: object, given: Values) -> Values:
    """Nodes other than the first never have a gateway."""
    return {} if is_on(given.get("node_rank")) else lacking(value, given)


def _tokenizer_mode(value: object, given: Values) -> Values:
    """DeepSeek's modes are prompt formats, for each of which the gateway has a template of that name."""
    if value in ("deepseek_v32", "deepseek_v4"):
        return {} if given.get("chat_template") else {"chat_template": value}
    return only("auto", "hf")(value, given)


def _reasoning_parser(value: object, given: Values) -> Values:
    return {"reasoning_parser": value} if value else {}


_STRUCTURED_OUTPUTS = {
    **dict.fromkeys(("backend", "disable_any_whitespace", "disable_additional_properties"), ignored),
    "reasoning_parser": _reasoning_parser,
}
_LOGGING = {"log_level": log_level, "formatter": foreign.same_as("log_format"), "configure_logging": ignored}

SERVE: Table = {
    **each(_IDLE_SWITCHES, Takes.NOTHING, ignored),
    **each(_IDLE_OPTIONS, Takes.ONE, ignored),
    **each(_IDLE_LISTS, Takes.SEVERAL, ignored),
    **each(_LACKED_SWITCHES, Takes.NOTHING, lacking),
    **each(_LACKED_OPTIONS, Takes.ONE, lacking),
    **each(_LACKED_LISTS, Takes.SEVERAL, lacking),
    **{name: foreign.Foreign(Takes.ONE, only(*values)) for name, values in _NEUTRAL_VALUES.items()},
    **each("device-ids", Takes.SEVERAL, only()),
    **each("headless", Takes.NOTHING, _headless),
    **each("data-parallel-size-local", Takes.ONE, _if_equal_to("data_parallel_size", 1)),
    **each("tokenizer-revision", Takes.ONE, _if_equal_to("revision", "main")),
    **each("attention-config", Takes.ONE, foreign.by_key({"use_non_causal": lacking}, otherwise=ignored)),
    # Other ways to give a setting of ours.
    **each("device-memory-utilization", Takes.ONE, foreign.same_as("gpu_memory_utilization")),
    **each("kv-cache-memory", Takes.ONE, foreign.same_as("kv_cache_memory_bytes")),
    **each("disable-log-requests", Takes.NOTHING, lambda value, given: {"enable_log_requests": not is_on(value)}),
    **each("logging-config", Takes.ONE, foreign.by_key(_LOGGING)),
    **each("reasoning-config", Takes.ONE, foreign.by_key({"reasoning_parser": _reasoning_parser})),
    **each("structured-outputs-config", Takes.ONE, foreign.by_key(_STRUCTURED_OUTPUTS)),
    **each("tokenizer-mode", Takes.ONE, _tokenizer_mode),
    **each("spec-method", Takes.ONE, foreign.same_as("speculative_config.method")),
    **each("spec-model", Takes.ONE, foreign.same_as("speculative_config.model")),
    **each("spec-tokens", Takes.ONE, foreign.same_as_key("speculative_config.num_speculative_tokens")),
    # Settings of ours, with more values.
    **each("async-scheduling", Takes.AS_OURS, _only_a_matter_of_speed("async_scheduling")),
    **each("enable-chunked-prefill", Takes.AS_OURS, _only_a_matter_of_speed("enable_chunked_prefill")),
    **each("hf-token", Takes.AS_OURS, _hf_token),
    **each("load-format", Takes.AS_OURS, _load_format),
    **each("log-level", Takes.AS_OURS, log_level),
}
