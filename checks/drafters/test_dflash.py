"""Octavo's DFlash and DSpark against the models of `speculators`, which saves them with random weights."""

import pytest
import torch
import transformers
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dspark import DSparkDraftModel

from checks.drafters.library import run_blocks
from octavo_proto.steps import Sampling
from tests.support import dflash, drafts, in_process, probes
from tests.support.tiny_models import random_model, save_model

BLOCK_SIZE = 5
LAYER_IDS = [0, 2]
PROMPT = list(range(3, 23))
# Longer than any text here. In training the window is counted from the anchor, and in a server from each query.
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "use_sliding_window": True}


def save_drafter(folder, kind, target, target_folder, layer_fields, draft_vocab_size=None, **options):
    vocab_size = target.config.vocab_size
    sizes = {"hidden_size": target.config.hidden_size, "intermediate_size": 40, "vocab_size": vocab_size}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    layers = transformers.AutoConfig.for_model(
        **{"model_type": "qwen3", "num_hidden_layers": 2, **sizes, **heads} | layer_fields
    )
    torch.manual_seed(0)
    ids = torch.randperm(vocab_size)[:draft_vocab_size].sort().values
    drafter = kind.from_training_args(
        layers,
        t2d=torch.isin(torch.arange(vocab_size), ids),
        d2t=ids - torch.arange(len(ids)),
        verifier_name_or_path=target_folder,
        draft_vocab_size=len(ids),
        target_layer_ids=LAYER_IDS,
        block_size=BLOCK_SIZE,
        mask_token_id=4,
        draft_attn_impl="sdpa",
        **options,
    )
    for weight in drafter.parameters():
        if weight.requires_grad:
            weight.data.normal_(float(weight.dim() == 1), 0.2)
    drafter.save_pretrained(folder)
    return drafter, ids


def library_logits(drafter, target, draft):
    """The library reads no state from the anchor on, and no token after it but in the Markov head."""
    anchor = len(draft.after) - 1
    tokens = draft.after + draft.tokens + [0] * BLOCK_SIZE
    hidden = dflash.tapped(target, tokens, [each - 1 for each in LAYER_IDS])[None]
    batch = {
        "input_ids": torch.tensor([tokens]),
        "hidden_states": hidden,
        "loss_mask": torch.arange(len(tokens))[None] == anchor,
        "verifier_last_hidden_states": hidden[..., : target.config.hidden_size],  # only its loss reads them
        "document_ids": torch.zeros(1, len(tokens), dtype=torch.long),
    }
    return run_blocks(drafter, batch)[0][0]


@pytest.mark.parametrize(
    ("kind", "family", "layer_fields", "options"),
    [
        (DFlashDraftModel, "qwen3", {}, {}),
        (DFlashDraftModel, "llama", {"model_type": "llama"}, {"draft_vocab_size": 100, "sample_from_anchor": True}),
        (DFlashDraftModel, "llama", WINDOW | {"attention_bias": True}, {}),
        (DFlashDraftModel, "qwen3_5_text", WINDOW, {"sliding_window_non_causal": True}),
        (DSparkDraftModel, "qwen3", {}, {"markov_rank": 8}),
        (DSparkDraftModel, "llama", {}, {"markov_rank": 8, "draft_vocab_size": 100, "sample_from_anchor": False}),
        (DSparkDraftModel, "llama", {}, {"markov_rank": 0, "enable_confidence_head": False}),
        (DSparkDraftModel, "gemma4_text", {}, {"markov_rank": 8}),
        (DSparkDraftModel, "granite", {}, {"markov_rank": 8}),
    ],
)
def test_the_logits_are_the_librarys(tmp_path, kind, family, layer_fields, options):
    target, target_folder = random_model(family), save_model(tmp_path / "target", family)
    drafter, ids = save_drafter(tmp_path / "drafter", kind, target, target_folder, layer_fields, **options)
    sampling = Sampling(temperature=1, seed=0, allowed_tokens=ids[-2:].tolist())
    with drafts.at_any_cost(), drafts.counted() as counts, dflash.recorded() as made:
        worker = probes.load(target_folder, speculative_config={"model": str(tmp_path / "drafter")})
        in_process.generate(worker, [(PROMPT, 24, sampling)])
        drafted, accepted = counts()
    assert 0 < accepted < drafted
    whole = [draft for draft in made if draft.room == BLOCK_SIZE - (not drafter.config.sample_from_anchor)]
    assert len(whole) > 2
    for draft in whole:
        torch.testing.assert_close(draft.logits[:, ids], library_logits(drafter, target, draft), atol=1e-3, rtol=0)
