"""Writes tests/worker/quantized/ and quantized_experts/: tiny random models, packed by each format's own library.

    python -m tests.support.write_quantized_samples LIBRARY

Beside each checkpoint goes logprobs.npy: what transformers gives after each of SAMPLE_TOKENS, for the weights as that
library expands them. The libraries are no dependencies of Octavo: install one with `pip install --no-deps --target`,
and put it on PYTHONPATH. The samples came from auto-gptq 0.7.1, gptqmodel 7.7.0, autoawq 0.2.9, transformers
5.27.1, nvidia-modelopt 0.49.0 and compressed-tensors 0.21.0, and from compressed-tensors 0.12.2 for act-order by group,
which later releases do not write. auto-gptq installs a `tests` package, which hides ours: delete it.
"""

import contextlib
import importlib
import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from tests.support.sample_models import Sample


def import_without_packages(name):
    """The packages' own __init__ files import models that today's transformers no longer has."""
    top, *parts = name.split(".")
    folder = Path(sys.modules[top].__path__[0] if top in sys.modules else importlib.util.find_spec(top).origin)
    folder = folder if folder.is_dir() else folder.parent
    for depth in range(len(parts)):
        package = sys.modules.setdefault(".".join([top, *parts[:depth]]), types.ModuleType(top))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def round_in_groups(linear, bits, size, shuffled=False, zero_at=None):
    """Puts the weights on a grid, and returns its scales, zeros and each input's group."""
    weight = linear.weight
    top = 2**bits - 1
    order = torch.randperm(weight.shape[1]) if shuffled else torch.arange(weight.shape[1])
    groups = order // size if size > 0 else order * 0
    low, high = torch.stack([torch.stack(weight[:, groups == g].aminmax(dim=1)) for g in groups.unique()], dim=2)
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round()
    if zero_at:
        zeros[zero_at] = 0
    weight.copy_(((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top) - zeros[:, groups])
    weight.mul_(scales[:, groups])
    return scales, zeros, groups.int()


def gptq_tensors(layer):
    return {key: getattr(layer, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}


def auto_gptq():
    library = import_without_packages("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for name, family, bits, size, act_order in [
        ("gptq-4", "qwen2", 4, 32, False),
        ("gptq-4-act-order", "qwen2", 4, 32, True),
        ("gptq-8", "qwen2", 8, -1, False),
        ("gptq-qwen3-moe", "qwen3_moe", 4, 32, False),
        ("gptq-act-order-mixtral", "mixtral", 4, 32, True),
    ]:
        sample = Sample.random(family)
        packed = {}
        for key, linear in sample.linears().items():
            layer = library.QuantLinear(bits, size, linear.in_features, linear.out_features, bias=False)
            layer.pack(linear, *round_in_groups(linear, bits=bits, size=size, shuffled=act_order))
            packed[key] = gptq_tensors(layer)
            if sample.has_experts:  # as published; the dense samples keep float32 scales, which must load too
                packed[key]["scales"] = layer.scales.half()
            layer.bias = None
            layer.scales = layer.scales.float()
            linear.weight.copy_(layer(torch.eye(linear.in_features)).T)
        settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": act_order}
        sample.write(name, packed=packed, settings=settings)


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dynamic = {r"+:.*v_proj": {"bits": 8}, r"-:.*up_proj": {}}
    for name, bits, options in [
        ("gptq-8-act-order-v2", 8, {"format": "gptq_v2", "desc_act": True}),
        ("gptq-mixed-with-head", 4, {"format": "gptq", "desc_act": False, "dynamic": dynamic, "lm_head": True}),
    ]:
        sample = Sample.random()
        packed = {}
        config = QuantizeConfig(bits=bits, group_size=32, sym=False, **options)
        for key, linear in sample.linears(head=config.lm_head).items():
            if config.dynamic_get(key) is False:
                continue
            width = config.dynamic_get(key, "bits", bits)
            layer = TorchLinear(width, 32, False, config.desc_act, *linear.weight.T.shape, linear.bias is not None)
            grid = round_in_groups(linear, bits=width, size=32, shuffled=config.desc_act, zero_at=(3, 0))
            layer.pack_original(linear, *grid)
            layer.post_init()
            scales = layer.scales
            layer.scales = scales.float()
            linear.weight.copy_(layer.dequantize_weight().T)
            if options["format"] == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=width, group_size=32))
            packed[key] = gptq_tensors(layer) | {"scales": scales}
        sample.write(name, packed=packed, settings=config.to_dict() | {"meta": {}})


def autoawq():
    library = import_without_packages("awq.modules.linear.gemm")
    for name, family, options in [
        ("awq", "qwen2", {}),
        ("awq-qwen2-moe", "qwen2_moe", {"modules_to_not_convert": ["mlp.gate", "shared_expert_gate"]}),
    ]:
        sample = Sample.random(family)
        packed = {}
        for key, linear in sample.linears().items():
            scales, zeros, _ = round_in_groups(linear, bits=4, size=32)
            layer = library.WQLinear_GEMM.from_linear(linear, w_bit=4, group_size=32, scales=scales.T, zeros=zeros.T)
            packed[key] = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}
            linear.weight.copy_(library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T)
        settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
        sample.write(name, packed=packed, settings=settings | options)


