"""Whether a model embeds or scores texts, and how. Its sentence-transformers files say so, if it has them."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_folder import ModelFolder
from octavo_runtime.settings import ModelSource

Mode = Literal["first", "last", "mean"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

_MODEL_FILE = "config_sentence_transformers.json"
_IN_FILE = f"in {_MODEL_FILE}"
_TRANSFORMER_FILES = tuple(f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "xlm-roberta"))
POOLING_FILES = ("modules.json", "*Pooling/config.json", _MODEL_FILE, *_TRANSFORMER_FILES)
_ENCODERS = ("bert", "roberta", "xlm-roberta")
_MODES: dict[str, Mode] = {
    "cls": "first",
    "cls_token": "first",
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
}

# The Transformer module's settings that are read, or that change no vector of a plain text.
_TRANSFORMER_SETTINGS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("unpad_inputs", "query_length", "document_length", "backend", "cache_dir"),
)
_LOADING_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS_OPTIONS = (
    *("model_max_length", "padding_side", "trust_remote_code"),
    *("attn_implementation", "device_map", "dtype", "torch_dtype"),
)


@dataclass(frozen=True)
class Usage:
    """What the gateway alone does to a model's texts and vectors."""

    prompt: str = ""  # before each text, or before the first of a pair that is scored whole
    dimensions: int | None = None  # that a vector is cut to, with no second normalization
    similarity: Similarity = "cosine"


@dataclass(frozen=True)
class Pooling:
    """How a text's hidden states become one vector."""

    mode: Mode
    normalizes: bool = False
    scores: bool = False  # the vector goes through the model's head, and is then one logit
    has_sigmoid: bool = False  # on that logit
    max_length: int | None = None  # that the model was trained with
    lowers_case: bool = False
    usage: Usage = field(default_factory=Usage)


def read_pooling(files: ModelFolder, source: ModelSource) -> Pooling | None:
    """None for a model that generates."""
    config = files.config() or {}
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    is_encoder = config.get("model_type") in _ENCODERS
    told_to_generate = "generate" in (source.runner, source.task)
    told_to_pool = source.runner == "pooling" or source.convert == "embed" or source.task not in ("auto", "generate")
    if told_to_generate and told_to_pool:
        raise StartupError("--runner, --task and --convert ask both to generate and to pool: give only one of them")
    if told_to_generate and is_encoder:
        raise StartupError(f"model {files.name!r} is an encoder, which cannot generate: leave out --runner and --task")
    if told_to_generate:
        return None
    if architecture.endswith("ForSequenceClassification"):
        return _of_reranker(files, config)
    if files.has("modules.json"):
        return _of_modules(files)
    has_no_head = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    if told_to_pool or is_encoder or has_no_head:
        return Pooling(mode="first" if is_encoder else "last", normalizes=True)
    return None


def _of_reranker(files: ModelFolder, config: dict[str, Any]) -> Pooling:
    is_cross_encoder = _entry(files.read_json(_MODEL_FILE), "model_type") == "CrossEncoder"
    if is_cross_encoder and files.has("modules.json"):  # the modules of another type are ignored
        _module_paths(files, implemented={"Transformer"})
    transformer = _transformer_config(files)
    if is_cross_encoder:
        _check_transformer(files, transformer, task="sequence-classification", output="logits")
    return Pooling(
        usage=Usage(prompt=_default_prompt(files) if is_cross_encoder else ""),
        mode="first",
        scores=True,
        has_sigmoid=_has_sigmoid(files, config),
        max_length=_max_length(files, transformer),
        lowers_case=bool(transformer.get("do_lower_case")),
    )


