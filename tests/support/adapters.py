"""Random LoRA adapters, written by PEFT."""

import copy

import torch

_PROJECTIONS = r".*\.(\w+_proj(_\w+)?|c_attn|c_fc|per_layer_input_gate)"


@torch.no_grad()
def save_adapter(model, folder, seed=0, size=0.1, **options):
    """Returns the model with the adapter merged into it."""
    import peft  # here, so that gpu-check tests images without it

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": _PROJECTIONS} | options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:  # half of them start as 0
            parameter.normal_(std=size)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
