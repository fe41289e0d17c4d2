"""Writes tests/worker/quantized/: one tiny random model, packed by each format's own library.

    python -m tests.support.write_quantized_samples LIBRARY

Beside each checkpoint go the logprobs that transformers gives for the weights as that library expands them. The
libraries are no dependencies of Octavo: install one with `pip install --no-deps --target`, and put it on PYTHONPATH.
The samples came from auto-gptq 0.7.1, gptqmodel 7.7.0, autoawq 0.2.9 and compressed-tensors 0.21.0, and from
compressed-tensors 0.12.2 for act-order by group, which later releases do not write.
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support.tiny_models import SAMPLE_TOKENS, SAMPLES, random_model

SHAPE = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 4, "head_dim": 16}


def new_model(dtype=torch.float16):
    model = random_model("qwen2", **SHAPE)
    for parameter in model.parameters():  # and not the buffers, which hold the rotary frequencies
        parameter.copy_(parameter.to(dtype))
    return model


def linears(model, head=False):
    found = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    return {name: module for name, module in found.items() if head or name != "lm_head"}


def write(name, model, packed, settings, dtype=torch.float16):
    """`model` holds the expanded weights, and `packed` each quantized layer's tensors."""
    tensors = {key: value.to(dtype) for key, value in model.state_dict().items()}
    for layer, stored in packed.items():
        del tensors[f"{layer}.weight"]
        tensors |= {f"{layer}.{key}": value.contiguous() for key, value in stored.items()}
    (folder := SAMPLES / name).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"dtype": str(dtype).removeprefix("torch."), "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    logprobs = model(torch.tensor([SAMPLE_TOKENS])).logits[0, -1].log_softmax(-1)
    (folder / "logprobs.json").write_text(json.dumps([round(value, 6) for value in logprobs.tolist()]) + "\n")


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
    weight, top = linear.weight, 2**bits - 1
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
    for name, bits, size, act_order in [
        ("gptq-4", 4, 32, False),
        ("gptq-4-act-order", 4, 32, True),
        ("gptq-8", 8, -1, False),
    ]:
        model, packed = new_model(), {}
        for key, linear in linears(model).items():
            layer = library.QuantLinear(bits, size, linear.in_features, linear.out_features, False)
            layer.pack(linear, *round_in_groups(linear, bits, size, act_order))
            packed[key], layer.bias, layer.scales = gptq_tensors(layer), None, layer.scales.float()
            linear.weight.copy_(layer(torch.eye(linear.in_features)).T)
        write(name, model, packed, {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": act_order})


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dynamic = {r"+:.*v_proj": {"bits": 8}, r"-:.*up_proj": {}}
    for name, bits, options in [
        ("gptq-8-act-order-v2", 8, {"format": "gptq_v2", "desc_act": True}),
        ("gptq-mixed-with-head", 4, {"format": "gptq", "desc_act": False, "dynamic": dynamic, "lm_head": True}),
    ]:
        model, packed, config = new_model(), {}, QuantizeConfig(bits=bits, group_size=32, sym=False, **options)
        for key, linear in linears(model, config.lm_head).items():
            if config.dynamic_get(key) is False:
                continue
            width = config.dynamic_get(key, "bits", bits)
            layer = TorchLinear(width, 32, False, config.desc_act, *linear.weight.T.shape, linear.bias is not None)
            layer.pack_original(linear, *round_in_groups(linear, width, 32, config.desc_act, zero_at=(3, 0)))
            layer.post_init()
            scales, layer.scales = layer.scales, layer.scales.float()
            linear.weight.copy_(layer.dequantize_weight().T)
            if options["format"] == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=width, group_size=32))
            packed[key] = gptq_tensors(layer) | {"scales": scales}
        write(name, model, packed, config.to_dict() | {"meta": {}})


def autoawq():
    library, model, packed = import_without_packages("awq.modules.linear.gemm"), new_model(), {}
    for key, linear in linears(model).items():
        scales, zeros, _ = round_in_groups(linear, 4, 32)
        layer = library.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        packed[key] = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}
        linear.weight.copy_(library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    write("awq", model, packed, settings)


def _scales_and_zeros(linear):
    from compressed_tensors.quantization.utils import calculate_qparams

    (rows, columns), weight = linear.weight_scale.reshape(len(linear.weight_scale), -1).shape, linear.weight
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.copy_(torch.randperm(weight.shape[1]) // (weight.shape[1] // columns))
        weight = weight[:, linear.weight_g_idx.argsort()]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), linear.quantization_scheme.weights)
    linear.weight_scale.copy_(scales.bfloat16().reshape_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zeros.reshape_as(linear.weight_zero_point))
    if hasattr(linear, "input_scale"):
        linear.input_scale.fill_(1)


def compressed_tensors():
    import compressed_tensors as library
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    grouped = {"group_size": 32}
    samples = {
        "w4a16": ("W4A16", grouped),
        "w4a16-asymmetric": ("W4A16_ASYM", grouped),
        "w8a16": ("W8A16", {"strategy": "channel", "group_size": None}),
        "w8a8": ("W8A8", {}),
        "fp8": ("FP8", {}),
        "fp8-block": ("FP8_BLOCK", {"block_structure": [16, 32]}),
    }
    if library.__version__.startswith("0.12"):
        samples = {"w4a16-act-order": ("W4A16", grouped | {"actorder": "group"})}
    for name, (preset, changes) in samples.items():
        model, scheme = new_model(torch.bfloat16), preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = scheme.weights.model_copy(update=changes)
        apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
        for linear in linears(model).values():
            _scales_and_zeros(linear)
        compressor = library.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        packed = {
            key: {k: v.bfloat16() if v.dtype == torch.float32 else v.clone() for k, v in linear.state_dict().items()}
            for key, linear in linears(model).items()
        }
        (folder := SAMPLES / f"compressed-{name}").mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text("{}")
        compressor.update_config(str(folder))
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        compressor.decompress_model(model)
        plain = new_model(torch.bfloat16)  # with no rounding of activations
        for key, linear in linears(model).items():
            plain.get_submodule(key).weight.copy_(linear.weight)
        write(folder.name, plain, packed, settings, torch.bfloat16)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        {writer.__name__: writer for writer in (auto_gptq, gptqmodel, autoawq, compressed_tensors)}[sys.argv[1]]()
