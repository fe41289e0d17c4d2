"""From a config.json to its family, or to a refusal that names the cause."""

import json
import re
import reprlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ValidationError

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.overrides import SUB_CONFIGS, overridden
from octavo_worker.checkpoint.quantization.schemes import find_scheme
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.unread_keys import unread_arithmetic


def _families_in(file: str) -> list[type[ModelConfig]]:
    """The classes that it defines and that name an architecture."""
    module = import_module(f"{__package__}.{file}")
    own = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__)
    return [each for each in own if "architecture" in vars(each)]


FAMILIES = tuple(family for file in sorted(Path(__file__).parent.glob("*.py")) for family in _families_in(file.stem))

# Of config.json, what chooses the family or the quantization, and what the gateway reads.
_READ_ELSEWHERE = (
    *("architectures", "model_type", "compression_config", "quantization", *SUB_CONFIGS),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
# What changes no result of a trained model.
_HARMLESS = ("use_cache", "attention_dropout", "initializer_range", "num_nextn_predict_layers", "num_mtp_layers")
# Of a nested config, the top says these for the whole checkpoint.
_FROM_THE_TOP = ("dtype", "torch_dtype", "quantization_config", "compression_config")


def read_config(files: ModelFiles) -> ModelConfig:
    fields = files.config()
    if fields is None:
        raise StartupError(f"model {files.name!r} has no config.json")
    refusal = f"model {files.name!r} is not supported"
    family = _find_family(fields, refusal, pools=files.pooling is not None)
    if family.is_encoder and not files.pooling:
        raise StartupError(f"{refusal}: in config.json, model_type must be {family.model_type!r}")
    _check_override_names(files, family, refusal)
    config = parse_config(files, family, refusal)
    if ignored := _ignored_overrides(files, family, config):
        raise StartupError(
            f"{refusal}: --hf-overrides has {', '.join(ignored)}, which a {family.architecture} does not read"
        )
    return config


def parse_config(
    files: ModelFiles, family: type[ModelConfig], refusal: str, of_drafter: dict[str, Any] | None = None
) -> ModelConfig:
    """A drafter gives its own fields, which no flag overrides."""
    fields = of_drafter or files.config() or {}
    where = "config.json with its overrides" if files.overrides else "config.json"
    if family.text_model_type:
        try:
            fields = _text_fields(fields, files.overrides, family.text_model_type)
        except ValueError as error:
            raise StartupError(f"{refusal}: in {where}, {error}") from None
    for names in _spellings(family):
        if given := names & files.overrides.keys():  # the file's other name for it must not win
            fields = {name: value for name, value in fields.items() if name not in names - given}
    try:
        config = family.model_validate(fields | {"quantization_config": find_scheme(files, fields)})
        if family.guard:
            others = {name: value for name, value in fields.items() if name not in family.model_fields}
            family.guard.model_validate(others, context=config)
    except ValidationError as error:
        raise StartupError(f"{refusal}: in {where}, {_describe(error)}") from None
    if unread := unread_arithmetic(fields, read=_names_read(family), config=config):
        found = " and ".join(f"{name} is {reprlib.repr(fields[name])}" for name in unread)
        problem = f"{refusal}: in {where}, {found}, which Octavo does not implement for a {family.architecture}"
        way = f"Only if the model was trained without that, give --hf-overrides '{json.dumps(dict.fromkeys(unread))}'"
        raise StartupError(problem if of_drafter else f"{problem}. {way}")
    return config


def _text_fields(config: dict[str, Any], overrides: dict[str, Any], text_type: str) -> dict[str, Any]:
    """Of the text model within a checkpoint that also takes images. An override given at the top is for it too."""
    text = config.get("text_config", config)  # older configs have the fields at the top
    if not isinstance(text, dict):
        raise ValueError(f"text_config is {text!r}, and must be an object")
    model_type = text.get("model_type", text_type)
    if text is not config and model_type not in (text_type, config.get("model_type")):
        raise ValueError(f"text_config.model_type is {model_type!r}, and Octavo runs {text_type!r} there")
    from_the_top = {name: config[name] for name in _FROM_THE_TOP if config.get(name)}
    if from_the_top.keys() & {"dtype", "torch_dtype"}:
        text = {name: value for name, value in text.items() if name not in ("dtype", "torch_dtype")}
    if "tie_word_embeddings" in config:
        from_the_top["tie_word_embeddings"] = config["tie_word_embeddings"]
    for_the_text = {name: value for name, value in overrides.items() if name not in SUB_CONFIGS}
    return overridden(text | from_the_top, for_the_text)


def _names_read(family: type[ModelConfig]) -> set[str]:
    names = {*_READ_ELSEWHERE, *_HARMLESS, *family.rope_keys, *(family.guard.model_fields if family.guard else ())}
    names.update(declared.alias or name for name, declared in family.model_fields.items())
    return names.union(*_spellings(family))


def _spellings(family: type[ModelConfig]) -> list[set[str]]:
    """The names of each field that has several."""
    aliases = (declared.validation_alias for declared in family.model_fields.values())
    return [set(map(str, alias.choices)) for alias in aliases if isinstance(alias, AliasChoices)]


def _check_override_names(files: ModelFiles, family: type[ModelConfig], refusal: str) -> None:
    for name, declared in family.model_fields.items():
        if declared.alias and declared.alias != name and name in files.overrides:
            raise StartupError(f"{refusal}: --hf-overrides has {name}, which its config.json calls {declared.alias}")
    if not family.rope_keys and files.overrides.get("rope_scaling"):
        raise StartupError(f"{refusal}: a {family.architecture} has no rope to scale")


def _ignored_overrides(files: ModelFiles, family: type[ModelConfig], config: ModelConfig) -> list[str]:
    """Those that ask for a change, and make none."""
    stored = files.read_json("config.json") or {}
    known = _names_read(family)
    if family.text_model_type and "text_config" in stored:  # the tower and the gateway read the top
        known.update(stored)
        stored = stored["text_config"]
    if files.read_json("generation_config.json"):  # whose end tokens the gateway takes instead
        known.discard("eos_token_id")
    else:
        known.add("eos_token_id")
    nested = files.overrides.get("text_config")
    nested = nested if isinstance(nested, dict) else {}

    def has_effect(name: str) -> bool:
        """A family's validators may read a name that is not one of its fields."""
        others = {key: value for key, value in files.overrides.items() if key != name}
        if nested:
            others["text_config"] = {key: value for key, value in nested.items() if key != name}
        try:
            return parse_config(replace(files, overrides=others), family, refusal="") != config
        except StartupError:
            return True

    changes = [name for name, value in (files.overrides | nested).items() if (name, value) not in stored.items()]
    return sorted(name for name in changes if name not in known and not has_effect(name))


def _body_of(architecture: str) -> str:
    """Its name without a head that embedding does not use."""
    return re.sub(r"(Model|LMHeadModel|ForCausalLM|ForMaskedLM)$", "", architecture)


def _find_family(fields: dict[str, Any], refusal: str, pools: bool) -> type[ModelConfig]:
    model_type = str(fields.get("model_type"))
    by_type = next((family for family in FAMILIES if family.model_type == model_type), None)
    named = fields.get("architectures")
    if named and isinstance(named, list):
        architecture = str(named[0])
    else:
        architecture = by_type.architecture if by_type else model_type
    # The first Llama folders spell it LLaMA.
    by_name = next((family for family in FAMILIES if family.architecture.lower() == architecture.lower()), None)
    if by_name is None and by_type and pools and _body_of(architecture) == _body_of(by_type.architecture):
        by_name = by_type
    if by_name is None:
        supported = ", ".join(dict.fromkeys(family.architecture for family in FAMILIES))
        raise StartupError(f"{refusal}: it is a {architecture}, and Octavo runs {supported}")
    if by_type and by_type.model_type != by_name.model_type:
        mismatch = f"model_type is {model_type!r} but the architecture {by_name.architecture}"
        raise StartupError(f"{refusal}: in config.json, {mismatch}")
    # One architecture may hold either of two text models.
    text = fields.get("text_config")
    text_type = text.get("model_type") if isinstance(text, dict) else None
    nested = (family for family in FAMILIES if family.model_type == by_name.model_type and family.text_model_type)
    return next((family for family in nested if family.text_model_type == text_type), by_name)


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "union_tag_invalid":
        context = problem["ctx"]
        key = context["discriminator"].strip("'")
        return f"{key} is {context['tag']!r}, and Octavo supports {context['expected_tags']}"
    if problem["type"] in ("extra_forbidden", "none_required"):
        return f"{field} is {problem['input']!r}, and Octavo does not implement that setting"
    reason = problem["msg"].removeprefix("Value error, ")
    if not field:  # a check across fields, whose message names them
        return reason
    return f"{field} ({reason})" if problem["type"] == "missing" else f"{field} is {problem['input']!r} ({reason})"
