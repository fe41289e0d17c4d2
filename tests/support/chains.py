"""Drafters that draft a token a pass: small random ones, their references, and the logits of a worker's passes.

A reference's `logits(known, drafted)` are those of the pass that follows these tokens.
"""

import contextlib
import copy
import json
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from octavo_worker.readouts.sampler import Sampler
from octavo_worker.speculation.chain import ChainSpeculator
from tests.support import drafts, probes
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import SHAPES

PROMPT = list(range(3, 39))


@contextlib.contextmanager
def recorded_passes():
    """Gives a list that gains (known tokens, tokens drafted so far, logits), for workers that are loaded meanwhile."""
    passes, depths = [], []
    start, stage, sample = ChainSpeculator.__init__, ChainSpeculator._stage_pass, Sampler.sample_draft

    def sample_and_give_logits(sampler, logits, batch):
        sample(sampler, logits, batch)
        return logits

    def stage_and_note_depth(speculator, rows, depth):
        depths.append(depth)
        stage(speculator, rows, depth)

    def start_recording(speculator, *arguments, **options):
        start(speculator, *arguments, **options)
        draft = speculator._draft

        def draft_and_record(count):
            batch = speculator._inputs.next_tokens(count)
            for row, position, logits in zip(batch.rows, batch.positions, draft(count)[0], strict=False):
                tokens = batch.history[row, : position + 1].tolist()
                known = len(tokens) - depths[-1]
                passes.append((tokens[:known], tokens[known:], logits.to("cpu", copy=True)))

        speculator._draft = draft_and_record

    with (
        patch.multiple(ChainSpeculator, __init__=start_recording, _stage_pass=stage_and_note_depth),
        patch.object(Sampler, "sample_draft", sample_and_give_logits),
    ):
        yield passes


def largest_difference(passes, reference):
    """A token that the reference cannot propose must be out of reach."""
    largest = 0.0
    for known, drafted, logits in passes:
        found, expected = torch.as_tensor(logits), reference.logits(known, drafted)
        possible = expected.isfinite()
        assert (found[~possible] < -1e4).all()
        largest = max(largest, float((found - expected)[possible].abs().max()))
    return largest


def passes_and_traces(model, speculation, prompt, new_tokens):
    """For each of several ranks to run: the passes, and the request's trace with the drafter and without."""
    request = {"prompt": prompt, "new_tokens": new_tokens, "allowed": [6, 8]}
    with drafts.at_any_cost(), recorded_passes() as passes:
        traces = [
            probes.trace(probes.load(model, speculative_config=each), **request) for each in (speculation, "none")
        ]
    return [(known, drafted, logits.tolist()) for known, drafted, logits in passes], *traces