def _scales_and_zeros(linear):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rows, columns = linear.weight_scale.reshape(len(linear.weight_scale), -1).shape
    weight = linear.weight
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.copy_(torch.randperm(weight.shape[1]) // (weight.shape[1] // columns))
        weight = weight[:, linear.weight_g_idx.argsort()]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    options = {}
    if hasattr(linear, "weight_global_scale"):
        options["global_scale"] = linear.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
    settings = linear.quantization_scheme.weights
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, **options)
    linear.weight_scale.copy_(scales.bfloat16().reshape_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zeros.reshape_as(linear.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).fill_(1)


def _as_published(field, tensor):
    return tensor.bfloat16() if tensor.dtype == torch.float32 and "global" not in field else tensor.clone()


def _fp4_in_float32():
    """Or the library would round the products of its two scales to bfloat16."""
    if importlib.import_module("compressed_tensors").__version__.startswith("0.12"):
        return contextlib.nullcontext()
    library = importlib.import_module("compressed_tensors.compressors.nvfp4.base")
    return patch.object(library, "unpack_fp4_from_uint8", partial(library.unpack_fp4_from_uint8, dtype=torch.float32))


def _write_compressed(name, family, preset, changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    sample = Sample.random(family, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme(preset, targets=["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", *sample.routers()])
    apply_quantization_config(sample.modules, config)
    for linear in sample.linears().values():
        _scales_and_zeros(linear)
    compressor = ModelCompressor.from_pretrained_model(sample.modules)
    compressor.compress_model(sample.modules)
    packed = {
        key: {field: _as_published(field, tensor) for field, tensor in linear.state_dict().items()}
        for key, linear in sample.linears().items()
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text("{}")
        compressor.update_config(folder)
        settings = json.loads(path.read_text())["quantization_config"]

    with _fp4_in_float32():
        compressor.decompress_model(sample.modules)
    plain = Sample.random(family, dtype=torch.bfloat16)  # with no rounding of activations
    for key, linear in sample.linears().items():
        plain.modules.get_submodule(key).weight.copy_(linear.weight)
    plain.write(f"compressed-{name}", packed=packed, settings=settings)


def compressed_tensors():
    grouped = {"group_size": 32}
    blocked = {"block_structure": [16, 32]}
    samples = [
        ("w4a16", "qwen2", "W4A16", grouped),
        ("w4a16-asymmetric", "qwen2", "W4A16_ASYM", grouped),
        ("w8a16", "qwen2", "W8A16", {"strategy": "channel", "group_size": None}),
        ("w8a8", "qwen2", "W8A8", {}),
        ("fp8", "qwen2", "FP8", {}),
        ("fp8-block", "qwen2", "FP8_BLOCK", blocked),
        ("nvfp4", "qwen2", "NVFP4", {}),
        ("mxfp4", "qwen2", "MXFP4A16", {}),
        ("w4a16-qwen3-moe", "qwen3_moe", "W4A16", grouped),
        ("fp8-block-qwen3-moe", "qwen3_moe", "FP8_BLOCK", blocked),
        ("w8a8-mixtral", "mixtral", "W8A8", {}),
        ("fp8-granite-moe", "granitemoe", "FP8_DYNAMIC", {}),
    ]
    if importlib.import_module("compressed_tensors").__version__.startswith("0.12"):
        samples = [("w4a16-act-order", "qwen2", "W4A16", grouped | {"actorder": "group"})]
    for name, family, preset, changes in samples:
        _write_compressed(name, family=family, preset=preset, changes=changes)


def finegrained_fp8():
    """transformers' own quantizer for `fp8`."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, family, block in [("fp8-tensor", "qwen2", None), ("fp8-block-qwen3-moe", "qwen3_moe", (16, 32))]:
        sample = Sample.random(family, dtype=torch.bfloat16)
        quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
        quantizer.quantization_config.weight_block_size = block
        packed = {}
        for key, linear in sample.linears().items():
            codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": linear.weight}).values()
            packed[key] = {"weight": codes, "weight_scale_inv": scales}
            linear.weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(codes, scales, output_dtype=torch.float32))
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
        sample.write(name, packed=packed, settings=settings)


def _modelopt_tensors(linear, algorithm):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if algorithm == "FP8":
        quantized, scale = FP8QTensor.quantize(linear.weight)
        stored = {"weight_scale": scale}
        expanded = quantized.dequantize(torch.float32, scale=scale)
    else:
        quantized, scales, tensor_scale = NVFP4QTensor.quantize(linear.weight, block_size=16)
        stored = {"weight_scale": scales, "weight_scale_2": tensor_scale}
        expanded = quantized.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    linear.weight.copy_(expanded)
    return stored | {"weight": quantized._quantized_data, "input_scale": torch.tensor(1.0)}


def modelopt():
    for name, family, algorithm in [("fp8", "qwen2", "FP8"), ("mixed-qwen3-moe", "qwen3_moe", "MIXED_PRECISION")]:
        sample = Sample.random(family, dtype=torch.bfloat16)
        linears = sample.linears(head=sample.has_experts)
        algorithms = {key: "FP8" if algorithm == "FP8" or "self_attn" in key else "NVFP4" for key in linears}
        packed = {key: _modelopt_tensors(linear, algorithms[key]) for key, linear in linears.items()}
        settings = {"quant_method": "modelopt", "quant_algo": algorithm}
        if algorithm == "MIXED_PRECISION":
            settings["quantized_layers"] = {key: {"quant_algo": each} for key, each in algorithms.items()}
        sample.write(f"modelopt-{name}", packed=packed, settings=settings)


def mxfp4():
    """Random codes, as transformers expands them: its packing needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sample = Sample.random("gpt_oss", dtype=torch.bfloat16)
    expanded = sample.modules.state_dict()
    tensors = {key: value.bfloat16() for key, value in expanded.items()}
    for key in [key for key in expanded if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        exponents = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": exponents}
        expanded[key] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    sample.save("mxfp4-gpt-oss", tensors=tensors, expanded=expanded, settings={"quant_method": "mxfp4"})


WRITERS = (auto_gptq, gptqmodel, autoawq, compressed_tensors, finegrained_fp8, modelopt, mxfp4)

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        {writer.__name__: writer for writer in WRITERS}[sys.argv[1]]()
