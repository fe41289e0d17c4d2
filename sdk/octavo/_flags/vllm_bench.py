"""The flags of `vllm bench serve` that are not settings of `octavo bench`."""

import os
import time

from octavo._flags import foreign
from octavo._flags.foreign import LackingError, Meaning, Table, Takes, Values, each, ignored, is_on, lacking, only

_CHAT = "/chat/completions"
_COMPLETIONS = "/completions"

# These shape vLLM's report, or its own counting of tokens. Ours takes the counts from the server.
_IDLE_SWITCHES = "disable-shuffle disable-tqdm save-detailed skip-chat-template skip-tokenizer-init"
_IDLE_OPTIONS = """
    label metric-percentiles num-warmups percentile-metrics ready-check-timeout-sec request-id-prefix seed tokenizer
    tokenizer-mode
"""
# To ignore these would measure another load than the one that was asked for.
_LACKED_SWITCHES = "append-result insecure no-oversample profile use-beam-search"
_LACKED_OPTIONS = """
    hf-name hf-output-len hf-split hf-subset probe-request-rate ramp-up-end-rps ramp-up-start-rps ramp-up-strategy
"""
_BODY_FIELDS = (
    *("chat_template_kwargs", "frequency_penalty", "logprobs", "min_p", "presence_penalty", "repetition_penalty"),
    *("temperature", "top_k", "top_p"),
)


def _url(value: object, given: Values) -> Values:
    """vLLM joins an origin, which is given whole or as a host and a port, and an endpoint."""
    endpoint = str(given.get("endpoint", f"/v1{_COMPLETIONS}")).rstrip("/")
    if not endpoint.endswith(_COMPLETIONS):
        return {}  # _endpoint refuses it
    prefix = endpoint.removesuffix(_CHAT).removesuffix(_COMPLETIONS)
    host = str(given.get("host", "127.0.0.1"))
    if ":" in host:
        host = f"[{host.strip('[]')}]"
    origin = given.get("base_url") or given.get("url") or f"http://{host}:{given.get('port', 8000)}"
    return {"url": str(origin).rstrip("/").removesuffix(prefix) + prefix}


def _endpoint(value: object, given: Values) -> Values:
    if not (url := _url(value, given)):
        raise LackingError(f" {value}")
    return {**url, "chat": _CHAT in str(value)}


def _backend(value: object, given: Values) -> Values:
    return {"chat": True} if value == "openai-chat" else only("openai", "vllm")(value, given)


def _model(value: object, given: Values) -> Values:
    return {"model_name": given.get("served_model_name", value)}


def _dataset_name(value: object, given: Values) -> Values:
    if value == "random":  # vLLM's default lengths are not ours
        return {
            "input_len": given.get("input_len") or given.get("random_input_len") or 1024,
            "output_len": given.get("output_len") or given.get("random_output_len") or 128,
        }
    if value not in ("sharegpt", "custom"):
        raise LackingError(f" {value}")
    if not (path := given.get("dataset_path") or given.get("dataset")):
        raise ValueError(f"{value} needs --dataset-path")
    return {"dataset": path}


def _if_dataset_is(name: str, setting: str) -> Meaning:
    """Scripts give the flags of several datasets, and choose one by name."""
    return lambda value, given: {setting: value} if given.get("dataset_name", name) == name else {}


def _dataset_path(value: object, given: Values) -> Values:
    return {} if given.get("dataset_name") == "random" else {"dataset": value}


def _result_file(value: object, given: Values) -> Values:
    if not is_on(given.get("save_result", True)):
        return {}
    name = given.get("result_filename") or time.strftime("octavo-%Y%m%d-%H%M%S.json")
    return {"output_json": os.path.join(given.get("result_dir", ""), name)}


BENCH: Table = {
    **each(_IDLE_SWITCHES, Takes.NOTHING, ignored),
    **each(_IDLE_OPTIONS, Takes.ONE, ignored),
    **each("metadata", Takes.SEVERAL, ignored),
    **each(_LACKED_SWITCHES, Takes.NOTHING, lacking),
    **each(_LACKED_OPTIONS, Takes.ONE, lacking),
    **each("goodput header", Takes.SEVERAL, lacking),
    **each("burstiness random-batch-size", Takes.ONE, only(1)),
    **each("random-prefix-len random-range-ratio", Takes.ONE, only(0)),
    **each("base-url host port", Takes.ONE, _url),
    **each("endpoint", Takes.ONE, _endpoint),
    **each("backend", Takes.ONE, _backend),
    **each("model", Takes.ONE, _model),
    **each("served-model-name", Takes.ONE, foreign.same_as("model_name")),
    **each("dataset-name", Takes.ONE, _dataset_name),
    **each("dataset-path", Takes.ONE, _dataset_path),
    **each("random-input-len", Takes.ONE, _if_dataset_is("random", "input_len")),
    **each("random-output-len", Takes.ONE, _if_dataset_is("random", "output_len")),
    **each("sharegpt-output-len", Takes.ONE, _if_dataset_is("sharegpt", "output_len")),
    **each("custom-output-len", Takes.ONE, _if_dataset_is("custom", "output_len")),
    **each("save-result", Takes.NOTHING, _result_file),
    **each("result-dir result-filename", Takes.ONE, _result_file),
    **{name: foreign.Foreign(Takes.ONE, foreign.same_as_key(f"extra_body.{name}")) for name in _BODY_FIELDS},
}
