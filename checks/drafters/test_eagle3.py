"""EAGLE-3 as the `speculators` library saves it, against that library's own logits."""

import pytest
import torch
import transformers
from speculators.models.eagle3 import Eagle3DraftModel

from tests.support import chains
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import random_model, save_model

LAYER = {"hidden_size": 72, "intermediate_size": 50, "num_hidden_layers": 1, "vocab_size": VOCAB_SIZE}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 20, "rms_norm_eps": 1e-4}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention"]}
# The layer's type and its changes, and the drafter's options.
CASES = {
    "plain": ("llama", {}, {}),
    "norm_before_residual": ("llama", {"attention_bias": True}, {"norm_before_residual": True}),
    "norm_before_fc": ("qwen3", {}, {"norm_before_fc": True, "target_layer_ids": [0, 3, 4, 7]}),
    "fc_norm and norm_output": ("qwen3", {}, {"fc_norm": True, "norm_output": True, "norm_before_residual": True}),
    "the whole vocabulary": ("llama", {}, {"draft_vocab_size": VOCAB_SIZE}),
    "a window": ("qwen3", WINDOW, {}),
}


class Library:
    def __init__(self, folder, model, target, kind, changes, options):
        t2d = torch.arange(VOCAB_SIZE) % 2 == 0
        d2t = torch.arange(int(t2d.sum()))
        usual = {
            "draft_vocab_size": len(d2t),
            "norm_before_residual": False,
            "ttt_steps": 3,
            "draft_attn_impl": "eager",
        }
        layer = transformers.AutoConfig.for_model(kind, **LAYER | changes)
        self.target = target
        self.drafter = Eagle3DraftModel.from_training_args(
            layer, t2d=t2d, d2t=d2t, verifier_name_or_path=model, **usual | options
        ).eval()
        for parameter in self.drafter.parameters():
            parameter.data.normal_(float(parameter.dim() == 1), 0.15)
        self.drafter.save_pretrained(folder)

    @torch.no_grad()
    def logits(self, known, drafted):
        """As in training, where step n from each position takes the token n places further on."""
        drafter, tokens = self.drafter, torch.tensor([known + drafted])
        states = self.target(tokens[:, :-1], output_hidden_states=True).hidden_states
        steps = []
        with drafter.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, len(known) - 2])):
            drafter(
                hidden_states=torch.cat([states[each] for each in drafter.target_layer_ids], dim=-1),
                input_ids=tokens[:, 1:],
                document_ids=torch.zeros_like(tokens[:, 1:]),
                ttt_steps=len(drafted) + 1,
            )
        if drafter.t2d is None:
            return steps[-1]
        return torch.full((VOCAB_SIZE,), -torch.inf).masked_scatter(drafter.t2d, steps[-1])


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_the_librarys(tmp_path, name):
    model = save_model(tmp_path / "target", "qwen3", num_hidden_layers=8)
    library = Library(tmp_path / "drafter", model, random_model("qwen3", num_hidden_layers=8), *CASES[name])
    speculation = {"model": str(tmp_path / "drafter"), "num_speculative_tokens": 3}
    passes, speculating, plain = chains.passes_and_traces(model, speculation, chains.PROMPT, new_tokens=10)
    assert speculating == plain
    assert {len(drafted) for _, drafted, _ in passes} == {0, 1, 2}
    if name == "a window":  # which in training stays where the draft began, and in serving moves on
        passes = [each for each in passes if not each[1]]
    with torch.compiler.set_stance("force_eager"):
        difference = chains.largest_difference(passes, library)
    print(f"the logits of {len(passes)} passes differ by at most {difference:.1e}")
    assert difference < 1e-3
