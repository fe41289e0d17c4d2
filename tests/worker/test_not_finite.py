"""Logits that are NaN fail their own request, with the cause."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import NewRequest, Sampling
from octavo_worker.readouts.sampler import Sampler
from tests.support import probes
from tests.support.guided import Run
from tests.support.kernels import make_batch
from tests.support.servers import Server

VOCAB = 333


def with_nan(model, folder, name, row=5):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    weights = load_file(f"{model}/model.safetensors")
    weights[name].view(len(weights[name]), -1)[row, 0] = torch.nan
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_k": 5, "allowed_tokens": [1, 2]}], ids=str)
def test_the_sampler_marks_each_row_with_nan_or_infinity(kernels, settings):
    logits = torch.randn(6, VOCAB)
    logits[1, 0] = torch.nan
    logits[2, 329] = torch.inf
    logits[3, 7] = -torch.inf
    logits[4, 330] = torch.nan  # in the padding past the tokenizer
    logits[5] = torch.nan
    sampler = Sampler(kernels, len(logits), VOCAB)
    for row in range(len(logits)):
        sampler.add(row, NewRequest(row, [0], 1, 0, [], Sampling(vocab_limit=330, **settings)))
    batch = make_batch(kernels, range(len(logits)), [0] * len(logits), [[0, 0]] * len(logits))
    tokens, faults = sampler.sample(logits.to(kernels.device), batch).T.tolist()
    assert faults == [0, 1, 1, 0, 0, 1]
    assert all(0 <= token < 330 for token in tokens)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head",
        "model.norm",
        *(f"model.layers.1.self_attn.{part}_proj" for part in "qkv"),
        "model.layers.0.mlp.gate_proj",
    ],
)
def test_no_layer_hides_a_weight_that_is_nan(tiny_llama, tmp_path, name):
    model = with_nan(tiny_llama, tmp_path, f"{name}.weight")
    run = Run(probes.load(model), model).add(0, 5).finish()
    assert (run.model_faults, run.tokens[0]) == ([0], [])


def test_one_requests_nan_harms_no_other_now_or_in_its_blocks_later(tiny_llama, tmp_path):
    model = with_nan(tiny_llama, tmp_path, "model.embed_tokens.weight")
    worker = probes.load(model)
    sound = {"allowed_tokens": range(10, 300), "prompt": [1, 9]}
    alone = Run(worker, model).add(1, 40, **sound).finish()
    run = Run(worker, model, num_blocks=4).add(0, 5, prompt=[5] * 30).add(1, 40, **sound).finish()
    assert run.model_faults == [0]
    assert run.logprobs[1] == alone.logprobs[1]


def test_a_server_names_the_cause_and_logs_it_once(tiny_llama, tmp_path):
    model = with_nan(tiny_llama, tmp_path, "model.layers.0.mlp.down_proj.weight")
    with Server("serve", model, "--max-model-len", 64) as server:
        for fields in ({}, {"n": 3, "logprobs": 2, "echo": True}, {"guided_regex": "[a-z]+"}):
            reply = server.post("/v1/completions", {"prompt": "a", **fields})
            assert reply.status_code == 500
            assert "NaN" in reply.json()["error"]["message"]
        assert server.log().count("failing requests, since the model computed logits that are NaN") == 1
