"""Nemotron-H's ways of writing its config, its refusals, its MTP head, and Mamba2's state under the scheduler."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.registry import read_config
from tests.support import in_process, probes
from tests.support.drafts import at_any_cost
from tests.support.guided import Run
from tests.support.shapes.mamba import SHAPES
from tests.support.tiny_models import edit_config, edit_tensors, random_model, save_model
from tests.worker.test_mtp import GREEDY, MTP, PROMPT, drafts  # noqa: F401
from tests.worker.test_recurrent_state import NGRAM, REPETITIVE, prompt

FIELDS = SHAPES["nemotron_h"] | {"model_type": "nemotron_h", "vocab_size": 99}


def config_with(folder, overrides=None, **changes):
    """A field that is set to None is left out."""
    fields = {name: value for name, value in (FIELDS | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(ModelFiles(name="model", folder=folder, overrides=overrides or {}))


@pytest.mark.parametrize(
    "spelling",
    [
        {"layers_block_type": None, "hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5},
        {"layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"]},
        {"head_dim": None, "attention_head_dim": 24, "rms_norm_eps": 1e-3, "norm_eps": 1e-3, "time_step_rank": 256},
        {"n_groups": None, "mamba_n_groups": 2, "time_step_limit": None, "mamba_dt_limit": [0.2, 1.5]},
        {"rope_theta": 10000, "partial_rotary_factor": 1.0, "sliding_window": None, "residual_in_fp32": False},
    ],
)
def test_older_configs_say_the_same_in_other_words(tmp_path, spelling):
    assert config_with(tmp_path, **spelling) == config_with(tmp_path)


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_dt_may_have_no_upper_limit(tmp_path, infinity):
    assert config_with(tmp_path, time_step_limit=[0.0, infinity]).time_step_limit == (0.0, math.inf)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act is 'gelu'"),
        ({"use_bias": True}, "use_bias is True"),
        ({"sliding_window": 64}, "sliding_window is 64"),
        ({"n_shared_experts": 2}, "n_shared_experts is 2"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling is"),
        ({"layers_block_type": ["attention", "hyena"]}, "layers_block_type is .*hyena"),
        ({"layers_block_type": None, "hybrid_override_pattern": "M*X"}, r"hybrid_override_pattern is 'M\*X'"),
        ({"layers_block_type": 5}, "layers_block_type is 5"),
        ({"layers_block_type": ["mamba", "mlp"]}, "no layer is an attention one"),
        ({"num_hidden_layers": 6}, "num_hidden_layers is more than"),
        ({"n_groups": 3}, "mamba_num_heads is not a multiple of n_groups"),
        ({"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        config_with(tmp_path, **changes)


def test_ranks_must_divide_the_groups(tmp_path):
    assert config_with(tmp_path).tensor_parallel_sizes == [1, 2]
    with pytest.raises(StartupError, match=r"do not divide among 2 ranks: set --tensor-parallel-size to one of 1$"):
        config_with(tmp_path, n_groups=1).check_divisible(2, expert_parallel=False)


def test_a_dense_model_has_no_experts_to_deal_out(tmp_path):
    with pytest.raises(StartupError, match="the model has none"):
        config_with(tmp_path, layers_block_type=["mamba", "attention"]).check_divisible(2, expert_parallel=True)


def test_the_first_layers_of_a_model_with_no_latent_no_convolution_bias_and_no_limits(tmp_path):
    changes = {"moe_latent_size": None, "use_conv_bias": False, "time_step_limit": [0.0, math.inf]}
    save_model(tmp_path, "nemotron_h", **changes)
    model = random_model("nemotron_h", **changes)
    del model.model.layers[3:]
    expected = model(torch.tensor([PROMPT]), use_cache=False).logits[0, -1].log_softmax(-1)
    found = probes.next_logprobs(tmp_path, PROMPT, hf_overrides={"num_hidden_layers": 3})
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


@at_any_cost()
def test_a_state_survives_preemption_snapshots_and_rejected_drafts(tmp_path):
    """Its 8 KV heads make a row of the pool long enough for a decoded token to update the state in place."""
    model = save_model(tmp_path, "nemotron_h", num_attention_heads=8, num_key_value_heads=8, ssm_state_size=16)
    worker = probes.load(model)

    def logprobs(worker, **limits):
        run = Run(worker, model, **limits)
        for index in range(3):
            run.add(index, 60, prompt=prompt(index), **REPETITIVE)
        return run.finish().logprobs, run.scheduler._totals

    expected, _ = logprobs(worker)
    crowded, totals = logprobs(worker, num_blocks=2 * (worker[1].capacity.state_blocks + 10) + 3)
    assert crowded == expected
    assert totals.preemptions
    speculated, totals = logprobs(probes.load(model, speculative_config=NGRAM))
    assert speculated == expected
    assert totals.draft_tokens


def add_mtp_head(folder):
    """transformers has none, so the head's two layers are a model of their own. Returns its parts."""
    head = random_model("nemotron_h", layers_block_type=["full_attention", "moe"])
    head.save_pretrained(folder / "head")
    stored = load_file(folder / "head" / "model.safetensors")
    tensors = {name.replace("backbone.", "mtp."): each for name, each in stored.items() if ".layers." in name}
    size = head.config.hidden_size
    parts = {"0.enorm": torch.rand(size) + 0.3, "0.hnorm": torch.rand(size) + 0.3}
    parts |= {"0.eh_proj": torch.randn(size, 2 * size) * 0.15, "1.final_layernorm": head.model.norm_f.weight.data}
    edit_tensors(folder, tensors | {f"mtp.layers.{name}.weight": each for name, each in parts.items()})
    return head.model, parts


@torch.no_grad()
def test_the_mtp_heads_drafts_are_the_references_and_the_tokens_are_unchanged(tmp_path, drafts):  # noqa: F811
    save_model(tmp_path, "nemotron_h")
    model = random_model("nemotron_h")
    head, parts = add_mtp_head(tmp_path)

    def normed(x, name):
        return torch.rms_norm(x, x.shape[-1:], parts[name], model.config.layer_norm_epsilon)

    def reference(tokens, count):
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        drafted = []
        for _ in range(count):
            embedded = model.model.embeddings(torch.tensor([tokens[1:] + drafted]))
            joined = torch.cat([normed(embedded, "0.enorm"), normed(hidden, "0.hnorm")], dim=-1)
            output = head(inputs_embeds=joined @ parts["0.eh_proj"].T, use_cache=False).last_hidden_state[:, -1:]
            drafted.append(int(model.lm_head(output).argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        return drafted

    plain, speculating = probes.load(tmp_path), probes.load(tmp_path, **MTP)
    requests = [(PROMPT, 6, GREEDY)]
    assert in_process.generate(speculating, requests) == in_process.generate(plain, requests)
    assert any(len(draft) == 3 for _, draft in drafts)
    for tokens, draft in drafts:
        assert draft == reference(tokens, len(draft))
    # With two tokens to choose from, half of the draft tokens are accepted.
    requests = [(PROMPT, 40, Sampling(temperature=2, seed=0, allowed_tokens=[7, 8]))]
    assert in_process.generate(speculating, requests) == in_process.generate(plain, requests)

    edit_config(tmp_path, mtp_layers_block_type=["full_attention", "mlp"])
    with pytest.raises(StartupError, match="the method mtp is not implemented"):
        probes.load(tmp_path, **MTP)
