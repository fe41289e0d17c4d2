"""The target's hidden states from transformers, and a drafter trained on them with the library's model and loss."""

import random

import torch
from speculators.models.dspark import DSparkDraftModel
from transformers import AutoConfig, AutoModel, Qwen3Config

from benchmarks.drafter.texts import MODEL

BLOCK_SIZE = 6

_LAYER_IDS = [10, 20, 29]
_DRAFT_VOCAB_SIZE = 2048
_STEPS = 2000
_TEXTS_A_STEP = 2
_ANCHORS_A_STEP = 64
_LEARNING_RATE = 1.5e-3


@torch.no_grad()
def read_texts(texts):
    """For each text, what the library's models take. Their last hidden states are those before the final norm."""
    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.norm = torch.nn.Identity()
    samples = []
    for text in texts:
        tokens = torch.tensor(text["prompt"] + text["answer"])
        output = model(tokens[None], output_hidden_states=True, use_cache=False)
        sample = {
            "input_ids": tokens,
            "position_ids": torch.arange(len(tokens)),
            "loss_mask": torch.arange(len(tokens)) >= len(text["prompt"]),
            "hidden_states": torch.cat([output.hidden_states[layer][0] for layer in _LAYER_IDS], dim=-1),
            "verifier_last_hidden_states": output.last_hidden_state[0],
        }
        samples.append(sample)
    return samples


def pack(samples):
    """One sequence, in which `document_ids` keeps the texts apart."""
    batch = {name: torch.cat([sample[name] for sample in samples])[None] for name in samples[0]}
    lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
    return batch | {"document_ids": torch.repeat_interleave(lengths)[None]}


def _new_drafter(samples):
    """One layer of the target's shape, which drafts the commonest tokens."""
    target = AutoConfig.from_pretrained(MODEL)
    shared = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim rope_parameters"
    layers = Qwen3Config(num_hidden_layers=1, **{name: getattr(target, name) for name in shared.split()})
    counts = torch.cat([sample["input_ids"] for sample in samples]).bincount(minlength=target.vocab_size)
    drafted = counts.argsort(descending=True, stable=True)[:_DRAFT_VOCAB_SIZE].sort().values
    return DSparkDraftModel.from_training_args(
        layers,
        t2d=torch.isin(torch.arange(target.vocab_size), drafted),
        d2t=drafted - torch.arange(_DRAFT_VOCAB_SIZE),
        verifier_name_or_path=MODEL,
        draft_vocab_size=_DRAFT_VOCAB_SIZE,
        target_layer_ids=_LAYER_IDS,
        block_size=BLOCK_SIZE,
        mask_token_id=0,
        markov_rank=64,
        draft_attn_impl="sdpa",
    )


def train(samples, folder):
    torch.manual_seed(0)
    chance = random.Random(0)
    drafter = _new_drafter(samples)
    options, _ = drafter.get_trainer_kwargs(loss_fn="ce", loss_implementation="eager", max_anchors=_ANCHORS_A_STEP)
    weights = [weight for weight in drafter.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=_STEPS, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(_STEPS):
        with torch.autocast("cpu", torch.bfloat16):
            _, loss, metrics = drafter(**pack(chance.sample(samples, _TEXTS_A_STEP)), **options)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            length = metrics["eal_sum"] / metrics["eal_total"]
            print(f"step {step} of {_STEPS}: loss {loss.item():.2f}, {length:.2f} tokens a step", flush=True)
    drafter.to(torch.bfloat16).save_pretrained(folder)
