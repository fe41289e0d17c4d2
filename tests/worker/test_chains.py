"""EAGLE-3 and Gemma 4's assistants. Random weights would hide a wrong wiring, so each pass's logits are compared."""

import os

import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from tests.support import chains, drafts, in_process, probes
from tests.support.chains import PROMPT, Assistant, Eagle3
from tests.support.ranks import on_two_ranks
from tests.support.shapes.basic import GEMMA4_SMALL, VOCAB_SIZE
from tests.support.tiny_models import edit_config, edit_tensors, random_model, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
_OUTPUTS = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}}
# The target's family and its changes, then the drafter's kind and its options.
CASES = {
    "eagle3": ("qwen3", {"num_hidden_layers": 8}, Eagle3, {}),
    "eagle3 with layers and an embedding": (
        "llama",
        {"num_hidden_layers": 4},
        Eagle3,
        _OUTPUTS | {"has_embedding": True},
    ),
    "assistant": ("gemma4_text", {}, Assistant, {}),
    "assistant of a small size": ("gemma4_text", GEMMA4_SMALL, Assistant, {"attention_k_eq_v": False}),
    "unified assistant": ("gemma4_unified_text", {}, Assistant, {"kind": "gemma4_unified"}),
}


def saved(name, folder, **more):
    """The target's folder, the drafter's reference, and the flag's value."""
    family, changes, kind, options = CASES[name]
    model = save_model(folder / "target", family, **changes)
    reference = kind(folder / "drafter", random_model(family, **changes), **options | more)
    return model, reference, {"model": reference.folder, "num_speculative_tokens": 3}


@pytest.fixture
def passes(draft_tokens):
    with chains.recorded_passes() as found:
        yield found


@pytest.mark.parametrize(
    ("name", "device"), [(name, "cpu") for name in CASES] + [("eagle3", "cuda"), ("assistant", "cuda")] * ON_GPU
)
def test_the_logits_are_the_references_and_no_bit_changes(tmp_path, passes, draft_tokens, name, device):
    model, reference, speculation = saved(name, tmp_path)
    plain = probes.load(model, device=device)
    worker = probes.load(model, device=device, block_size=16, speculative_config=speculation)
    # With two tokens to choose from, many draft tokens are accepted.
    request = {"prompt": PROMPT, "new_tokens": 12, "allowed": [6, 8]}
    expected = probes.trace(plain, **request)
    assert probes.trace(worker, **request, others=[PROMPT[5:8]], budget=20) == expected
    after_a_hit = probes.trace(worker, **request, cached=True)
    assert after_a_hit == {"tokens": expected["tokens"], "logprobs": expected["logprobs"][-12:]}
    drafted, accepted = draft_tokens()
    assert 0 < accepted < drafted
    assert {len(drafted) for _, drafted, _ in passes} == {0, 1, 2}
    assert chains.largest_difference(passes, reference) < 1e-3


def test_a_request_may_allow_only_tokens_that_the_drafter_lacks(tmp_path, draft_tokens):
    model, _, speculation = saved("eagle3", tmp_path)
    requests = [(PROMPT, 8, Sampling(seed=1, allowed_tokens=[7, 9], logprobs=1))]
    worker = probes.load(model, speculative_config=speculation)
    assert in_process.generate(worker, requests) == in_process.generate(probes.load(model), requests)
    assert draft_tokens()[0]


def test_an_assistant_with_centroids_has_the_same_logits_for_the_tokens_that_they_choose(tmp_path):
    size = next(size for size in range(2, VOCAB_SIZE) if VOCAB_SIZE % size == 0)
    top = {"use_ordered_embeddings": True, "num_centroids": VOCAB_SIZE // size, "centroid_intermediate_top_k": 4}
    model, reference, speculation = saved("assistant", tmp_path, top=top)
    ((known, drafted, logits), *_), _, _ = chains.passes_and_traces(model, speculation, PROMPT, new_tokens=4)
    expected = reference.logits(known, drafted)
    chosen = expected > expected.min()
    assert chosen.sum() == 4 * size
    assert (torch.tensor(logits) - expected)[chosen].abs().max() < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["eagle3 with layers and an embedding", "assistant"])
