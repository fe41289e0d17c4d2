"""Indexers, compressed KV and Mamba2 under the real scheduler: the same bits, whatever befalls a request's blocks."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.registry import read_config
from tests.support import drafts, probes
from tests.support.guided import Run
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import NESTED, SHAPES, edit_config, edit_tensors, random_model, save_model

FAMILIES = {
    "deepseek_v4": {"compress_rate_hca": 128},
    "glm5_next": {},
    "glm_moe_dsa": {},
    "qwen4_exp_text": {},
    "nemotron_h": {},
}
FLAGS = {"max_model_len": 512, "kv_cache_memory_bytes": "32M"}
REPETITIVE = {"temperature": 0, "allowed_tokens": [7, 8, 9], "frequency_penalty": 0.05}


def prompt(seed, length=270):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    family = request.param
    model = save_model(tmp_path_factory.mktemp("model"), family, **FAMILIES[family])
    worker = probes.load(model, **FLAGS)
    alone = [Run(worker, model).add(index, 130, prompt=prompt(index)).finish().logprobs[index] for index in range(3)]
    return SimpleNamespace(family=family, model=model, worker=worker, logprobs=alone)


def three_requests(run):
    for index in range(3):
        run.add(index, 130, prompt=prompt(index))
    return run.finish()


def test_a_context_of_several_compressed_entries_matches_transformers(served):
    trace = probes.trace(served.worker, prompt(0, 380), new_tokens=8)
    with torch.no_grad():
        logits = random_model(served.family, **FAMILIES[served.family])(torch.tensor([trace["tokens"][:-1]])).logits
    np.testing.assert_allclose(trace["logprobs"], logits[0].log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("budget", [3, 127])
def test_cut_anywhere(served, budget):
    run = three_requests(Run(served.worker, served.model, max_num_batched_tokens=budget))
    assert [run.logprobs[index] for index in range(3)] == served.logprobs


def test_a_preempted_request_starts_again(served):
    capacity = served.worker[1].capacity
    of_one = sum(group.most_blocks(400, capacity.block_size) for group in capacity.groups) + 2 * capacity.state_blocks
    least = -(-of_one // len(capacity.groups))
    for blocks in range(least, 2 * least, max(least // 4, 1)):
        run = three_requests(Run(served.worker, served.model, num_blocks=blocks))
        assert [run.logprobs[index] for index in range(3)] == served.logprobs
        if run.scheduler._totals.preemptions:
            return
    pytest.fail("no request was preempted")


def test_prompts_that_part_within_a_compressed_entry_share_what_comes_before(served):
    run = Run(served.worker, served.model)
    for index in (8, 9):
        run.add(index, 2, prompt=prompt(0)[:202] + prompt(index, 68)).finish()
    hits = run.scheduler._totals.prefix_cache_hits
    assert run.add(0, 130, prompt=prompt(0)).finish().logprobs[0] == served.logprobs[0]
    assert run.scheduler._totals.prefix_cache_hits - hits >= 128


@drafts.at_any_cost()
def test_a_rejected_draft_leaves_no_trace(served):
    def run(worker):
        return Run(worker, served.model).add(0, 270, **REPETITIVE).add(1, 90, prompt=[5, 6], **REPETITIVE).finish()

    speculating = run(probes.load(served.model, **FLAGS, speculative_config={"method": "ngram"}))
    assert 0 < speculating.accepted < speculating.scheduler._totals.draft_tokens
    assert speculating.logprobs == run(served.worker).logprobs


def test_offloaded_blocks_come_back(served):
    capacity = served.worker[1].capacity
    of_one = sum(group.most_blocks(400, capacity.block_size) for group in capacity.groups) + 2 * capacity.state_blocks
    sizes = {"max_model_len": 400, "kv_cache_memory_bytes": None}
    sizes["num_gpu_blocks_override"] = -(-of_one // len(capacity.groups))
    worker = probes.load(served.model, **sizes, kv_offloading_size=0.1)

    def hits_when_the_first_returns(**capacity):
        run = Run(worker, served.model, **capacity)
        for index in range(3):
            run.add(index, 130, prompt=prompt(index)).finish()
        assert run.add(3, 130, prompt=prompt(0), seed=0).finish().logprobs[3] == served.logprobs[0]
        return run.scheduler._totals.prefix_cache_hits

    assert (hits_when_the_first_returns(host_blocks=0), hits_when_the_first_returns()) == (0, 256)


def test_deepseek_v4_loads_under_its_published_names_and_under_those_of_transformers(tmp_path):
    published = save_model(tmp_path / "published", "deepseek_v4")
    names = load_file(f"{published}/model.safetensors").keys()
    assert {"layers.1.attn.indexer.compressor.ape", "layers.1.attn.indexer.wq_b.weight", "layers.0.hc_ffn_fn"} <= {
        name.removeprefix("model.") for name in names
    }
    renamed = save_model(tmp_path / "renamed", "deepseek_v4")
    save_file(random_model("deepseek_v4").state_dict(), f"{renamed}/model.safetensors")
    assert probes.next_logprobs(renamed, prompt(0, 40)) == probes.next_logprobs(published, prompt(0, 40))


def test_a_layer_that_shares_an_indexer_may_have_one_stored(tmp_path):
    model = save_model(tmp_path, "glm_moe_dsa")
    expected = probes.next_logprobs(model, prompt(0, 40))
    edit_tensors(model, {"model.layers.1.self_attn.indexer.wk.weight": torch.ones(20, 72)})
    assert probes.next_logprobs(model, prompt(0, 40)) == expected


def config_of(folder, family, **changes):
    sizes = NESTED[family][0] if family in NESTED else SHAPES[family]
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": family, "vocab_size": VOCAB_SIZE} | changes))
    return read_config(ModelFiles.open(str(folder)))


@pytest.mark.parametrize(
    "keys", [{}, {"index_topk_freq": 4, "index_skip_topk_offset": 3}, {"index_topk_pattern": "FSSFFSFS"}]
)
def test_the_layers_with_an_indexer_are_those_of_transformers(tmp_path, keys):
    config = config_of(tmp_path, "glm_moe_dsa", num_hidden_layers=8, indexer_types=None, **keys)
    expected = transformers.AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=8, **keys).indexer_types
    assert ["full" if config.has_indexer(index) else "shared" for index in range(8)] == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"index_topk": 2048}, "index_topk is 2048"),
        ("deepseek_v3", {"qk_rope_head_dim": 0}, "qk_rope_head_dim is 0"),
        ("deepseek_v32", {"qk_rope_head_dim": 0}, "qk_rope_head_dim is 0"),
        ("deepseek_v32", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("deepseek_v32", {"index_head_dim": 8}, "index_head_dim is less than"),
        ("deepseek_v32", {"swiglu_limit": 7.0}, "swiglu_limit is 7.0"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "layer 0 shares an indexer"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 2]}, "compress_ratios"),
        ("deepseek_v4", {"compress_ratios": [0, 4]}, "compress_ratios has 2 entries for 3 layers"),
        ("deepseek_v4", {"compress_rate_hca": 100}, "compress_rate"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v4", {"n_shared_experts": 2}, "n_shared_experts is 2"),
        ("deepseek_v4", {"o_groups": 4}, "not a multiple of o_groups"),
        ("glm5_next", {"qk_rope_head_dim": 64}, "qk_rope_head_dim is 64"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail is False"),
        ("glm5_next", {"index_topk": 10}, "not a multiple of index_kpool"),
        ("glm5_next", {"mhc": False}, "mhc is False"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(StartupError, match=message):
        config_of(tmp_path, family, **changes)


def test_both_spellings_of_deepseek_v4s_config_are_one_model(tmp_path):
    published = config_of(tmp_path, "deepseek_v4")
    random_model("deepseek_v4").config.save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    saved = read_config(ModelFiles.open(str(tmp_path)))
    for config in (published, saved):
        assert [config.kind(index).split("_")[0] for index in range(3)] == ["sliding", "compressed", "heavily"]
    same = {"rope_parameters", "compress_rope", "compress_rates"}
    assert published.model_dump(include=same) == saved.model_dump(include=same)


@pytest.mark.parametrize(("key", "bases"), [("rope_theta", (5, 900)), ("compress_rope_theta", (300, 5))])
def test_each_of_deepseek_v4s_ropes_can_be_overridden_as_transformers_saves_them(tmp_path, key, bases):
    random_model("deepseek_v4").config.save_pretrained(tmp_path)
    files = ModelFiles.open(str(tmp_path))
    plain, changed = read_config(files), read_config(replace(files, overrides={key: 5}))
    assert changed.rope_parameters == plain.rope_parameters.model_copy(update={"rope_theta": bases[0]})
    assert changed.compress_rope == plain.compress_rope.model_copy(update={"rope_theta": bases[1]})


def test_glm5_next_reads_its_linear_attention_as_published(tmp_path):
    linear = {
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 2,
        "gate_lower_bound": -3.5,
        "kda_layers": [0, 2],
    }
    kinds = ["linear_attention", "deepseek_sparse_attention", "linear_attention"]
    config = config_of(tmp_path, "glm5_next", linear_attn_config=linear, layer_types=kinds, head_dim=0, mhc=True)
    found = config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim, config.linear_lower_bound
    assert found == (2, 32, 2, -3.5)
