"""transformers has no MTP heads, so this reference wires one of its layers as one."""

import copy
import re

import safetensors.torch
import torch

from tests.support.pictures import save_vision_model
from tests.support.tiny_models import random_model, save_model


def _has_attention(layer):
    return hasattr(layer, "self_attn") and not hasattr(layer.self_attn, "forget_gate")


def _on_one_stream(layer, x, given):
    """A layer of a model with hyper-connections, without them."""
    options = {name: value for name, value in given.items() if name != "input_ids"}
    x = x + layer.self_attn(hidden_states=layer.input_layernorm(x), **options)[0]
    return x + layer.mlp(layer.post_attention_layernorm(x))


class Reference:
    """Saves a model whose head is a copy of its last layer with attention, with parts of its own."""

    def __init__(self, folder, family, has_images=False, **changes):
        changes |= {"mlp_only_layers": []} if family == "qwen3_next" else {}
        self.folder = str(folder)
        if has_images:
            self.model = save_vision_model(folder, family, **changes)
        else:
            save_model(folder, family, **changes)
            self.model = random_model(family, **changes)
        self.body = body = getattr(self.model.model, "language_model", self.model.model)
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
        self.copied = max(index for index, each in enumerate(body.layers) if _has_attention(each))
        last = f"layers.{self.copied}."
        head = {f"{layer}.{name.partition(last)[2]}": each.clone() for name, each in stored.items() if last in name}
        head = {name: each for name, each in head.items() if not re.search(r"\.hc_|_hc\.", name)}  # it has one stream
        parts = [*(norm.weight.data for norm in self.norms), self.projection]
        head |= {f"{name}.weight": each for name, each in zip(names, parts, strict=True)}
        safetensors.torch.save_file(stored | head, folder / "model.safetensors")

    @torch.no_grad()
    def draft(self, tokens, count):
        body = self.body
        embedding_norm, hidden_norm, norm = self.norms
        layer, given = body.layers[self.copied], {}
        hook = layer.register_forward_pre_hook(lambda _, __, fields: given.update(fields), with_kwargs=True)
        hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        drafted = []
        for _ in range(count):
            following = torch.tensor([tokens[1:] + drafted])
            body(following, use_cache=False)  # for the mask and the rotation of that length
            joined = torch.cat([embedding_norm(body.embed_tokens(following)), hidden_norm(hidden)], dim=-1)
            x = joined @ self.projection.T
            output = _on_one_stream(layer, x, given) if hasattr(layer, "attn_hc") else layer(x, **given)
            output = norm(output[0] if isinstance(output, tuple) else output)[:, -1:]  # GLM-5's adds its selection
            drafted.append(int(self.model.lm_head(output).argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        hook.remove()
        return drafted
