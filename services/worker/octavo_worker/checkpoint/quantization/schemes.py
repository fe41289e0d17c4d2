"""A quantized checkpoint's settings, read first so that one we cannot run is refused before any download.

A field whose type allows one value, such as `adapter: None`, is there to refuse every other value by name.
"""

import fnmatch
import re
from abc import abstractmethod
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, field_validator, model_validator

from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import LowerCase
from octavo_worker.checkpoint.loader import Renames, bare_name
from octavo_worker.kernels.interface import Code

GroupSize = PositiveInt | Literal[-1]  # -1 is all of a layer's inputs

# Files in which older tools kept the settings, and the method that each implies.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class Format(NamedTuple):
    """How a layer is stored."""

    code: Code
    rows: int = 1  # that share a scale
    columns: int = -1  # that share a scale; -1 is all


MXFP4 = Format(Code.FLOAT4, columns=32)
NVFP4 = Format(Code.FLOAT4, columns=16)
_INTEGERS = {4: Code.UINT4, 8: Code.UINT8}


class _Formats(BaseModel):
    """Each layer's format, for the estimate of a size and for random weights. The loader goes by the tensors."""

    exempt: list[str] | None = Field(
        None, validation_alias=AliasChoices("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
    )
    renames: Renames = ()  # the family's, since these settings name layers as the files do

    def format_of(self, name: str) -> Format | None:
        """None if the layer is left dense."""
        return None if self.exempt and self._exempt_names.match(f"{name}.") else self._format_of(name)

    @abstractmethod
    def _format_of(self, name: str) -> Format | None: ...

    @cached_property
    def _exempt_names(self) -> re.Pattern[str]:
        def translated(pattern: str) -> str:
            if pattern.startswith("re:"):  # the usual ones are wildcards
                pattern = pattern.removeprefix("re:").replace(".*", "*").replace("\\", "").rstrip("$")
            return fnmatch.translate(bare_name(f"{pattern}.", self.renames) + "*")

        return re.compile("|".join(map(translated, self.exempt or ())))


class _Integers(_Formats):
    bits: Literal[4, 8]
    group_size: GroupSize = -1

    activation_types: ClassVar[set[str]] = set()  # what the checkpoint rounds its layers' inputs to

    def _format_of(self, name: str) -> Format:
        return Format(_INTEGERS[self.bits], columns=self.group_size)


class GptqOverride(BaseModel):
    """What `dynamic` sets for some layers."""

    bits: Literal[4, 8] = 4
    adapter: None = None


class Gptq(_Integers):
    """Each layer's own tensors tell its width and groups, which `dynamic` may have changed."""

    quant_method: Literal["gptq"]
    desc_act: bool = False  # act-order: a group's inputs are not adjacent
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], LowerCase] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, GptqOverride | bool] | None = None
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None


class Awq(_Integers):
    quant_method: Literal["awq"]
    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(default=128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], LowerCase] = Field(
        default="gemm", validation_alias=AliasChoices("version", "format", "checkpoint_format")
    )
    backend: Literal["autoawq", "auto"] = "autoawq"
    zero_point: Literal[True] = True


class Fp8(_Formats):
    quant_method: Literal["fp8"]
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    activation_scheme: Annotated[Literal["dynamic", "static"], LowerCase] = "dynamic"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp4", "fp8"] | None = None

    activation_types: ClassVar[set[str]] = {"fp8"}

    def _format_of(self, name: str) -> Format:
        if self.expert_dtype == "fp4" and "experts" in name.split("."):
            return MXFP4
        return Format(Code.FLOAT8, *(self.weight_block_size or ()))


class Mxfp4(_Formats):
    quant_method: Literal["mxfp4"]

    activation_types: ClassVar[set[str]] = set()

    def _format_of(self, name: str) -> Format | None:
        return MXFP4 if "experts" in name.split(".") else None


_ModelOptAlgorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class ModelOptLayer(BaseModel):
    quant_algo: _ModelOptAlgorithm
    group_size: Literal[16] | None = None


