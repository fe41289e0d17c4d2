"""Encoders and decoders that pool, against transformers, under the real scheduler."""

import json
import os
import random
from array import array

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ModelSource
from octavo_worker.models.registry import FAMILIES
from octavo_worker.startup.devices import Cpu, Cuda
from tests.support.in_process import load
from tests.support.pooling import reference_vector, save_body, save_modules
from tests.support.tiny_models import edit_config, random_model, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
ONE_LABEL = {"num_labels": 1}
DECODER = {"num_key_value_heads": 1, "head_dim": 16}
CASES = {
    "bert": ("BertModel", {}, "mean"),
    "bert reranker": ("BertForSequenceClassification", ONE_LABEL, None),
    "xlm-roberta": ("XLMRobertaForMaskedLM", {"type_vocab_size": 1}, "cls"),
    "xlm-roberta reranker": ("XLMRobertaForSequenceClassification", ONE_LABEL, None),
    "roberta": ("RobertaModel", {"hidden_act": "gelu_new"}, "mean"),
    "roberta reranker": ("RobertaForSequenceClassification", ONE_LABEL, None),
    "qwen3": ("Qwen3ForCausalLM", DECODER, "lasttoken"),
    "mistral by its mean": ("MistralModel", DECODER, "mean"),
}


def pool(scheduler, runner, prompts):
    """A vector's bytes for each (tokens, types)."""
    vectors = {}
    for index, (tokens, types) in enumerate(prompts):
        scheduler.add(Request(index, list(tokens), len(tokens), len(tokens) + 1, Sampling(), token_types=types))
    while scheduler.requests:
        result = runner.launch(scheduler.schedule()).wait()
        vectors |= result.vectors
        scheduler.update(result)
    return [vectors[index] for index in range(len(prompts))]


