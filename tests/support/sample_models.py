"""The random models that write_quantized_samples.py packs, and the files that it writes for each."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import SAMPLE_TOKENS, SAMPLES

_ATTENTION = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_SHARED = _ATTENTION | {"vocab_size": 32, "max_position_embeddings": 4096, "bos_token_id": 1, "eos_token_id": 2}
_WINDOW = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
_ROUTED = {"num_hidden_layers": 2, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 4, "moe_intermediate_size": 96, "intermediate_size": 160}
_EXPERTS = _ROUTED | {"num_local_experts": 4, "intermediate_size": 96}
_MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
# An MLP of 96 is three groups of 32, which two ranks cannot share equally.
SHAPES = {
    "qwen2": _WINDOW | {"num_hidden_layers": 1, "intermediate_size": 96},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 128, "norm_topk_prob": False},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.1, "max_position_embeddings": 131072},
    "granitemoe": _EXPERTS | _MULTIPLIERS | {"tie_word_embeddings": True},
}
# With these, SAMPLE_TOKENS reach every expert of every layer.
_SEEDS = {"qwen2_moe": 17, "qwen3_moe": 24, "mixtral": 20, "granitemoe": 1, "gpt_oss": 1}
_ROUTERS = (".gate", ".shared_expert_gate", ".router.layer")
# Rounding must not be able to change which experts a token takes.
_LEAST_ROUTING_MARGIN = 1e-3


def _random_model(family: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """In float32, with values that `dtype` holds exactly."""
    torch.manual_seed(_SEEDS.get(family, 0))
    config = transformers.AutoConfig.for_model(family, **_SHARED | SHAPES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # biases start as 0 and norms as 1, which would hide a slip
        is_norm = parameter.dim() == 1 and name.endswith("weight")
        parameter.normal_(mean=float(is_norm), std=0.15)
        parameter.copy_(parameter.to(dtype))
    return model


def _as_published(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """In memory transformers stacks the experts. It saves them as published checkpoints have them."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(Path(folder) / "model.safetensors")


def _as_modules(tensors: dict[str, torch.Tensor]) -> torch.nn.Module:
    """A tree of modules with these tensors under these names, and a Linear for each matrix, as the libraries need.

    Granite's stack of experts becomes one tall matrix, as it does in llm-compressor.
    """
    root = torch.nn.Module()
    for key, tensor in sorted(tensors.items()):
        *parents, name, field = key.split(".")
        parent = root
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        if not hasattr(parent, name):
            matrix = tensors[key.removesuffix(field) + "weight"]
            parent.add_module(name, _empty_module(name, weight=matrix))
        flat = tensor.flatten(end_dim=1) if tensor.dim() == 3 else tensor
        setattr(getattr(parent, name), field, torch.nn.Parameter(flat.clone(), requires_grad=False))
    return root


def _empty_module(name: str, weight: torch.Tensor) -> torch.nn.Module:
    if weight.dim() == 1 or name == "embed_tokens":
        return torch.nn.Module()
    return torch.nn.Linear(weight.shape[-1], weight.shape[:-1].numel(), bias=False, device="meta")


def _check_routing(router_logits: tuple[torch.Tensor, ...], top_k: int) -> None:
    for logits in router_logits:
        best = logits.topk(top_k + 1)
        assert (best.values[:, -2] - best.values[:, -1]).min() > _LEAST_ROUTING_MARGIN, "two experts nearly tie"
        assert len(best.indices[:, :top_k].unique()) == logits.shape[1], "SAMPLE_TOKENS leave an expert unused"


@dataclass
class Sample:
    config: transformers.PretrainedConfig
    dtype: torch.dtype
    modules: torch.nn.Module  # named as in the checkpoint
    shapes: dict[str, torch.Size]  # of the checkpoint's tensors, before packing

    @classmethod
    def random(cls, family: str = "qwen2", dtype: torch.dtype = torch.float16) -> "Sample":
        model = _random_model(family, dtype)
        tensors = _as_published(model)
        modules = model if family in ("qwen2", "gpt_oss") else _as_modules(tensors)
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        return cls(config=model.config, dtype=dtype, modules=modules, shapes=shapes)

    @property
    def has_experts(self) -> bool:
        return hasattr(self.config, "num_experts_per_tok")

    def routers(self) -> list[str]:
        return [name for name, _ in self.modules.named_modules() if name.endswith(_ROUTERS)]

    def linears(self, head: bool = False) -> dict[str, torch.nn.Linear]:
        """The layers to pack. Routers stay dense."""
        dense = self.routers() if head else [*self.routers(), "lm_head"]
        modules = self.modules.named_modules()
        return {name: module for name, module in modules if isinstance(module, torch.nn.Linear) and name not in dense}

    def write(self, name: str, packed: dict[str, dict[str, torch.Tensor]], settings: dict) -> None:
        """`packed` holds each quantized layer's tensors, and by now the modules hold what those expand to."""
        expanded = {key: value.reshape(self.shapes[key]) for key, value in self.modules.state_dict().items()}
        tensors = {key: value.to(self.dtype) for key, value in expanded.items()}
        for layer, stored in packed.items():
            shape = tensors.pop(f"{layer}.weight").shape
            for key, value in stored.items():
                restacked = value.unflatten(0, shape[:2]) if len(shape) == 3 else value
                tensors[f"{layer}.{key}"] = restacked.contiguous()
        self.save(name, tensors=tensors, expanded=expanded, settings=settings)

    def save(self, name: str, tensors: dict, expanded: dict, settings: dict) -> None:
        folder = (SAMPLES.with_name("quantized_experts") if self.has_experts else SAMPLES) / name
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        config = self.config.to_diff_dict()
        config.pop("architectures", None)
        config.pop("dtype", None)
        if self.config.model_type == "qwen3_moe":  # as published; transformers 5 writes Mixtral's name for it
            config["num_experts"] = config.pop("num_local_experts")
        config |= {"dtype": str(self.dtype).removeprefix("torch."), "quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config) + "\n")
        np.save(folder / "logprobs.npy", self._logprobs(expanded).numpy())

    def _logprobs(self, expanded: dict[str, torch.Tensor]) -> torch.Tensor:
        """After each of SAMPLE_TOKENS. transformers reads the weights from a file, and so itself maps their names."""
        with tempfile.TemporaryDirectory() as folder:
            self.config.save_pretrained(folder)
            save_file({key: value.contiguous() for key, value in expanded.items()}, Path(folder) / "model.safetensors")
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
        assert not any(report.values()), report
        options = {"output_router_logits": True} if self.has_experts else {}
        output = model(torch.tensor([SAMPLE_TOKENS]), **options)
        if self.has_experts:
            _check_routing(output.router_logits, top_k=self.config.num_experts_per_tok)
        return output.logits[0].log_softmax(-1)
