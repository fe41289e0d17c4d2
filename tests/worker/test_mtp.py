"""MTP heads with random weights."""

import json
import os

import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_worker.speculation.chain import ChainSpeculator
from tests.support import in_process, probes
from tests.support.adapters import save_adapter
from tests.support.mtp import Reference
from tests.support.tiny_models import save_model
from tests.worker.test_images_and_adapters import image_job

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
GREEDY = Sampling(temperature=0)
PROMPT = list(range(3, 23))
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}


@pytest.fixture
def drafts(monkeypatch, draft_tokens):
    """Each draft, after the tokens that it follows."""
    seen, propose = [], ChainSpeculator.propose

    def recording(speculator, openings):
        counts = propose(speculator, openings)
        history, verifier = speculator._history, speculator._verifier
        for (row, opening), count in zip(openings.items(), counts, strict=True):
            length = opening.length - int(verifier.num_rejected[row.index]) * verifier.is_ahead
            tokens = history[row.index, : length + count].tolist()
            seen.append((tokens[:length], tokens[length:]))
        return counts

    monkeypatch.setattr(ChainSpeculator, "propose", recording)
    return seen


@pytest.mark.parametrize(
    ("family", "device"),
    [(family, "cpu") for family in ("qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite")]
    + [(family, "cpu") for family in ("deepseek_v32", "glm_moe_dsa", "glm5_next")]
    + [("qwen3_5_text", "cuda")] * ON_GPU,
)
def test_the_drafts_are_the_references_and_the_tokens_are_unchanged(tmp_path, drafts, family, device):
    reference = Reference(tmp_path, family)
    plain = probes.load(reference.folder, device=device)
    speculating = probes.load(reference.folder, device=device, max_num_batched_tokens=12, **MTP)
    requests = [(PROMPT, 12, GREEDY), (PROMPT[5:8], 12, GREEDY)]
    assert in_process.generate(speculating, requests) == in_process.generate(plain, requests)
    assert sum(len(draft) == 3 for _, draft in drafts) >= 2
    for tokens, draft in drafts:
        assert draft == reference.draft(tokens, len(draft))

    # With two tokens to choose from, half of the draft tokens are accepted.
    requests = [(PROMPT, 40, Sampling(temperature=2, seed=seed, allowed_tokens=[7, 8])) for seed in range(2)]
    drafts.clear()
    assert in_process.generate(speculating, requests) == in_process.generate(plain, requests)
    assert len(drafts) < 70


def test_a_draft_goes_on_from_the_last_accepted_token(tmp_path, drafts):
    reference = Reference(tmp_path, "glm4_moe")
    reference.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 1e4 * (torch.arange(logits.shape[-1]) < 3)
    )
    in_process.generate(
        probes.load(reference.folder, **MTP), [(PROMPT, 30, Sampling(temperature=0, allowed_tokens=[0, 1, 2]))]
    )
    assert 0 < len(drafts) < 28
    for tokens, draft in drafts:
        assert draft == reference.draft(tokens, len(draft))


@pytest.mark.parametrize("beside", ["an adapter", "images"])
def test_no_bit_changes_beside(tmp_path, draft_tokens, beside):
    if beside == "images":
        job, _ = image_job(Reference(tmp_path, "qwen3_5", has_images=True).model, tmp_path)
        flags, request = job["flags"], {"prompt": job["prompt"], "images": job["images"]}
    else:
        save_adapter(Reference(tmp_path, "glm4_moe").model, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
        flags, request = {"enable_lora": True}, {"prompt": PROMPT, "adapters": [tmp_path / "adapter"]}
    request |= {"new_tokens": 16, "allowed": [7, 8], "others": [PROMPT[:4]]}
    expected = probes.trace(probes.load(tmp_path, **flags), **request)
    assert probes.trace(probes.load(tmp_path, **flags, **MTP), **request) == expected
    drafted, accepted = draft_tokens()
    assert 0 < accepted < drafted


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "deepseek_v32"])
def test_in_triton(tmp_path, drafts, family):
    reference = Reference(tmp_path, family)
    worker = probes.load(reference.folder, device="cuda" if ON_GPU else "interpreter", enforce_eager=not ON_GPU, **MTP)
    in_process.generate(worker, [(PROMPT[:3], 5, GREEDY)])
    tokens, draft = drafts[0]
    assert len(draft) >= 2 and draft == reference.draft(tokens, len(draft))


@pytest.mark.parametrize(
    ("family", "words"), [("llama", "not implemented for LlamaForCausalLM"), ("qwen3_next", "no MTP head.* mtp.fc")]
)
def test_a_checkpoint_with_no_head_is_refused_by_name(tmp_path, family, words):
    with pytest.raises(StartupError, match=words):
        probes.load(save_model(tmp_path, family), speculative_config={"method": "qwen3_next_mtp"})


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_a_server_on_two_ranks_gives_the_tokens_of_one_that_does_not_speculate(tmp_path, method):
    from tests.support.servers import Server  # here, so that gpu-check runs without the openai client

    model = Reference(tmp_path / "model", "glm4_moe", num_hidden_layers=6).folder  # or no draft would pay
    small = {"model": save_model(tmp_path / "draft", num_hidden_layers=1), "quantization": "int4"}
    config = json.dumps({"method": method} | (small if method == "draft_model" else {}))
    body = {"max_tokens": 60, "seed": 1, "temperature": 9, "allowed_token_ids": [7, 8], "n": 2}
    with (
        Server("serve", model, "-tp", 2, "--speculative-config", "none") as plain,
        Server("serve", model, "-tp", 2, "--speculative-config", config) as s,
    ):
        assert s.complete(PROMPT, **body)["choices"] == plain.complete(PROMPT, **body)["choices"]
        assert s.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