def _has_sigmoid(files: ModelFolder, config: dict[str, Any]) -> bool:
    # Newest first, since saving a model again leaves the older entries in its config.json.
    names = (
        _entry(files.read_json(_MODEL_FILE), "activation_fn"),
        _entry(config.get("sentence_transformers"), "activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    activation = next((str(name).rpartition(".")[2] for name in names if name), "Sigmoid")
    if activation not in ("Sigmoid", "Identity"):
        raise files.unsupported(f"its activation is {activation}, and Octavo has Sigmoid and Identity")
    return activation == "Sigmoid"


def _of_modules(files: ModelFolder) -> Pooling:
    paths = _module_paths(files, implemented={"Transformer", "Pooling", "Normalize"})
    name = f"{paths.get('Pooling', '1_Pooling')}/config.json"
    pooling = files.read_json(name)
    if pooling is None:
        raise StartupError(f"model {files.name!r} has modules.json, but no {name}")
    # One name or a list of them, or in older files a switch for each.
    named = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on
    ]
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise files.unsupported(f"{name} pools by {mode or 'nothing'}, and Octavo by cls, mean or lasttoken")
    transformer = _transformer_config(files)
    _check_transformer(files, transformer, task="feature-extraction", output="last_hidden_state")
    usage = _usage(files)
    if usage.prompt and not pooling.get("include_prompt", True) and _MODES[mode] != "last":
        raise files.unsupported(f"in {name}, include_prompt is false, and Octavo pools a prompt's tokens too")
    return Pooling(
        usage=usage,
        mode=_MODES[mode],
        normalizes="Normalize" in paths,
        max_length=_max_length(files, transformer),
        lowers_case=bool(transformer.get("do_lower_case")),
    )


def _usage(files: ModelFolder) -> Usage:
    settings = files.read_json(_MODEL_FILE) or {}
    if (kind := settings.get("model_type") or "SentenceTransformer") != "SentenceTransformer":
        raise files.unsupported(f"{_IN_FILE}, model_type is {kind!r}, and Octavo makes one dense vector of a text")
    dimensions = settings.get("truncate_dim")
    if dimensions is not None and not (isinstance(dimensions, int) and dimensions > 0):
        raise files.unsupported(f"{_IN_FILE}, truncate_dim is {dimensions!r}")
    similarity: Any = settings.get("similarity_fn_name") or "cosine"
    if similarity not in get_args(Similarity):
        known = ", ".join(get_args(Similarity))
        raise files.unsupported(f"{_IN_FILE}, similarity_fn_name is {similarity!r}, and Octavo has {known}")
    return Usage(prompt=_default_prompt(files), dimensions=dimensions, similarity=similarity)


def _default_prompt(files: ModelFolder) -> str:
    settings = files.read_json(_MODEL_FILE) or {}
    name = settings.get("default_prompt_name")
    if name is None:
        return ""
    prompt = _entry(settings.get("prompts"), str(name))
    if prompt is None and name in ("query", "document"):  # which every model has, empty
        return ""
    if not isinstance(prompt, str):
        raise files.unsupported(f"{_IN_FILE}, default_prompt_name is {name!r}, which names none of its prompts")
    return prompt


def _check_transformer(files: ModelFolder, transformer: dict[str, Any], task: str, output: str) -> None:
    """Octavo gives the model a plain text, and takes this output of its forward pass."""
    known = _TRANSFORMER_SETTINGS + _LOADING_OPTIONS
    lacked = [name for name, value in transformer.items() if value and name not in known]
    for name in _LOADING_OPTIONS:
        lacked += [f"{name}.{option}" for option in transformer.get(name) or () if option not in _HARMLESS_OPTIONS]
    if transformer.get("transformer_task", task) != task:
        lacked.append(f"the transformer_task {transformer['transformer_task']}")
    if modalities := transformer.get("modality_config"):
        if _entry(modalities, "message"):  # every text would go through the chat template
            lacked.append("the modality message")
        text = _entry(modalities, "text")
        if (_entry(text, "method"), _entry(text, "method_output_name")) != ("forward", output):
            lacked.append(f"a modality_config whose text is {text}")
    if lacked:
        raise files.unsupported(f"its Transformer module has {lacked[0]}, which Octavo does not implement")


def _module_paths(files: ModelFolder, implemented: set[str]) -> dict[str, str]:
    try:
        modules = json.loads((files.folder / "modules.json").read_bytes())
        paths = {module["type"].rpartition(".")[2]: str(module["path"]) for module in modules}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read modules.json of model {files.name!r}: {first_line(error)}") from None
    if others := sorted(paths.keys() - implemented):
        raise files.unsupported(f"modules.json has a {others[0]} module, which Octavo does not implement")
    return paths


def _transformer_config(files: ModelFolder) -> dict[str, Any]:
    return next(filter(None, map(files.read_json, _TRANSFORMER_FILES)), {})


def _max_length(files: ModelFolder, transformer: dict[str, Any]) -> int | None:
    """In sentence-transformers' order. Its newer releases save only the tokenizer's."""
    tokenizer_options = transformer.get("tokenizer_args") or transformer.get("processor_kwargs")
    length = _entry(tokenizer_options, "model_max_length") or transformer.get("max_seq_length")
    if length is None:
        length = _entry(files.read_json("tokenizer_config.json"), "model_max_length")
        return length if isinstance(length, int) and length > 0 else None  # 1e30 stands for no limit
    if not (isinstance(length, int) and length > 0):
        raise files.unsupported(f"its max_seq_length is {length!r}")
    return length


def _entry(table: object, key: str) -> Any:
    return table.get(key) if isinstance(table, dict) else None
