"""DFlash and DSpark with random weights: a reference in plain torch, and what a worker's drafts were drawn from."""

import contextlib
import json
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch.nn import functional

from octavo_worker.speculation.dflash import DFlashSpeculator
from tests.support import drafts, probes

MASK_TOKEN = 5
BLOCK_SIZE = 4
_HEADS, _KV_HEADS, _HEAD_SIZE, _MLP_SIZE, _MARKOV_RANK = 4, 2, 16, 40, 8
_ROPE_THETA = 500.0


class Draft(NamedTuple):
    after: list[int]  # the request's tokens, of which the last is the anchor
    room: int  # the most tokens that it could have had
    tokens: list[int]
    logits: torch.Tensor  # of each of those, over the target's vocabulary


@contextlib.contextmanager
def recorded():
    """Gives a list, which gains each draft that a worker makes."""
    made, logits_at = [], {}
    propose, draw = DFlashSpeculator.propose, DFlashSpeculator._draw

    def recording_draw(speculator, count):
        logits, *_ = results = draw(speculator, count)
        batch = speculator._inputs.tokens(count)
        places = zip(batch.rows.tolist(), batch.positions.tolist(), strict=True)
        logits_at.update(zip(places, logits[:count].to("cpu", torch.float32, copy=True), strict=True))
        return results

    def recording_propose(speculator, openings):
        counts = propose(speculator, openings)
        verifier = speculator._verifier
        for (row, opening), count in zip(openings.items(), counts, strict=True):
            length = opening.length - int(verifier.num_rejected[row.index]) * verifier.is_ahead
            tokens = speculator._history[row.index, : length + count].tolist()
            if count:
                logits = torch.stack([logits_at[row.index, length - 1 + depth] for depth in range(count)])
                made.append(Draft(tokens[:length], row.room, tokens[length:], logits))
        return counts

    with patch.multiple(DFlashSpeculator, propose=recording_propose, _draw=recording_draw):
        yield made


def tokens_and_drafts(model, prompt, flags):
    """As JSON, for ranks to run."""
    with drafts.at_any_cost(), recorded() as made:
        trace = probes.trace(probes.load(model, **flags), prompt, new_tokens=16, allowed=[7, 8])
    return {"trace": trace, "drafts": [draft._replace(logits=draft.logits.tolist()) for draft in made]}


class Reference:
    """Saves a drafter of two layers for `target`, a model of transformers, in SpecForge's format."""

    def __init__(self, folder, target, is_dspark=False, window=None):
        self.target, self.is_dspark, self.window = target, is_dspark, window
        self.folder = str(folder)
        size, vocab_size = target.config.hidden_size, target.config.vocab_size
        self.layer_ids = [0, target.config.num_hidden_layers - 1]
        shapes = {"fc": (size, 2 * size), "hidden_norm": (size,), "norm": (size,)}
        of_a_layer = {
            "input_layernorm": (size,),
            "post_attention_layernorm": (size,),
            "self_attn.q_norm": (_HEAD_SIZE,),
            "self_attn.k_norm": (_HEAD_SIZE,),
            "self_attn.q_proj": (_HEADS * _HEAD_SIZE, size),
            "self_attn.k_proj": (_KV_HEADS * _HEAD_SIZE, size),
            "self_attn.v_proj": (_KV_HEADS * _HEAD_SIZE, size),
            "self_attn.o_proj": (size, _HEADS * _HEAD_SIZE),
            "mlp.gate_proj": (_MLP_SIZE, size),
            "mlp.up_proj": (_MLP_SIZE, size),
            "mlp.down_proj": (size, _MLP_SIZE),
        }
        shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in of_a_layer.items()}
        options = {"mask_token_id": MASK_TOKEN, "target_layer_ids": self.layer_ids}
        if is_dspark:
            shapes |= {f"markov_head.markov_w{part}": (vocab_size, _MARKOV_RANK) for part in (1, 2)}
            shapes["confidence_head.proj"] = (1, size + _MARKOV_RANK)
            options |= {"projector_type": "dspark", "markov_rank": _MARKOV_RANK, "enable_confidence_head": True}
        torch.manual_seed(1)
        self.weights = {name: torch.randn(shape) * 0.2 + (len(shape) == 1) for name, shape in shapes.items()}
        config = {
            "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": BLOCK_SIZE,
            "dflash_config": options,
            "num_target_layers": target.config.num_hidden_layers,
            "vocab_size": vocab_size,
            "hidden_size": size,
            "intermediate_size": _MLP_SIZE,
            "num_hidden_layers": 2,
            "num_attention_heads": _HEADS,
            "num_key_value_heads": _KV_HEADS,
            "head_dim": _HEAD_SIZE,
            "rope_theta": _ROPE_THETA,
            "layer_types": ["sliding_attention" if window else "full_attention", "full_attention"],
            "sliding_window": window,
            "use_sliding_window": bool(window),
        }
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file({f"{name}.weight": each for name, each in self.weights.items()}, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, draft):
        context = self._norm("hidden_norm", self._linear("fc", tapped(self.target, draft.after[:-1], self.layer_ids)))
        num_masks = draft.room - self.is_dspark
        x = self.target.get_input_embeddings()(torch.tensor(draft.after[-1:] + [MASK_TOKEN] * num_masks))
        for name, window in (("layers.0", self.window), ("layers.1", None)):
            x = x + self._attend(f"{name}.self_attn", self._norm(f"{name}.input_layernorm", x), context, window)
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self._linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)
        logits = self.target.lm_head(self._norm("norm", x))[-draft.room :][: len(draft.tokens)]
        if not self.is_dspark:
            return logits
        previous = self.weights["markov_head.markov_w1"][draft.after[-1:] + draft.tokens[:-1]]
        return logits + self._linear("markov_head.markov_w2", previous)

    def _attend(self, name, x, context, window):
        both = torch.cat([context, x])
        q, k, v = (self._linear(f"{name}.{part}_proj", both).unflatten(1, (-1, _HEAD_SIZE)) for part in "qkv")
        q, k = _rotate(self._norm(f"{name}.q_norm", q)), _rotate(self._norm(f"{name}.k_norm", k))
        distances = torch.arange(len(both))[:, None] - torch.arange(len(both))
        mask = (distances >= 0) & (distances < window) if window else None
        heads_first = (each.transpose(0, 1) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, enable_gqa=True)
        return self._linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1)[len(context) :])

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], eps=1e-6)


@torch.no_grad()
def tapped(target, tokens, layer_ids):
    """The residual stream after each of these layers, side by side."""
    with patch.object(target.model.norm, "forward", lambda x: x):
        states = target.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([states[index + 1][0] for index in layer_ids], dim=-1)


def _rotate(heads):
    angles = torch.arange(len(heads))[:, None, None] / _ROPE_THETA ** (torch.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], dim=-1)
