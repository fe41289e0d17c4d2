"""Each family's bits on a CPU, against the digests in digests.json.

A stream moves between replicas whose workers report the same arithmetic. So a change to these bits must also change
what the worker reports, and needs a line in docs/upgrading.md. To record the digests of a new family or of such a
change, run this file with OCTAVO_TEST_RECORD=1.
"""

import hashlib
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from tests.support import in_process, probes
from tests.support.pooling import save_body, save_modules
from tests.support.shapes.basic import GEMMA4_EXPERTS, GEMMA4_SMALL
from tests.support.tiny_models import EXPERT_SAMPLES, NESTED, SAMPLES, SHAPES, random_model

DIGESTS = Path(__file__).with_name("digests.json")
IS_RECORDING = bool(os.environ.get("OCTAVO_TEST_RECORD"))

_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 300.0}
# A family, changes to its config, and the worker's flags.
DECODERS = {family: (family, {}, {}) for family in (*SHAPES, *NESTED)}
DECODERS |= {
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS, {}),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL, {}),
    "llama-llama3-rope": ("llama", {"rope_parameters": _LLAMA3_ROPE}, {}),
    "llama-bfloat16": ("llama", {}, {"dtype": "bfloat16", "cpu_bfloat16": False}),
    "llama-fp8-cache": ("llama", {}, {"kv_cache_dtype": "fp8"}),
    "qwen3-int4": ("qwen3", {}, {"quantization": "int4"}),
    "qwen3_next-int8": ("qwen3_next", {}, {"quantization": "int8"}),
    "deepseek_v3-fp8": ("deepseek_v3", {}, {"quantization": "fp8"}),
}
QUANTIZED = {folder.name: folder for samples in (SAMPLES, EXPERT_SAMPLES) for folder in sorted(samples.iterdir())}
# An architecture, changes to its config, and its pooling mode, which a classifier lacks.
POOLERS = {
    "bert": ("BertModel", {}, "mean"),
    "bert-reranker": ("BertForSequenceClassification", {"num_labels": 1}, None),
    "roberta": ("RobertaModel", {}, "cls"),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", {"num_labels": 1}, None),
    "qwen3-embedder": ("Qwen3ForCausalLM", {"num_key_value_heads": 1, "head_dim": 16}, "lasttoken"),
}
_PARAMETERS = {"temperature": 0.6, "top_k": 5, "top_p": 0.5, "min_p": 0.2, "logit_bias": {4: 5.0}}
_PARAMETERS |= {"repetition_penalty": 1.7, "frequency_penalty": 0.8, "presence_penalty": 1.5}
# Each parameter is also alone, since among the others a filter may never bind.
SAMPLING = {"plain": {}, "greedy": {"temperature": 0.0}, "all": _PARAMETERS}
SAMPLING |= {name: {name: value} for name, value in _PARAMETERS.items()}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def assert_recorded(name, found):
    recorded = json.loads(DIGESTS.read_text())
    if IS_RECORDING:
        recorded[name] = found
        DIGESTS.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
    assert found == recorded.get(name)


def save_with_fixed_weights(model, folder):
    """From exact integers and each tensor's name, since torch's random numbers differ between CPUs."""
    for name, tensor in model.state_dict().items():
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-1000, 1001, size=tuple(tensor.shape))
        mean = float(tensor.dim() == 1 and name.endswith(("weight", "scale", "scalar"))) - 2.5 * name.endswith("A_log")
        tensor.copy_(torch.tensor(mean + steps / 4096))
    model.save_pretrained(folder)


def generation_digest(folder, **flags):
    """Of the sampled tokens and of all logprobs, for a prompt that crosses a page."""
    worker = probes.load(folder, **flags)
    trace = probes.trace(worker, prompt=[3 + index * 7 % 29 for index in range(40)], new_tokens=4)
    return f"{worker[1].dtype}: {digest(json.dumps(trace).encode())}"


@pytest.mark.parametrize("name", DECODERS)
def test_a_family_gives_the_recorded_bits(tmp_path, name):
    family, changes, flags = DECODERS[name]
    save_with_fixed_weights(random_model(family, **changes), tmp_path)
    assert_recorded(name, generation_digest(tmp_path, **flags))


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_checkpoint_gives_the_recorded_bits(name):
    assert_recorded(name, generation_digest(QUANTIZED[name]))


@pytest.mark.parametrize("name", POOLERS)
def test_a_model_that_pools_gives_the_recorded_bits(tmp_path, name):
    architecture, changes, mode = POOLERS[name]
    save_with_fixed_weights(save_body(tmp_path, architecture, **changes), tmp_path)
    if mode:
        save_modules(tmp_path, {"pooling_mode": mode})
    runner, info = probes.load(tmp_path)
    scheduler = Scheduler(info.capacity, prefix_caching=False)
    scheduler.add(Request(1, list(range(3, 43)), 40, 41, Sampling()))
    assert_recorded(name, digest(runner.launch(scheduler.schedule()).wait().vectors[1]))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_with_fixed_weights(random_model("llama"), folder)
    return probes.load(folder)


@pytest.mark.parametrize("name", SAMPLING)
def test_a_seed_gives_the_recorded_tokens(llama, name):
    sampling = Sampling(**{"seed": 7, "temperature": 1.0} | SAMPLING[name])
    (outputs,) = in_process.generate(llama, [([3, 9, 27], 24, sampling)])
    assert_recorded(f"sampling, {name}", digest(json.dumps([output.token for output in outputs]).encode()))