class Eagle3:
    """Saves one in SpecForge's format, for `target`. Its heads are not the target's. It proposes even ids only."""

    def __init__(self, folder, target, has_embedding=False, **changes):
        size, heads, head_size = 72, 4, 20
        self.folder, self.target = str(folder), target
        self.ids = torch.arange(0, VOCAB_SIZE, 2)
        self.config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
        self.config |= {"hidden_size": size, "intermediate_size": 50, "rms_norm_eps": 1e-4, "rope_theta": 300.0}
        self.config |= {"num_attention_heads": heads, "num_key_value_heads": 2, "head_dim": head_size}
        self.config |= {"vocab_size": VOCAB_SIZE, "draft_vocab_size": len(self.ids)} | changes
        layer = {"self_attn.q_proj": (heads * head_size, 2 * size), "self_attn.o_proj": (size, heads * head_size)}
        layer |= {f"self_attn.{part}_proj": (2 * head_size, 2 * size) for part in "kv"}
        layer |= {"mlp.gate_proj": (50, size), "mlp.up_proj": (50, size), "mlp.down_proj": (size, 50)}
        layer |= dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], (size,))
        shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
        shapes |= {"fc": (size, 3 * size), "norm": (size,), "lm_head": (len(self.ids), size)}
        shapes |= {"embed_tokens": (VOCAB_SIZE, size)} if has_embedding else {}
        self.weights = {name: torch.randn(shape) * 0.15 + (len(shape) == 1) for name, shape in shapes.items()}
        tables = {"d2t": self.ids - torch.arange(len(self.ids)), "t2d": torch.arange(VOCAB_SIZE) % 2 == 0}
        folder.mkdir(exist_ok=True)
        save_file(
            {f"{name}.weight": each for name, each in self.weights.items()} | tables, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(self.config))

    @torch.no_grad()
    def logits(self, known, drafted):
        states = self.target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
        count = len(states) - 1
        outputs = self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        layer_ids = [index + 1 for index in outputs] if outputs else [2, count // 2, count - 3]
        hidden = self._linear("fc", torch.cat([states[each][0] for each in layer_ids], dim=1))
        embedding = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight)
        for depth in range(len(drafted) + 1):
            hidden = torch.cat([hidden, self._layer(embedding[known[1:] + drafted[:depth]], hidden)[-1:]])
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        logits[self.ids] = self._linear("lm_head", self._norm("norm", hidden[-1]))
        return logits

    def _layer(self, embedded, hidden):
        x = torch.cat([self._norm("midlayer.input_layernorm", embedded), self._norm("midlayer.hidden_norm", hidden)], 1)
        size = self.config["head_dim"]
        q, k, v = (self._linear(f"midlayer.self_attn.{part}_proj", x).unflatten(1, (-1, size)) for part in "qkv")
        angles = torch.arange(len(x))[:, None, None] * self.config["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        turned = (torch.complex(*each.chunk(2, dim=2)) * torch.exp(1j * angles) for each in (q, k))
        q, k = (torch.cat([each.real, each.imag], dim=2) for each in turned)
        by_head = (each.transpose(0, 1) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        hidden = hidden + self._linear("midlayer.self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        x = self._norm("midlayer.post_attention_layernorm", hidden)
        gated = F.silu(self._linear("midlayer.mlp.gate_proj", x)) * self._linear("midlayer.mlp.up_proj", x)
        return hidden + self._linear("midlayer.mlp.down_proj", gated)

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])


class Assistant:
    """Saves transformers' model for `target`, whose text model has `changes`, and calls it as `generate` does."""

    def __init__(self, folder, target, kind="gemma4", top=None, **changes):
        text = copy.deepcopy(SHAPES[f"{kind}_text"]) | {"model_type": f"{kind}_text", "vocab_size": VOCAB_SIZE}
        text |= {"hidden_size": 40, "num_attention_heads": 4, "num_hidden_layers": 3} | changes
        text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
        text |= {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
        fields = {"text_config": text, "backbone_hidden_size": target.config.hidden_size} | (top or {})
        config = transformers.AutoConfig.for_model(f"{kind}_assistant", **fields)
        self.folder, self.target = str(folder), target
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, tensor in self.model.state_dict().items():
            if name.endswith("token_ordering"):
                tensor.copy_(torch.randperm(VOCAB_SIZE))
            else:
                tensor.normal_(float(tensor.dim() == 1), 0.15)
        self.model.save_pretrained(folder)

    @torch.no_grad()
    def logits(self, known, drafted):
        seen = self.target.model(torch.tensor([known[:-1]]), use_cache=False, return_shared_kv_states=True)
        window = self.target.config.sliding_window  # all that the target's cache would give
        shared = dict(seen.shared_kv_states)
        shared["sliding_attention"] = tuple(each[:, :, -window:] for each in shared["sliding_attention"])
        hidden, position = seen.last_hidden_state[:, -1:], torch.tensor([[len(known) - 1]])
        for token in [known[-1], *drafted]:
            joined = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1)
            output = self.model(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            hidden = output.last_hidden_state
        return output.logits[0, 0]
