"""What a model's own files say about generating: its end tokens and its preferred sampling."""

from typing import Any

from pydantic import ValidationError

from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_proto.sampling import PARAMETERS
from octavo_runtime.errors import StartupError, first_problem
from octavo_runtime.model_files import ModelFiles

_LENGTH = "max_new_tokens"
_WITHOUT_EFFECT = ("_from_model_config", "bos_token_id", "pad_token_id", "transformers_version", "use_cache")
_AS_ALWAYS = {"do_sample": True, "num_beams": 1, "num_return_sequences": 1}


def end_tokens(files: ModelFiles, tokenizer_end: int | None) -> frozenset[int]:
    config = files.read_json("generation_config.json") or files.config() or {}
    text_config = config.get("text_config")
    listed = config.get("eos_token_id", text_config.get("eos_token_id") if isinstance(text_config, dict) else None)
    if not isinstance(listed, list):
        listed = [listed]
    candidates = [tokenizer_end, *listed]
    return frozenset(token for token in candidates if isinstance(token, int) and token >= 0)


def sampling_defaults(files: ModelFiles, settings: TextSettings) -> dict[str, Any]:
    overrides = _checked_overrides(settings)
    config = _stored_config(files, settings) | overrides
    defaults = {name: value for name, value in config.items() if name in PARAMETERS and value is not None}
    try:
        SamplingParams(**defaults)
    except ValidationError as error:
        name, problem = first_problem(error)
        origin = "--override-generation-config" if name in overrides else "generation_config.json"
        raise StartupError(f"{origin} has a bad {name}: {problem}") from None
    return defaults


def max_output_tokens(settings: TextSettings) -> int | None:
    """The cap on every request's output. Only the operator gives one, never a model's own file."""
    cap = settings.override_generation_config.get(_LENGTH)
    if cap is not None and (type(cap) is not int or cap < 1):
        raise StartupError(f"--override-generation-config has a bad {_LENGTH}: it must be a positive integer")
    return cap


def _stored_config(files: ModelFiles, settings: TextSettings) -> dict[str, Any]:
    source = settings.generation_config
    if source == "vllm":
        return {}
    if source == "auto":
        return files.read_json("generation_config.json") or {}
    config = ModelFiles.beside_model(source, settings).read_json("generation_config.json")
    if config is None:
        raise StartupError(f"--generation-config {source!r} has no generation_config.json")
    return config


def _checked_overrides(settings: TextSettings) -> dict[str, Any]:
    overrides = settings.override_generation_config
    applied = [*PARAMETERS, _LENGTH]
    refused = [
        name
        for name, value in overrides.items()
        if name not in (*applied, *_WITHOUT_EFFECT) and value not in (None, _AS_ALWAYS.get(name))
    ]
    if refused:
        raise StartupError(
            f"--override-generation-config has {', '.join(refused)}, and Octavo applies only {', '.join(applied)}"
        )
    return overrides
