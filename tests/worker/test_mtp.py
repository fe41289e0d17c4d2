"""MTP heads with random weights. transformers has none, so the reference wires one of its layers as a head."""

import copy
import json
import os

import pytest
import safetensors.torch
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_worker.speculation.mtp import MtpSpeculator
from octavo_worker.speculation.on_device import Acceptance
from tests.support import in_process, probes
from tests.support.tiny_models import random_model, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
GREEDY = Sampling(temperature=0)
PROMPT = list(range(3, 23))
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}


class Reference:
    """Saves a model whose head is a copy of its last layer with attention, with parts of its own."""

    def __init__(self, folder, family, **changes):
        changes |= {"mlp_only_layers": []} if family == "qwen3_next" else {}
        self.folder = save_model(folder, family, **changes)
        self.model = random_model(family, **changes)
        body = self.model.model
        count, size = len(body.layers), body.config.hidden_size
        self.norms = [copy.deepcopy(body.norm) for _ in range(3)]
        for norm in self.norms:
            norm.weight.data.normal_(0.7, 0.3)
        self.projection = torch.randn(size, 2 * size) * 0.15
        if family.startswith("qwen"):
            layer = "mtp.layers.0"
            names = [f"mtp.{part}" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
        else:
            layer = f"model.layers.{count}"
            names = [f"{layer}.{part}" for part in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        self.copied = max(index for index, each in enumerate(body.layers) if hasattr(each, "self_attn"))
        last = f"layers.{self.copied}."
        head = {f"{layer}.{name.partition(last)[2]}": each.clone() for name, each in stored.items() if last in name}
        parts = [*(norm.weight.data for norm in self.norms), self.projection]
        head |= {f"{name}.weight": each for name, each in zip(names, parts, strict=True)}
        safetensors.torch.save_file(stored | head, folder / "model.safetensors")

    @torch.no_grad()
    def draft(self, tokens, count):
        body = self.model.model
        embedding_norm, hidden_norm, norm = self.norms
        layer, given = body.layers[self.copied], {}
        hook = layer.register_forward_pre_hook(lambda _, __, fields: given.update(fields), with_kwargs=True)
        hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        drafted = []
        for _ in range(count):
            following = torch.tensor([tokens[1:] + drafted])
            body(following, use_cache=False)  # for the mask and the rotation of that length
            joined = torch.cat([embedding_norm(body.embed_tokens(following)), hidden_norm(hidden)], dim=-1)
            output = layer(joined @ self.projection.T, **given)
            output = norm(output[0] if isinstance(output, tuple) else output)[:, -1:]  # GLM-5's adds its selection
            drafted.append(int(self.model.lm_head(output).argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        hook.remove()
        return drafted


@pytest.fixture
def drafts(monkeypatch):
    """Each draft, after the tokens that it follows. Random heads are seldom right, so nothing shortens their drafts."""
    seen, propose = [], MtpSpeculator.propose

    def recording(speculator, openings, room):
        counts = propose(speculator, openings, room)
        history, verifier = speculator._history, speculator._verifier
        for (drafter, opening), count in zip(openings.items(), counts, strict=True):
            length = opening.length - int(verifier.num_rejected[drafter.index]) * verifier.is_ahead
            tokens = history[drafter.index, : length + count].tolist()
            seen.append((tokens[:length], tokens[length:]))
        return counts

    monkeypatch.setattr(MtpSpeculator, "propose", recording)
    monkeypatch.setattr(Acceptance, "best_length", lambda _, longest, token_cost: max(longest, 0))
    return seen


@pytest.mark.parametrize(
    ("family", "device"),
    [(family, "cpu") for family in ("qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite")]
    + [(family, "cpu") for family in ("deepseek_v32", "glm_moe_dsa")]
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


@pytest.mark.exhaustive
def test_in_triton(tmp_path, drafts):
    reference = Reference(tmp_path, "glm4_moe")
    worker = probes.load(reference.folder, device="cuda" if ON_GPU else "interpreter", enforce_eager=not ON_GPU, **MTP)
    in_process.generate(worker, [(PROMPT[:3], 4, GREEDY)])
    tokens, draft = drafts[0]
    assert draft == reference.draft(tokens, 2)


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
        Server("serve", model, "-tp", 2) as plain,
        Server("serve", model, "-tp", 2, "--speculative-config", config) as s,
    ):
        assert s.complete(PROMPT, **body)["choices"] == plain.complete(PROMPT, **body)["choices"]
        assert s.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