class ModelOpt(_Formats):
    quant_method: Literal["modelopt"]
    quant_algo: _ModelOptAlgorithm | Literal["MIXED_PRECISION"]
    group_size: Literal[16] | None = None
    quantized_layers: dict[str, ModelOptLayer] = {}

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """hf_quant_config.json has the settings one level down."""
        nested = fields.get("quantization")
        return fields | nested if isinstance(nested, dict) else fields

    @cached_property
    def _algorithms(self) -> dict[str, str]:
        """By the prefix of the layers that take each."""
        listed = {bare_name(f"{name}.", self.renames): each.quant_algo for name, each in self.quantized_layers.items()}
        return {"": self.quant_algo, **listed}

    def _format_of(self, name: str) -> Format | None:
        prefixes = accumulate((f"{part}." for part in name.split(".")), initial="")
        *_, algorithm = filter(None, map(self._algorithms.get, prefixes))
        if algorithm == "MIXED_PRECISION":
            return None
        return NVFP4 if "NVFP4" in algorithm else Format(Code.FLOAT8)

    @property
    def activation_types(self) -> set[str]:
        types = {"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8", "NVFP4": "fp4"}
        return {types[algorithm] for algorithm in self._algorithms.values() if algorithm in types}


class CompressedWeights(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @model_validator(mode="after")
    def _refuse_other_floats(self) -> Self:
        is_known = self.num_bits == 8 or self.group_size in (16, 32)
        if self.type == "float" and not (is_known and self.symmetric):
            raise ValueError("of float weights, only symmetric FP8, NVFP4 and MXFP4 are supported")
        return self

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        if self.strategy == "channel" or self.group_size == -1:
            return 1, inputs
        return outputs, inputs


_CompressedFormat = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
]


class CompressedGroup(BaseModel):
    format: _CompressedFormat | None = None
    weights: CompressedWeights
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(_Formats):
    quant_method: Literal["compressed-tensors"]
    format: _CompressedFormat
    config_groups: dict[str, CompressedGroup] = Field(min_length=1)
    sparsity_config: Sparsity | None = None
    transform_config: None = None

    @field_validator("transform_config", mode="before")
    @classmethod
    def _empty_is_none(cls, value: object) -> object:
        return value or None

    def _format_of(self, name: str) -> Format:
        """That of the narrowest group, whichever layers it targets."""
        weights = min((group.weights for group in self.config_groups.values()), key=lambda each: each.num_bits)
        codes = _INTEGERS if weights.type == "int" else {4: Code.FLOAT4, 8: Code.FLOAT8}
        return Format(codes[weights.num_bits], *weights.block(outputs=1, inputs=-1))

    @property
    def activation_types(self) -> set[str]:
        rounded = filter(None, (group.input_activations for group in self.config_groups.values()))
        return {f"{'fp' if each.get('type') == 'float' else 'int'}{each.get('num_bits', 8)}" for each in rounded}


Scheme = Gptq | Awq | CompressedTensors | Fp8 | ModelOpt | Mxfp4


def _is_by_modelopt(settings: dict[str, Any]) -> bool:
    """Some of its releases name no method in config.json, only themselves."""
    producer = settings.get("producer")
    return isinstance(producer, dict) and producer.get("name") == "modelopt"


def find_scheme(files: ModelFiles, config: dict[str, Any]) -> object:
    """The settings as written: in config.json, or beside it where older tools put them."""
    found = config.get("quantization_config") or config.get("compression_config") or config.get("quantization")
    if isinstance(found, dict) and "quant_method" not in found and _is_by_modelopt(found):
        return {"quant_method": "modelopt"} | found | (files.read_json("hf_quant_config.json") or {})
    if found:
        defaults = {"quant_method": "(none)", "expert_dtype": config.get("expert_dtype")}
        return defaults | found if isinstance(found, dict) else found
    for name, method in _SETTINGS_FILES.items():
        if found := files.read_json(name):
            return {"quant_method": method} | found
    return None
