"""Layers of one model may differ in their attention."""

from safetensors.torch import load_file, save_file

from octavo_worker.models import registry
from octavo_worker.models.llama import Llama
from tests.support import probes
from tests.support.shapes.basic import LLAMA
from tests.support.tiny_models import save_model

GROUP = LLAMA["num_attention_heads"] // LLAMA["num_key_value_heads"]
BUILT = []


class UnevenLlama(Llama):
    """A stand-in family, whose second layer has a KV head for each query head."""

    def block(self, builder, index):
        shape = self.model_copy(update={"num_key_value_heads": None}) if index == 1 else self
        return Llama.block(shape, builder, index)

    def build(self, builder):
        BUILT.append(super().build(builder))
        return BUILT[-1]


def test_layers_with_other_heads_get_their_own_cache_and_tiles(tmp_path, monkeypatch):
    request = {"prompt": list(range(3, 103)), "new_tokens": 3, "allowed": [], "every_way": True, "flags": {}}
    expected = probes.traces(save_model(tmp_path), **request)["alone"]

    # Repeating a KV head for each of its query heads changes nothing in the arithmetic.
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in (f"model.layers.1.self_attn.{part}_proj.{kind}" for part in "kv" for kind in ("weight", "bias")):
        heads = tensors[name].unflatten(0, (-1, LLAMA["head_dim"]))
        tensors[name] = heads.repeat_interleave(GROUP, dim=0).flatten(0, 1)
    save_file(tensors, tmp_path / "model.safetensors")
    monkeypatch.setattr(registry, "FAMILIES", (UnevenLlama,))

    found = probes.traces(tmp_path, **request)
    assert len(BUILT[-1].tile_sizes) == 2
    assert found["alone"] == found["batched"] == found["chunked"] == expected
