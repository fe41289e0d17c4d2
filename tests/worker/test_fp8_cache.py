"""`--kv-cache-dtype fp8`."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.interface import PAGE, Heads
from tests.support import probes
from tests.support.kernels import is_triton
from tests.support.paged_attention import PagedAttention
from tests.support.tiny_models import save_model

FP8 = torch.float8_e4m3fn
SCALES = {"k": [0.011, 0.4], "v": [0.3, 0.002]}  # by layer; the smallest saturate
PROMPT = list(range(3, 43))


@pytest.fixture(params=["with FP8", "without"])
def on_chip(request, kernels, monkeypatch):
    if request.param == "without":
        if not is_triton(kernels):
            pytest.skip("only GPUs differ")
        monkeypatch.setattr(kernels, "_chip", kernels._chip._replace(capability=80))
    return kernels


def test_every_value_is_rounded_as_torch_does_and_read_back(on_chip):
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    wanted = torch.cat([exact, ties, ties * 1.002, ties * 0.998, torch.tensor([449.0, 500, 6e4, 1e-6, 0, 0, 0])])
    wanted = torch.cat([wanted, -wanted]).to(on_chip.dtype).view(8, 128)
    paged = PagedAttention(on_chip, Heads(1, 1, 128), FP8, lengths=[1] * 8, rotated=False)
    for sequence, values in zip(paged.sequences, wanted, strict=True):
        sequence[0, 256:] = values
    # With one key, attention gives its value.
    found = torch.cat(paged.step([(row, 0, 1) for row in range(8)]))
    assert torch.equal(found.cpu(), wanted.float().clamp(-448, 448).to(FP8).to(on_chip.dtype))


def test_attention_with_scales(on_chip):
    scales = {"key_scale": 0.03, "value_scale": 1.7}
    paged = PagedAttention(on_chip, Heads(6, 2, 24), FP8, lengths=[PAGE + 5], rotated=False, **scales)
    (result,) = paged.step([(0, 0, PAGE + 5)])
    paged.check(result, 0, 0, PAGE + 5)


def add_scales(folder, name, scales=SCALES):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for part, by_layer in scales.items():
        for index, scale in enumerate(by_layer):
            tensors[f"model.layers.{index}.self_attn.{name.format(part=part)}"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, layer, *arguments, **options):
        def rounded(x, scale):
            return (x / scale).clamp(-448, 448).to(FP8).float() * scale

        keys, values = rounded(keys, SCALES["k"][layer]), rounded(values, SCALES["v"][layer])
        return super().update(keys, values, layer, *arguments, **options)


@pytest.mark.parametrize("name", ["{part}_scale", "{part}_proj.{part}_scale"], ids=["compressed-tensors", "modelopt"])
def test_the_checkpoints_scales_are_used_and_the_rule_holds(tmp_path, name):
    model = save_model(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    add_scales(tmp_path, name)
    found = probes.traces(model, PROMPT, new_tokens=4, allowed=[], every_way=True, flags={"kv_cache_dtype": "fp8"})
    assert found["alone"] == found["batched"] == found["chunked"]
    assert found["cached"]["logprobs"] == found["alone"]["logprobs"][-4:]
    with torch.no_grad():
        logits = reference(torch.tensor([found["alone"]["tokens"][:-1]]), cache=RoundingCache()).logits
    # Typically, since a number on the edge between two of FP8's may round the other way.
    assert np.median(np.abs(found["alone"]["logprobs"] - logits[0].log_softmax(-1).numpy())) < 1e-4


def test_it_doubles_the_pool_and_sets_the_replica_apart(tmp_path):
    model = save_model(tmp_path)
    plain, fp8 = (
        probes.load(model, dtype="bfloat16", cpu_bfloat16=False, kv_cache_dtype=name)[1]
        for name in ("auto", "fp8_e4m3")
    )
    assert fp8.capacity.num_blocks // 2 == plain.capacity.num_blocks
    assert (plain.dtype, fp8.dtype) == ("bfloat16", "bfloat16, with an FP8 cache")


@pytest.mark.parametrize(("scale", "found"), [(0.0, "0.0"), (float("nan"), "nan"), ([1.0, 2.0], "2 numbers")])
def test_a_scale_that_cannot_be_used_is_refused_only_where_it_matters(tmp_path, scale, found):
    model = save_model(tmp_path)
    add_scales(tmp_path, "{part}_scale", {"k": [scale]})
    probes.load(model)
    with pytest.raises(StartupError, match=f"layers.0.self_attn.k_scale is {found}"):
        probes.load(model, kv_cache_dtype="fp8")


@pytest.mark.parametrize(("family", "part"), [("glm_moe_dsa", "k"), ("deepseek_v4", "k"), ("qwen4_text", "v")])
def test_sparse_attention_refuses_a_scale_other_than_1(tmp_path, family, part):
    model = save_model(tmp_path, family)
    flags = {"kv_cache_dtype": "fp8", "max_model_len": 128}
    add_scales(tmp_path, "{part}_scale", {part: [1.0] * 4})
    probes.load(model, **flags)
    add_scales(tmp_path, "{part}_scale", {part: [0.5] * 4})
    with pytest.raises(StartupError, match=f"self_attn has a {part}_scale of 0.5.*drop --kv-cache-dtype"):
        probes.load(model, **flags)
