"""A shape as a model of transformers."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.workload import Workload
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import RandomWeights
from octavo_worker.models.registry import read_config


@torch.no_grad()
def reference_model(workload: Workload) -> Any:
    """It has the random weights that a worker makes."""
    # cuDNN's attention builds a plan for each new length, which takes longer than the pass itself.
    torch.backends.cuda.enable_cudnn_sdp(False)
    files = ModelFiles.open(workload.model)
    config = AutoConfig.from_pretrained(files.folder)
    device = torch.device(workload.device)
    weights = RandomWeights(read_config(files), dtype=config.dtype, device=device)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, workload.dtype)).eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(weights.read(name.removeprefix("model."), *parameter.shape))
    return model


def compute_in_float32(model: Any) -> None:
    """Each part is widened only while it runs, since the whole model would take twice the memory."""
    stored = model.dtype

    def widen(part: torch.nn.Module, inputs: object) -> None:
        part.float()

    def narrow(part: torch.nn.Module, inputs: object, outputs: object) -> None:
        part.to(stored)

    for part in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        part.register_forward_pre_hook(widen)
        part.register_forward_hook(narrow)
