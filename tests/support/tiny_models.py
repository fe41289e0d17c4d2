"""Small random-weight models, saved by transformers."""

import copy
import io
import json
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.support.shapes import basic, mamba, nested, qwen4, sparse
from tests.support.shapes.basic import LETTERS, TOKENIZER_SIZE, VOCAB_SIZE

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def sentencepiece_tokenizer():
    """Llama 2's kind: a leading-space marker, bytes as a fallback, and a BOS from both tokenizer and template."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
    merges = [("▁", letter) for letter in LETTERS]
    vocabulary = {piece: index for index, piece in enumerate(pieces + [a + b for a, b in merges])}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **specials)


_TOPICS = (basic, nested, mamba, sparse, qwen4)
SHAPES, NESTED = (
    {name: shape for topic in _TOPICS for name, shape in getattr(topic, kind, {}).items()}
    for kind in ("SHAPES", "NESTED")
)
EXPERT_FAMILIES = [family for topic in _TOPICS for family in getattr(topic, "EXPERT_FAMILIES", [])]

# Checkpoints that the quantization libraries wrote, and the tokens for which they hold the expected logprobs.
SAMPLES = Path(__file__).parents[1] / "worker" / "quantized"
EXPERT_SAMPLES = SAMPLES.with_name("quantized_experts")
SAMPLE_TOKENS = [3, 14, 15, 9, 26, 5]


def _break_ties_by_position(module):
    """By default transformers' indexers call `topk`, which promises no order among equal scores."""
    if hasattr(module, "select_topk_indices"):
        module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)


def random_model(family, top=None, **overrides):
    """For a nested family, `overrides` are its text model's, and `top` has more fields for the whole."""
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    if family in NESTED:
        text, vision = copy.deepcopy(NESTED[family])  # transformers writes into them
        fields = {"text_config": text | tokens | {"pad_token_id": 0} | overrides, "vision_config": vision} | (top or {})
        kind = transformers.AutoModelForImageTextToText
    else:
        fields = copy.deepcopy(SHAPES[family]) | tokens | overrides
        kind = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(
        transformers.AutoConfig.for_model(family, **fields),
        experts_implementation="eager",  # the default wants aligned sizes
    )
    if family == "gpt_oss":  # transformers 5.17 ignores these two fields
        for layer in model.model.layers:
            layer.mlp.experts.alpha = fields["swiglu_alpha"]
            layer.mlp.experts.limit = fields["swiglu_limit"]
    _break_ties_by_position(sys.modules[type(model).__module__])
    # Biases start as 0 and scales as 1, which would hide a slip.
    stored = model.state_dict()
    for name, tensor in stored.items():
        if name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts)
        elif tensor.is_floating_point():
            tensor.normal_(float(tensor.dim() == 1 and name.endswith(("weight", "scale", "scalar"))), 0.15)
    for name in filter(lambda name: name.endswith("A_log"), stored):
        stored[name] -= 2.5  # so that a state lasts for many tokens
    # No file holds these. They follow from the config, which the cases vary.
    derived = ("inv_freq", "embed_scale", "position_ids", "time_position_embeddings")
    assert all(name in stored or name.endswith(derived) for name, _ in model.named_buffers())
    return model.eval()


def save_model(folder, family="llama", dtype=torch.float32, max_shard_size="1GB", **overrides):
    random_model(family, **overrides).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    sentencepiece_tokenizer().save_pretrained(folder)
    return str(folder)


def edit_config(folder, **changes):
    """A field that is set to None is removed."""
    path = Path(folder) / "config.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not None}))


def edit_tensors(folder, changes, file="model.safetensors"):
    """A tensor that is set to None is removed."""
    tensors = load_file(Path(folder) / file) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, Path(folder) / file)


def convert_to_bin(folder, **options):
    """Replaces each safetensors file, and their index, with what transformers 4 wrote."""
    for path in Path(folder).glob("model*.safetensors"):
        torch.save(load_file(path), path.with_name(f"pytorch_{path.stem}.bin"), **options)
        path.unlink()
    if (index := Path(folder) / "model.safetensors.index.json").exists():
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        index.with_name("pytorch_model.bin.index.json").write_text(text)
        index.unlink()


def save_like_vicuna(folder):
    """float16 .bin shards, a config from transformers 4, only a SentencePiece model, and no chat template."""
    import sentencepiece  # here, so that gpu-check runs without it

    model = random_model("llama", attention_bias=False, mlp_bias=False, head_dim=12, num_key_value_heads=6).half()
    model.save_pretrained(folder, max_shard_size="100KB")
    convert_to_bin(folder)
    old = {"torch_dtype": "float16", "pretraining_tp": 1, "transformers_version": "4.31.0", "pad_token_id": 0}
    edit_config(folder, **old, **dict.fromkeys(["dtype", "rope_parameters", "head_dim", "attention_bias", "mlp_bias"]))
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Monday, Tuesday, Wednesday and the other days of the week, in their order."] * 9),
        model_writer=trained,
        model_type="bpe",
        vocab_size=TOKENIZER_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (Path(folder) / "tokenizer.model").write_bytes(trained.getvalue())
    flags = {"__type": "AddedToken", "lstrip": False, "normalized": False, "rstrip": False, "single_word": False}
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False, "legacy": False}
    settings |= {name: flags | {"content": content} for name, content in specials.items()}
    (Path(folder) / "tokenizer_config.json").write_text(
        json.dumps(settings | {"pad_token": None, "sp_model_kwargs": {}})
    )
    return str(folder)


def reference_logprobs(model, sequences):
    """transformers' logprobs, in float32, of the token after each position of each sequence."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        return [reference(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in sequences]
