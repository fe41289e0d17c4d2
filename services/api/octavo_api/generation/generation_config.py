"""What a model's own files say about generating: its end tokens and its preferred sampling."""

from typing import Any

from pydantic import ValidationError

from octavo_api.generation.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_proto.sampling import PARAMETERS
from octavo_runtime.errors import StartupError, first_problem
from octavo_runtime.model_files import ModelFiles


def end_tokens(files: ModelFiles, tokenizer_end: int | None) -> frozenset[int]:
    config = files.read_json("generation_config.json") or files.read_json("config.json") or {}
    listed = config.get("eos_token_id")
    if not isinstance(listed, list):
        listed = [listed]
    candidates = [tokenizer_end, *listed]
    return frozenset(token for token in candidates if isinstance(token, int) and token >= 0)


def sampling_defaults(files: ModelFiles, settings: TextSettings) -> dict[str, Any]:
    source = settings.generation_config
    if source == "vllm":
        return {}
    if source != "auto":
        files = ModelFiles.beside_model(source, settings)
    config = files.read_json("generation_config.json")
    if config is None and source != "auto":
        raise StartupError(f"--generation-config {source!r} has no generation_config.json")
    defaults = {name: value for name, value in (config or {}).items() if name in PARAMETERS and value is not None}
    try:
        SamplingParams(**defaults)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise StartupError(f"generation_config.json has a bad {name}: {problem}") from None
    return defaults