def check(folder, model, mode, lengths, has_types=False, tolerance=1e-4, **flags):
    limits = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "num_gpu_blocks_override": 99}
    runner, info = load(folder, **{"device": "cpu"} | limits | flags)
    draw = random.Random(0)
    opening = draw.choices(range(3, 200), k=max(lengths))
    prompts = [([*opening[: n - 1], n % 7 + 3], [int(at > n // 3) for at in range(n * has_types)]) for n in lengths]
    scheduler = Scheduler(info.capacity, prefix_caching=True)
    together = pool(scheduler, runner, prompts)
    for vector, (tokens, types) in zip(together, prompts, strict=True):
        expected = reference_vector(model, tokens, mode, types)
        torch.testing.assert_close(torch.tensor(array("f", vector)), expected, atol=tolerance, rtol=0)
    assert [pool(scheduler, runner, [prompt])[0] for prompt in prompts] == together
    assert bool(scheduler.cache.watch()) == (mode == "lasttoken")


def check_case(folder, case, lengths, **flags):
    architecture, changes, mode = CASES[case]
    model = save_body(folder, architecture, **changes)
    if mode:
        save_modules(folder, {"pooling_mode": mode})
    check(folder, model, mode, lengths, has_types=case == "bert reranker", **flags)


def test_every_encoder_has_a_case():
    tested = {architecture.replace("ForMaskedLM", "Model") for architecture, _, _ in CASES.values()}
    assert {family.architecture for family in FAMILIES if family.is_encoder} <= tested


@pytest.mark.parametrize("case", CASES)
def test_it_matches_transformers_alone_and_in_a_batch(tmp_path, case):
    check_case(tmp_path, case, lengths=[400, 1, 17, 129, 48, 49, 5])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("case", "longest"), [("bert", 270), ("bert reranker", 70)])
def test_it_matches_in_triton(tmp_path, case, longest):
    """A context of over 256 tokens is split."""
    flags = {"device": "cuda" if ON_GPU else "interpreter", "enforce_eager": not ON_GPU, "dtype": "float32"}
    check_case(tmp_path, case, lengths=[longest, 1, 17], **flags)


if ON_GPU:

    def test_it_is_close_in_triton_in_the_default_type(tmp_path):
        """transformers itself is off by 3e-3 in float16, and by 2e-2 in bfloat16."""
        check_case(tmp_path, "bert", lengths=[400, 1, 17, 129, 48, 49, 5], tolerance=1e-2, device="cuda")


@pytest.mark.parametrize(
    ("family", "stored", "pools", "expected"),
    [
        ("llama", torch.float32, True, "float16"),
        ("llama", torch.bfloat16, True, "bfloat16"),
        ("llama", torch.float32, False, "bfloat16"),
        ("gemma3_text", torch.float32, True, "bfloat16"),
    ],
)
def test_a_gpu_pools_float32_in_float16_unless_that_overflows(tmp_path, monkeypatch, family, stored, pools, expected):
    monkeypatch.setattr(Cpu, "default_dtype", Cuda.default_dtype)
    save_model(tmp_path, family, dtype=stored)
    if pools:
        save_modules(tmp_path, {"pooling_mode": "lasttoken"})
    _, info = load(tmp_path, device="cpu", cpu_bfloat16=False, max_model_len=64, kv_cache_memory_bytes="4M")
    assert info.dtype == expected


def test_norms_may_have_tensorflows_names(tmp_path):
    model = save_body(tmp_path, "BertForMaskedLM")
    save_modules(tmp_path, {"pooling_mode": "mean"})
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    check(tmp_path, model, "mean", lengths=[17])


def test_a_model_with_a_recurrent_state_pools(tmp_path):
    save_modules(save_model(tmp_path, "qwen3_next"), {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False})
    check(tmp_path, random_model("qwen3_next"), "lasttoken", lengths=[100, 1, 33], max_model_len=128)


def pooling_of(folder, files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ModelFiles.of_model(ModelSource(model=str(folder))).pooling


RERANKER = {"architectures": ["BertForSequenceClassification"]}
IDENTITY = "torch.nn.modules.linear.Identity"
SIGMOID = "torch.nn.modules.activation.Sigmoid"


@pytest.mark.parametrize(
    ("newest", "older", "oldest", "has_sigmoid"),
    [
        (SIGMOID, None, IDENTITY, True),
        (IDENTITY, SIGMOID, None, False),
        (None, SIGMOID, IDENTITY, True),
        (None, None, IDENTITY, False),
        (None, None, None, True),
    ],
)
def test_a_rerankers_newest_activation_counts(tmp_path, newest, older, oldest, has_sigmoid):
    config = {"sentence_transformers": {"activation_fn": older}, "sbert_ce_default_activation_function": oldest}
    files = {"config": RERANKER | config, "config_sentence_transformers": {"activation_fn": newest}}
    assert pooling_of(tmp_path, files).has_sigmoid == has_sigmoid


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config_sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, "activation is Tanh"),
        ({"modules": [{"type": "sentence_transformers.models.Dense", "path": "1_Dense"}]}, "a Dense module"),
    ],
)
def test_what_a_reranker_may_not_have_is_refused_by_name(tmp_path, files, cause):
    with pytest.raises(StartupError, match=cause):
        pooling_of(
            tmp_path, {"config": RERANKER, "config_sentence_transformers": {"model_type": "CrossEncoder"}} | files
        )


@pytest.mark.parametrize("is_reranker", [False, True])
@pytest.mark.parametrize(
    ("transformer", "of_tokenizer", "expected"),
    [
        ({}, 128, 128),
        ({}, 1e30, None),
        ({"max_seq_length": 256}, 128, 256),
        ({"max_seq_length": 256, "tokenizer_args": {"model_max_length": 64}}, 128, 64),
    ],
)
def test_the_length_is_the_one_that_sentence_transformers_uses(
    tmp_path, is_reranker, transformer, of_tokenizer, expected
):
    if not is_reranker:
        save_modules(tmp_path, {"pooling_mode": "mean"})
    files = {
        "config": RERANKER if is_reranker else {},
        "sentence_bert_config": transformer,
        "tokenizer_config": {"model_max_length": of_tokenizer},
    }
    assert pooling_of(tmp_path, files).max_length == expected


@pytest.mark.parametrize(
    ("pooling", "later", "config", "flags", "cause"),
    [
        ({"pooling_mode": "max"}, [], {}, {}, "pools by max"),
        ({"pooling_mode": ["cls", "mean"]}, [], {}, {}, "pools by cls and mean"),
        ({"pooling_mode": "cls"}, ["Dense"], {}, {}, "a Dense module"),
        ({"pooling_mode": "cls"}, [], {"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({"pooling_mode": "cls"}, [], {"architectures": ["BertForSequenceClassification"]}, {}, "id2label"),
        ({"pooling_mode": "cls"}, [], {"architectures": ["BertForTokenClassification"]}, {}, "it is a BertForToken"),
        ({"pooling_mode": "cls"}, [], {}, {"runner": "generate"}, "cannot generate"),
        ({"pooling_mode": "cls"}, [], {}, {"runner": "generate", "task": "embed"}, "only one of them"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, pooling, later, config, flags, cause):
    save_body(tmp_path, "BertModel")
    save_modules(tmp_path, pooling, *later, encoding="utf-8-sig")
    edit_config(tmp_path, **config)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, **flags)
