from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]

class Milestone(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MILESTONE_HEARD: _ClassVar[Milestone]
    MILESTONE_RESTED: _ClassVar[Milestone]
    MILESTONE_SWAPPED: _ClassVar[Milestone]
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
MILESTONE_HEARD: Milestone
MILESTONE_RESTED: Milestone
MILESTONE_SWAPPED: Milestone

class MetricsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MetricsReply(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class GatewayMessage(_message.Message):
    __slots__ = ("requests", "aborted_ids", "watch_cache", "vocabulary", "confirmed_ids", "tried_ids", "report_timings", "control")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    ABORTED_IDS_FIELD_NUMBER: _ClassVar[int]
    WATCH_CACHE_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_IDS_FIELD_NUMBER: _ClassVar[int]
    TRIED_IDS_FIELD_NUMBER: _ClassVar[int]
    REPORT_TIMINGS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    aborted_ids: _containers.RepeatedScalarFieldContainer[int]
    watch_cache: bool
    vocabulary: Vocabulary
    confirmed_ids: _containers.RepeatedScalarFieldContainer[int]
    tried_ids: _containers.RepeatedScalarFieldContainer[int]
    report_timings: bool
    control: Control
    def __init__(self, requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., aborted_ids: _Optional[_Iterable[int]] = ..., watch_cache: _Optional[bool] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., confirmed_ids: _Optional[_Iterable[int]] = ..., tried_ids: _Optional[_Iterable[int]] = ..., report_timings: _Optional[bool] = ..., control: _Optional[_Union[Control, _Mapping]] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokenizer", "end_tokens")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: bytes
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokenizer: _Optional[bytes] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "prompt_tokens", "output_tokens", "max_tokens", "sampling", "cache_salt", "priority", "uncached_tokens", "grammar", "scored_tokens", "tenant", "call", "is_suspect", "trial", "token_types", "images", "adapter", "weights_stamp")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    UNCACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    IS_SUSPECT_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_STAMP_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt_tokens: _containers.RepeatedScalarFieldContainer[int]
    output_tokens: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    sampling: Sampling
    cache_salt: bytes
    priority: int
    uncached_tokens: int
    grammar: str
    scored_tokens: int
    tenant: str
    call: int
    is_suspect: bool
    trial: int
    token_types: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[Image]
    adapter: Adapter
    weights_stamp: int
    def __init__(self, id: _Optional[int] = ..., prompt_tokens: _Optional[_Iterable[int]] = ..., output_tokens: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., cache_salt: _Optional[bytes] = ..., priority: _Optional[int] = ..., uncached_tokens: _Optional[int] = ..., grammar: _Optional[str] = ..., scored_tokens: _Optional[int] = ..., tenant: _Optional[str] = ..., call: _Optional[int] = ..., is_suspect: _Optional[bool] = ..., trial: _Optional[int] = ..., token_types: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., weights_stamp: _Optional[int] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("digest", "data", "starts", "run_length", "columns")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    RUN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    starts: _containers.RepeatedScalarFieldContainer[int]
    run_length: int
    columns: int
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., starts: _Optional[_Iterable[int]] = ..., run_length: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("digest", "source", "revision")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    source: str
    revision: str
    def __init__(self, digest: _Optional[bytes] = ..., source: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "min_tokens", "stop_tokens", "logprobs", "vocab_limit", "allowed_tokens", "prompt_logprobs", "bad_words", "thinking", "routed_experts_start")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_START_FIELD_NUMBER: _ClassVar[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    vocab_limit: int
    allowed_tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_logprobs: int
    bad_words: _containers.RepeatedCompositeFieldContainer[Tokens]
    thinking: ThinkingBudget
    routed_experts_start: int
    def __init__(self, seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., vocab_limit: _Optional[int] = ..., allowed_tokens: _Optional[_Iterable[int]] = ..., prompt_logprobs: _Optional[int] = ..., bad_words: _Optional[_Iterable[_Union[Tokens, _Mapping]]] = ..., thinking: _Optional[_Union[ThinkingBudget, _Mapping]] = ..., routed_experts_start: _Optional[int] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("max_tokens", "open_tokens", "close_tokens", "starts_open")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CLOSE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STARTS_OPEN_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    open_tokens: _containers.RepeatedScalarFieldContainer[int]
    close_tokens: _containers.RepeatedScalarFieldContainer[int]
    starts_open: bool
    def __init__(self, max_tokens: _Optional[int] = ..., open_tokens: _Optional[_Iterable[int]] = ..., close_tokens: _Optional[_Iterable[int]] = ..., starts_open: _Optional[bool] = ...) -> None: ...

class EngineMessage(_message.Message):
    __slots__ = ("replica", "ids", "tokens", "logprobs", "cached_tokens", "finished", "status", "failed", "prompt_logprobs", "model_faults", "started_ids", "vectors", "routed_experts", "prompt_seconds", "control", "returned_ids")
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Logprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...
    class CachedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class FinishedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: FinishReason
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[FinishReason, str]] = ...) -> None: ...
    class FailedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class PromptLogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: PromptLogprobs
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[PromptLogprobs, _Mapping]] = ...) -> None: ...
    class VectorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class PromptSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FAULTS_FIELD_NUMBER: _ClassVar[int]
    STARTED_IDS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    RETURNED_IDS_FIELD_NUMBER: _ClassVar[int]
    replica: Replica
    ids: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.MessageMap[int, Logprobs]
    cached_tokens: _containers.ScalarMap[int, int]
    finished: _containers.ScalarMap[int, FinishReason]
    status: Status
    failed: _containers.ScalarMap[int, str]
    prompt_logprobs: _containers.MessageMap[int, PromptLogprobs]
    model_faults: _containers.RepeatedScalarFieldContainer[int]
    started_ids: _containers.RepeatedScalarFieldContainer[int]
    vectors: _containers.ScalarMap[int, bytes]
    routed_experts: _containers.RepeatedCompositeFieldContainer[RoutedExperts]
    prompt_seconds: _containers.ScalarMap[int, float]
    control: Control
    returned_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, replica: _Optional[_Union[Replica, _Mapping]] = ..., ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Mapping[int, Logprobs]] = ..., cached_tokens: _Optional[_Mapping[int, int]] = ..., finished: _Optional[_Mapping[int, FinishReason]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., failed: _Optional[_Mapping[int, str]] = ..., prompt_logprobs: _Optional[_Mapping[int, PromptLogprobs]] = ..., model_faults: _Optional[_Iterable[int]] = ..., started_ids: _Optional[_Iterable[int]] = ..., vectors: _Optional[_Mapping[int, bytes]] = ..., routed_experts: _Optional[_Iterable[_Union[RoutedExperts, _Mapping]]] = ..., prompt_seconds: _Optional[_Mapping[int, float]] = ..., control: _Optional[_Union[Control, _Mapping]] = ..., returned_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class PromptLogprobs(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Logprobs]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ...) -> None: ...