def test_in_triton(tmp_path, name):
    model, reference, speculation = saved(name, tmp_path)
    flags = {"device": "cuda" if ON_GPU else "interpreter", "speculative_config": speculation}
    with drafts.at_any_cost(), drafts.a_step_ahead(), chains.recorded_passes() as passes:
        in_process.generate(probes.load(model, **flags), [(PROMPT[:7], 6, Sampling(temperature=0))])
    assert {len(drafted) for _, drafted, _ in passes} == {0, 1, 2}
    assert chains.largest_difference(passes, reference) < 1e-3


@pytest.mark.exhaustive
def test_on_two_ranks(tmp_path):
    cases = {name: saved(name, tmp_path / name) for name in CASES}
    job = {"call": "tests.support.chains:passes_and_traces", "prompt": PROMPT, "new_tokens": 8}
    jobs = {name: job | {"model": model, "speculation": flag} for name, (model, _, flag) in cases.items()}
    for name, (passes, speculating, plain) in on_two_ranks(jobs, tmp_path, timeout=280).items():
        assert speculating == plain
        assert passes and chains.largest_difference(passes, reference=cases[name][1]) < 1e-3


_SPECULATORS = {"speculators_model_type": "eagle3"}
_VERIFIER = {"verifier": {"name_or_path": "some/other", "architectures": ["GptOssForCausalLM"]}}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("eagle3", {"hidden_size": 80}, "drafter was made for another model .* a hidden size of 80, not 72"),
        ("eagle3", {"vocab_size": 999}, "another model .* a vocabulary of 999 tokens"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "after 18 layers, and there are 8"),
        ("eagle3", _SPECULATORS | {"speculators_config": _VERIFIER}, "for some/other, which is a GptOssForCausalLM"),
        ("eagle3", _SPECULATORS | {"transformer_layer_config": {"model_type": "gemma2"}}, "it is a gemma2"),
        ("eagle3", {"speculators_model_type": "peagle"}, "the method peagle, which is not implemented"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        ("eagle3", {"logit_scale": 2.0}, "logit_scale is 2.0, which Octavo does not implement for a .*Eagle3$"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state is False"),
        ("assistant", {"backbone_hidden_size": 80}, "another model .* a hidden size of 80, not 72"),
        ("assistant", {"sliding_window": 9}, "another model .* 2 KV heads of 24, and a window of 9 tokens"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_by_name(tmp_path, name, changes, words):
    model, reference, speculation = saved(name, tmp_path)
    edit_config(reference.folder, **changes)
    with pytest.raises(StartupError, match=words):
        probes.load(model, speculative_config=speculation)


def test_a_method_must_be_the_drafters_and_an_assistant_needs_a_gemma(tmp_path, tiny_llama):
    model, _, speculation = saved("assistant", tmp_path)
    vllms_own = {"draft_tensor_parallel_size": 1, "attention_backend": "FLASH_ATTN", "enforce_eager": True}
    _, info = probes.load(model, speculative_config=speculation | vllms_own | {"method": "mtp"})
    assert info.capacity.max_draft_tokens == 3
    with pytest.raises(StartupError, match="drafter is for mtp, and not eagle3"):
        probes.load(model, speculative_config=speculation | {"method": "eagle3"})
    with pytest.raises(StartupError, match="a Gemma 4, not a LlamaForCausalLM"):
        probes.load(tiny_llama, speculative_config=speculation)


def test_a_drafter_in_place_of_the_model_is_told_where_it_goes(tmp_path):
    _, reference, _ = saved("eagle3", tmp_path)
    edit_config(reference.folder, **_SPECULATORS)
    with pytest.raises(StartupError, match=r"is a drafter, not a model: .* --speculative-config"):
        probes.load(reference.folder)


def test_the_offload_folder_tells_one_drafter_from_another(tmp_path):
    model, reference, speculation = saved("eagle3", tmp_path)

    def identity(folder):
        probes.load(model, speculative_config=speculation, kv_offloading_size=0.01, kv_offloading_dir=str(folder))
        return next(folder.glob("octavo-kv-0/0/*")).name

    before = identity(tmp_path / "before")
    assert identity(tmp_path / "again") == before
    edit_tensors(reference.folder, {"fc.weight": 2 * reference.weights["fc"]})
    assert identity(tmp_path / "after") != before
