"""Text models within checkpoints that also take images, and Gemma 3's two ropes, as published files spell them."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.kernels.cpu.backend import CpuKernels
from octavo_worker.kernels.interface import Heads
from octavo_worker.models.registry import read_config
from octavo_worker.settings import WorkerSettings
from tests.support.in_process import generate, load
from tests.support.shapes.basic import LLAMA
from tests.support.tiny_models import NESTED, SHAPES, random_model

SIZES = LLAMA | {"vocab_size": 99}


def config_of(folder, fields, **flags):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(ModelFiles.of_model(WorkerSettings(model=str(folder), **flags)))


def first_logprobs(folder):
    worker = load(folder, kv_cache_memory_bytes="4M", max_model_len=64, cpu_threads=1)
    ((output,),) = generate(worker, [([3, 4, 5], 1, Sampling(logprobs=5))])
    return output.logprobs


@pytest.mark.parametrize("family", NESTED)
def test_vision_tensors_are_neither_read_nor_warned_of(tmp_path, family, caplog):
    random_model(family).save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING):
        assert first_logprobs(tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("octavo")]


@pytest.mark.parametrize("width", [45, 36, 72], ids=["neither square", "square up", "square down"])
def test_fused_experts_are_read_either_way_round(tmp_path, width):
    model = random_model("qwen3_vl_moe", moe_intermediate_size=width)
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    assert load_file(tmp_path / "model.safetensors").keys() == tensors.keys()
    with torch.no_grad():
        expected = model(torch.tensor([[3, 4, 5]])).logits[0, -1].log_softmax(-1).topk(5).values.tolist()
    for _ in range(2):
        save_file(tensors, tmp_path / "model.safetensors")
        assert first_logprobs(tmp_path).top_logprobs == pytest.approx(expected, abs=1e-3)
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}


def test_an_older_config_has_the_text_models_fields_at_the_top(tmp_path):
    rope = {"rope_theta": 777.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}}
    config = config_of(tmp_path, SIZES | rope | {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 8}})
    found = config.rope_parameters
    assert (config.hidden_size, found.rope_type, found.rope_theta) == (72, "default", 777)


def test_the_top_of_the_config_speaks_for_the_whole_checkpoint(tmp_path):
    top = {"torch_dtype": "float16", "tie_word_embeddings": True, "quantization_config": {"quant_method": "awq"}}
    config = config_of(tmp_path, top | {"model_type": "qwen3_vl", "text_config": SIZES | {"dtype": "float32"}})
    assert (config.dtype, config.tie_word_embeddings, config.quantization_config.bits) == ("float16", True, 4)


@pytest.mark.parametrize("overrides", [{"rms_norm_eps": 0.5}, {"text_config": {"rms_norm_eps": 0.5}}])
def test_overrides_reach_the_text_model(tmp_path, overrides):
    fields = {"model_type": "mistral3", "text_config": SIZES}
    assert config_of(tmp_path, fields, hf_overrides=overrides).rms_norm_eps == 0.5


@pytest.mark.parametrize(
    ("family", "text", "words"),
    [
        ("mistral3", SIZES | {"model_type": "mistral4"}, "text_config.model_type is 'mistral4'"),
        (
            "mistral3",
            SIZES | {"model_type": "ministral3", "rope_parameters": {"rope_theta": 9}},
            "llama_4_scaling_beta",
        ),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        ("gemma4", {"per_layer_config": {"05": {"sliding_window": 9}}}, "per_layer_config.05.sliding_window is 9"),
        ("gemma4", {"num_kv_shared_layers": 28}, "num_kv_shared_layers leaves layer 5 no earlier layer"),
        ("gemma4", {"enable_moe_block": True, "num_experts": 4}, "enable_moe_block needs"),
        ("mistral3", [], "text_config is"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_parameters must hold"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, text, words):
    with pytest.raises(StartupError, match=words):
        config_of(tmp_path, {"model_type": family, "text_config": text})


GEMMA_ROPES = {
    "transformers 4": {
        "rope_theta": 900,
        "rope_local_base_freq": 40,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    },
    "transformers 5": {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 900},
            "sliding_attention": {"rope_type": "default", "rope_theta": 40},
        }
    },
}


@pytest.mark.parametrize("spelling", GEMMA_ROPES)
@pytest.mark.parametrize(("flags", "factor"), [({}, 8), ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, 2)])
def test_gemmas_scaling_is_for_its_global_layers_alone(tmp_path, spelling, flags, factor):
    config = config_of(tmp_path, {"model_type": "gemma3", "text_config": GEMMA_ROPES[spelling]}, **flags)
    assert [config.window(index) for index in (4, 5, 6)] == [4096, 0, 4096]
    assert (config.local_rope.rope_type, config.local_rope.rope_theta) == ("default", 40)
    assert (config.rope_parameters.factor, config.rope_parameters.rope_theta) == (factor, 900)
    assert config.context_length == 131072


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 8.5), ("float32", 72**0.5)])
def test_gemmas_embedding_scale_is_rounded_to_the_models_type(tmp_path, dtype, scale, monkeypatch):
    random_model("gemma3_text").save_pretrained(tmp_path)
    factors = []
    monkeypatch.setattr(CpuKernels, "scale", lambda _, x, factor: factors.append(factor))
    load(tmp_path, dtype=dtype, max_model_len=64, kv_cache_memory_bytes="4M", cpu_threads=1)
    assert factors[0] == pytest.approx(scale, rel=1e-7)


def test_mistral_3_may_hold_a_ministral(tmp_path):
    text = SIZES | SHAPES["ministral3"] | {"model_type": "ministral3"}
    config = config_of(tmp_path, {"model_type": "mistral3", "text_config": text})
    assert (config.growth.llama_4_scaling_beta, config.window(0)) == (0.3, 0)


@pytest.mark.parametrize(("same_projection", "heads"), [(True, 2), (False, 4)])
def test_gemma_4s_global_heads_as_published_configs_spell_them(tmp_path, same_projection, heads):
    text = {"global_head_dim": 384, "num_global_key_value_heads": 2, "attention_k_eq_v": same_projection}
    config = config_of(tmp_path, {"model_type": "gemma4", "text_config": text})
    assert [config.layer_heads(index) for index in (4, 5)] == [Heads(8, 4, 256), Heads(8, heads, 384)]
    assert (config.rope_parameters.rope_type, config.rope_parameters.rope_theta) == ("proportional", 1e6)
