"""From a config.json to its family, or to a refusal that names the cause."""

import json
import re
import reprlib
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, ValidationError

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.overrides import SUB_CONFIGS
from octavo_worker.checkpoint.quantization.schemes import find_scheme
from octavo_worker.models import (
    bert,
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_moe,
    idefics3,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
)
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.nested import NestedText
from octavo_worker.models.unread_keys import unread_arithmetic

FAMILIES: tuple[type[ModelConfig], ...] = (
    llama.Llama,
    bert.Bert,
    bert.BertReranker,
    bert.Roberta,
    bert.RobertaReranker,
    bert.XlmRoberta,
    bert.XlmRobertaReranker,
    deepseek_v3.DeepseekV3,
    gemma3.Gemma3,
    gemma3.Gemma3Text,
    gemma4.Gemma4,
    gemma4.Gemma4Text,
    glm4_moe.Glm4Moe,
    glm4_moe.Glm4MoeLite,
    gpt2.GPT2,
    gpt_oss.GptOss,
    granite.Granite,
    granite_moe.GraniteMoe,
    idefics3.Idefics3,
    minimax_m2.MiniMaxM2,
    mistral.Ministral3,
    mistral.Mistral,
    mistral.Mistral3,
    mistral.NestedMinistral3,
    mixtral.Mixtral,
    phi3.Phi3,
    qwen2.Qwen2,
    qwen2_moe.Qwen2Moe,
    qwen3.Qwen3,
    qwen3_5.Qwen3Next,
    qwen3_5.Qwen35,
    qwen3_5.Qwen35Moe,
    qwen3_5.Qwen35MoeText,
    qwen3_5.Qwen35Text,
    qwen3_moe.Qwen3Moe,
    qwen_vl.Qwen2Vl,
    qwen_vl.Qwen3Vl,
    qwen_vl.Qwen3VlMoe,
)

# Of config.json, what chooses the family or the quantization, and what the gateway reads.
_READ_ELSEWHERE = (
    *("architectures", "model_type", "compression_config", "quantization", *SUB_CONFIGS),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
)
# What changes no result of a trained model.
_HARMLESS = ("use_cache", "attention_dropout", "initializer_range", "num_nextn_predict_layers", "num_mtp_layers")


def read_config(files: ModelFiles) -> ModelConfig:
    fields = files.config()
    if fields is None:
        raise StartupError(f"model {files.name!r} has no config.json")
    refusal = f"model {files.name!r} is not supported"
    family = _find_family(fields, refusal, pools=files.pooling is not None)
    if family.is_encoder and not files.pooling:
        raise StartupError(f"{refusal}: in config.json, model_type must be {family.model_type!r}")
    _check_override_names(files, family, refusal)
    config = _parse(files, family, refusal)
    if ignored := _ignored_overrides(files, family, config):
        raise StartupError(
            f"{refusal}: --hf-overrides has {', '.join(ignored)}, which a {family.architecture} does not read"
        )
    return config


def _parse(files: ModelFiles, family: type[ModelConfig], refusal: str) -> ModelConfig:
    fields = files.config() or {}
    where = "config.json with its overrides" if files.overrides else "config.json"
    if issubclass(family, NestedText):
        try:
            fields = family.text_fields(fields, files.overrides)
        except ValueError as error:
            raise StartupError(f"{refusal}: in {where}, {error}") from None
    for names in _spellings(family):
        if overridden := names & files.overrides.keys():  # the file's other name for it must not win
            fields = {name: value for name, value in fields.items() if name not in names - overridden}
    try:
        config = family.model_validate(fields | {"quantization_config": find_scheme(files, fields)})
    except ValidationError as error:
        raise StartupError(f"{refusal}: in {where}, {_describe(error)}") from None
    if unread := unread_arithmetic(fields, read=_names_read(family), config=config):
        found = " and ".join(f"{name} is {reprlib.repr(fields[name])}" for name in unread)
        raise StartupError(
            f"{refusal}: in {where}, {found}, which Octavo does not implement for a {family.architecture}. "
            f"Only if the model was trained without that, give --hf-overrides '{json.dumps(dict.fromkeys(unread))}'"
        )
    return config


def _names_read(family: type[ModelConfig]) -> set[str]:
    names = {*_READ_ELSEWHERE, *_HARMLESS, *family.rope_keys}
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
    if issubclass(family, NestedText) and "text_config" in stored:  # the tower and the gateway read the top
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
            return _parse(replace(files, overrides=others), family, refusal="") != config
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
    for family in FAMILIES:
        if issubclass(family, NestedText) and (family.model_type, family.text_model_type) == (
            by_name.model_type,
            text_type,
        ):
            return family
    return by_name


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