class RoutedExperts(_message.Message):
    __slots__ = ("id", "start", "data")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    id: int
    start: int
    data: bytes
    def __init__(self, id: _Optional[int] = ..., start: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("draining", "other_requests", "other_backlog", "cached_blocks", "evicted_blocks", "waiting_ids", "other_siblings")
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    OTHER_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    OTHER_BACKLOG_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WAITING_IDS_FIELD_NUMBER: _ClassVar[int]
    OTHER_SIBLINGS_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    other_requests: int
    other_backlog: int
    cached_blocks: _containers.RepeatedScalarFieldContainer[int]
    evicted_blocks: _containers.RepeatedScalarFieldContainer[int]
    waiting_ids: _containers.RepeatedScalarFieldContainer[int]
    other_siblings: int
    def __init__(self, draining: _Optional[bool] = ..., other_requests: _Optional[int] = ..., other_backlog: _Optional[int] = ..., cached_blocks: _Optional[_Iterable[int]] = ..., evicted_blocks: _Optional[_Iterable[int]] = ..., waiting_ids: _Optional[_Iterable[int]] = ..., other_siblings: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("logprob", "rank", "top_tokens", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    rank: int
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., rank: _Optional[int] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("protocol", "model", "revision", "tokenizer_hash", "dtype", "vocab_size", "max_model_len", "config_hash", "weights_hash", "quantization", "build", "logprobs_mode", "experts_shape", "block_size", "max_requests", "schedules_by_priority", "max_running", "resumes_at_snapshots", "vector_size", "image_settings", "image_arithmetic", "max_loras", "max_lora_rank", "condition")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_HASH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    CONFIG_HASH_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_HASH_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_MODE_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_SHAPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULES_BY_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    RESUMES_AT_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_SIZE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    model: str
    revision: str
    tokenizer_hash: str
    dtype: str
    vocab_size: int
    max_model_len: int
    config_hash: str
    weights_hash: str
    quantization: str
    build: str
    logprobs_mode: str
    experts_shape: _containers.RepeatedScalarFieldContainer[int]
    block_size: int
    max_requests: int
    schedules_by_priority: bool
    max_running: int
    resumes_at_snapshots: bool
    vector_size: int
    image_settings: str
    image_arithmetic: str
    max_loras: int
    max_lora_rank: int
    condition: Condition
    def __init__(self, protocol: _Optional[int] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ..., tokenizer_hash: _Optional[str] = ..., dtype: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., config_hash: _Optional[str] = ..., weights_hash: _Optional[str] = ..., quantization: _Optional[str] = ..., build: _Optional[str] = ..., logprobs_mode: _Optional[str] = ..., experts_shape: _Optional[_Iterable[int]] = ..., block_size: _Optional[int] = ..., max_requests: _Optional[int] = ..., schedules_by_priority: _Optional[bool] = ..., max_running: _Optional[int] = ..., resumes_at_snapshots: _Optional[bool] = ..., vector_size: _Optional[int] = ..., image_settings: _Optional[str] = ..., image_arithmetic: _Optional[str] = ..., max_loras: _Optional[int] = ..., max_lora_rank: _Optional[int] = ..., condition: _Optional[_Union[Condition, _Mapping]] = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ("weights", "is_resting", "problem")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    IS_RESTING_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    weights: Weights
    is_resting: bool
    problem: str
    def __init__(self, weights: _Optional[_Union[Weights, _Mapping]] = ..., is_resting: _Optional[bool] = ..., problem: _Optional[str] = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("model", "entries", "epoch", "is_whole", "answers", "standing", "asks")
    class EntriesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Entry
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Entry, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    IS_WHOLE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    ASKS_FIELD_NUMBER: _ClassVar[int]
    model: str
    entries: _containers.MessageMap[str, Entry]
    epoch: int
    is_whole: bool
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    standing: Standing
    asks: _containers.RepeatedCompositeFieldContainer[Ask]
    def __init__(self, model: _Optional[str] = ..., entries: _Optional[_Mapping[str, Entry]] = ..., epoch: _Optional[int] = ..., is_whole: _Optional[bool] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., asks: _Optional[_Iterable[_Union[Ask, _Mapping]]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("stamp", "adapter", "weights", "pause", "overrides_flag")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FLAG_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    adapter: Adapter
    weights: Weights
    pause: Pause
    overrides_flag: bool
    def __init__(self, stamp: _Optional[int] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., pause: _Optional[_Union[Pause, _Mapping]] = ..., overrides_flag: _Optional[bool] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("stamp", "version", "source", "revision", "weights_hash", "aborts")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_HASH_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    version: str
    source: str
    revision: str
    weights_hash: str
    aborts: bool
    def __init__(self, stamp: _Optional[int] = ..., version: _Optional[str] = ..., source: _Optional[str] = ..., revision: _Optional[str] = ..., weights_hash: _Optional[str] = ..., aborts: _Optional[bool] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("mode", "asleep", "drops_weights")
    MODE_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    DROPS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    mode: str
    asleep: _containers.RepeatedScalarFieldContainer[str]
    drops_weights: bool
    def __init__(self, mode: _Optional[str] = ..., asleep: _Optional[_Iterable[str]] = ..., drops_weights: _Optional[bool] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("epoch", "old_weights", "is_busy")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    OLD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    IS_BUSY_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    old_weights: _containers.RepeatedCompositeFieldContainer[Weights]
    is_busy: bool
    def __init__(self, epoch: _Optional[int] = ..., old_weights: _Optional[_Iterable[_Union[Weights, _Mapping]]] = ..., is_busy: _Optional[bool] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("id", "check_adapter", "stage", "decided", "until")
    ID_FIELD_NUMBER: _ClassVar[int]
    CHECK_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DECIDED_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    id: int
    check_adapter: Adapter
    stage: Weights
    decided: bool
    until: Milestone
    def __init__(self, id: _Optional[int] = ..., check_adapter: _Optional[_Union[Adapter, _Mapping]] = ..., stage: _Optional[_Union[Weights, _Mapping]] = ..., decided: _Optional[bool] = ..., until: _Optional[_Union[Milestone, str]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "error", "weights_hash")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_HASH_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: str
    weights_hash: str
    def __init__(self, id: _Optional[int] = ..., error: _Optional[str] = ..., weights_hash: _Optional[str] = ...) -> None: ...
