"""The flags of `vllm bench serve` that are not settings of `octavo bench`."""

from octavo._flags import foreign
from octavo._flags.foreign import LackingError, Meaning, Table, Takes, Values, each, ignored, lacking, only

# What each endpoint says of the settings. The longer of two that end alike comes first.
_ENDPOINTS: dict[str, Values] = {
    "/chat/completions": {"chat": True},
    "/completions": {"chat": False},
    "/embeddings": {"backend": "openai-embeddings"},
    "/rerank": {"backend": "vllm-rerank"},
}
# For each synthetic dataset, our settings, with vLLM's flag and default for each.
_RANDOM = {"input_len": ("random_input_len", 1024), "output_len": ("random_output_len", 128)}
_SYNTHETIC = {
    "random": _RANDOM,
    "random-rerank": _RANDOM,
    "prefix_repetition": {
        "random_prefix_len": ("prefix_repetition_prefix_len", 256),
        "input_len": ("prefix_repetition_suffix_len", 256),
        "num_prefixes": ("prefix_repetition_num_prefixes", 10),
        "output_len": ("prefix_repetition_output_len", 128),
    },
}

# These shape vLLM's report, or its own counting of tokens. Ours takes the counts from the server.
_IDLE_SWITCHES = "disable-shuffle disable-tqdm skip-chat-template skip-tokenizer-init stream trust-remote-code"
_IDLE_OPTIONS = """
    num-warmups percentile-metrics ready-check-timeout-sec request-id-prefix seed timeline-itl-thresholds tokenizer
    tokenizer-mode
"""
# These shape datasets that are refused by name.
_OTHER_DATASETS = """
    asr-max-audio-len-sec asr-min-audio-len-sec blazedit-max-distance blazedit-min-distance
    random-mm-base-items-per-request random-mm-bucket-config random-mm-limit-mm-per-prompt
    random-mm-num-mm-items-range-ratio random-mm-video-encode-fps spec-bench-category spec-bench-output-len
    speed-bench-category speed-bench-dataset-subset speed-bench-output-len timed-trace-chunk-hash-size
    timed-trace-label-hash-ids timed-trace-label-input-length timed-trace-label-output-length
    timed-trace-label-timestamp timed-trace-sec-multiplier bfcl-categories
"""
# To ignore these would measure another load than the one that was asked for, or leave out a file.
_LACKED_SWITCHES = """
    custom-ensure-client-side-data enable-multimodal-chat insecure plot-dataset-stats plot-timeline profile self-timed
    use-beam-search
"""
_LACKED_OPTIONS = """
    hf-name hf-output-len hf-split hf-subset lora-assignment probe-request-rate ramp-up-end-rps ramp-up-start-rps
    ramp-up-strategy
"""
_BODY_FIELDS = (
    *("chat_template_kwargs", "frequency_penalty", "logprobs", "min_p", "presence_penalty", "repetition_penalty"),
    *("temperature", "top_k", "top_p"),
)


def _split_endpoint(given: Values) -> tuple[str, str]:
    """Its prefix and its route, which is empty if we lack it."""
    endpoint = str(given.get("endpoint", "/v1/completions")).rstrip("/")
    route = next(filter(endpoint.endswith, _ENDPOINTS), "")
    return endpoint.removesuffix(route), route


def _url(value: object, given: Values) -> Values:
    """vLLM joins an origin, which is given whole or as a host and a port, and an endpoint."""
    prefix, _ = _split_endpoint(given)
    host = str(given.get("host", "127.0.0.1"))
    if ":" in host:
        host = f"[{host.strip('[]')}]"
    origin = given.get("base_url") or given.get("url") or f"http://{host}:{given.get('port', 8000)}"
    return {"url": str(origin).rstrip("/").removesuffix(prefix) + prefix}


def _endpoint(value: object, given: Values) -> Values:
    _, route = _split_endpoint(given)
    if not route:
        raise LackingError(f" {value}")
    return {**_url(value, given), **_ENDPOINTS[route]}


def _refused(value: object, given: Values) -> Values:
    """For a switch whose name begins with `no-`, which argparse reads as off."""
    raise LackingError


def _model(value: object, given: Values) -> Values:
    return {"model_name": given.get("served_model_name", value)}


def _dataset_name(value: object, given: Values) -> Values:
    if lengths := _SYNTHETIC.get(str(value)):  # vLLM's defaults are not ours
        return {ours: given.get(theirs, given.get(ours, default)) for ours, (theirs, default) in lengths.items()}
    if value not in ("sharegpt", "custom"):
        raise LackingError(f" {value}")
    if not (path := given.get("dataset_path") or given.get("dataset")):
        raise ValueError(f"{value} needs --dataset-path")
    return {"dataset": path}


def _if_dataset_is(name: str, setting: str) -> Meaning:
    """Scripts give the flags of several datasets, and choose one by name."""
    return lambda value, given: {setting: value} if str(given.get("dataset_name", name)).startswith(name) else {}


def _dataset_path(value: object, given: Values) -> Values:
    return {} if str(given.get("dataset_name")) in _SYNTHETIC else {"dataset": value}


BENCH: Table = {
    **each(_IDLE_SWITCHES, Takes.NOTHING, ignored),
    **each(_IDLE_OPTIONS, Takes.ONE, ignored),
    **each(_OTHER_DATASETS, Takes.ONE, ignored),
    **each(_LACKED_SWITCHES, Takes.NOTHING, lacking),
    **each("no-oversample no-reranker", Takes.NOTHING, _refused),
    **each(_LACKED_OPTIONS, Takes.ONE, lacking),
    **each("header lora-modules", Takes.SEVERAL, lacking),
    **each("random-range-ratio", Takes.ONE, only(0)),
    **each("base-url host port", Takes.ONE, _url),
    **each("endpoint", Takes.ONE, _endpoint),
    **each("model", Takes.ONE, _model),
    **each("served-model-name", Takes.ONE, foreign.same_as("model_name")),
    **each("dataset-name", Takes.ONE, _dataset_name),
    **each("dataset-path", Takes.ONE, _dataset_path),
    **each("random-input-len", Takes.ONE, _if_dataset_is("random", "input_len")),
    **each("random-output-len", Takes.ONE, _if_dataset_is("random", "output_len")),
    **each("sharegpt-output-len", Takes.ONE, _if_dataset_is("sharegpt", "output_len")),
    **each("custom-output-len", Takes.ONE, _if_dataset_is("custom", "output_len")),
    **each("random-prefix-len", Takes.AS_OURS, _if_dataset_is("random", "random_prefix_len")),
    **{
        theirs: foreign.Foreign(Takes.ONE, _if_dataset_is("prefix_repetition", ours))
        for ours, (theirs, _) in _SYNTHETIC["prefix_repetition"].items()
    },
    **{name: foreign.Foreign(Takes.ONE, foreign.same_as_key(f"extra_body.{name}")) for name in _BODY_FIELDS},
}
