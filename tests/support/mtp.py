"""transformers has no MTP heads, so this reference wires one of its layers as one."""

import copy

import safetensors.torch
import torch

from tests.support.tiny_models import random_model, save_model


class Reference:
    """Saves a model whose head is a copy of its last layer with attention, with parts of its own."""

    def __init__(self, folder, family, **changes):
        changes |= {"mlp_only_layers": []} if family == "qwen3_next" else {}
        self.folder = save_model(folder, family, **changes)
        self.model = random_model(family, **changes)
        body = self.model.model
        count, size = len(body.layers), body.config.hidden_size
        self.norms = [copy.deepcopy(body.norm) for _ in range(3)]
        for norm in self.norms:
            norm.weight.data.normal_(0.7, 0.3)
        self.projection = torch.randn(size, 2 * size) * 0.15
        if family.startswith("qwen"):
            layer = "mtp.layers.0"
            names = [f"mtp.{part}" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
        else:
            layer = f"model.layers.{count}"
            names = [f"{layer}.{part}" for part in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        self.copied = max(index for index, each in enumerate(body.layers) if hasattr(each, "self_attn"))
        last = f"layers.{self.copied}."
        head = {f"{layer}.{name.partition(last)[2]}": each.clone() for name, each in stored.items() if last in name}
        parts = [*(norm.weight.data for norm in self.norms), self.projection]
        head |= {f"{name}.weight": each for name, each in zip(names, parts, strict=True)}
        safetensors.torch.save_file(stored | head, folder / "model.safetensors")

    @torch.no_grad()
    def draft(self, tokens, count):
        body = self.model.model
        embedding_norm, hidden_norm, norm = self.norms
        layer, given = body.layers[self.copied], {}
        hook = layer.register_forward_pre_hook(lambda _, __, fields: given.update(fields), with_kwargs=True)
        hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        drafted = []
        for _ in range(count):
            following = torch.tensor([tokens[1:] + drafted])
            body(following, use_cache=False)  # for the mask and the rotation of that length
            joined = torch.cat([embedding_norm(body.embed_tokens(following)), hidden_norm(hidden)], dim=-1)
            output = layer(joined @ self.projection.T, **given)
            output = norm(output[0] if isinstance(output, tuple) else output)[:, -1:]  # GLM-5's adds its selection
            drafted.append(int(self.model.lm_head(output).argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        hook.remove()
        return drafted
