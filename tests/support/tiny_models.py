"""Small random-weight models, saved by transformers."""

import copy
import io
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
LETTERS = "abcdefghijklmnopqrstuvwxyzMT,:."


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


TOKENIZER_SIZE = 3 + 256 + 1 + 2 * len(LETTERS)
VOCAB_SIZE = TOKENIZER_SIZE + 11  # with padding rows, and no multiple of any vector

# No size is a multiple of 16, so that every ragged edge runs.
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
}
_WINDOWED = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
_GRANITE = {
    "embedding_multiplier": 3.1,
    "attention_multiplier": 0.13,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.6,
}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}  # which do not divide among two ranks
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
_GEMMA3 = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
_GEMMA4 = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 40,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.3,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
# What sets Gemma 4's sizes apart.
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45}
GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
# transformers 5.17 reads only the share, and MiniMax's own files give only the count.
_MINIMAX_ROPE = {"rotary_dim": 12, "partial_rotary_factor": 0.5}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 1024.0, "original_max_position_embeddings": 4}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "max_position_embeddings": 4096}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_DELTA_EXPERTS = _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 90}
_SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 45, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 38, "q_lora_rank": 27, "qk_nope_head_dim": 14, "qk_rope_head_dim": 10, "v_head_dim": 19}
_LATENT |= {"num_key_value_heads": 6, "head_dim": 10}
_DEEPSEEK_ROPE = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64, "mscale_all_dim": 0.8}
_DEEPSEEK = {"n_group": 4, "topk_group": 2, "attention_bias": True, "rope_parameters": _DEEPSEEK_ROPE | {"mscale": 1.0}}
# Its second layer has no rope, and so has the window.
_SMOLLM3 = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": 0}
SHAPES = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "gpt2": {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 512, "layer_norm_epsilon": 1e-3},
    "mistral": LLAMA | {"sliding_window": 5},
    "ministral3": LLAMA | {"rope_parameters": _MINISTRAL_ROPE},
    "qwen2": LLAMA | _WINDOWED,
    "qwen3": LLAMA | _WINDOWED | {"attention_bias": True, "tie_word_embeddings": True},
    "phi3": LLAMA | {"sliding_window": 5, "pad_token_id": 0},
    "granite": LLAMA | _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": LLAMA | _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "mixtral": LLAMA | _EXPERTS | {"sliding_window": 5},
    "qwen2_moe": LLAMA | _WINDOWED | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 90, "mlp_only_layers": [1]},
    "qwen3_moe": LLAMA | _WINDOWED | _QWEN_EXPERTS | {"norm_topk_prob": True, "attention_bias": True},
    "gemma3_text": LLAMA | _GEMMA3,
    "gemma4_text": LLAMA | _GEMMA4,
    "qwen3_5_text": LLAMA | _DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": LLAMA | _DELTA_EXPERTS,
    "qwen3_next": LLAMA | _DELTA_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "deepseek_v3": LLAMA | _SIGMOID | _LATENT | _DEEPSEEK,
    "glm4_moe_lite": LLAMA
    | _SIGMOID
    | _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
    "glm4_moe": LLAMA | _SIGMOID | {"attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False},
    "minimax_m2": LLAMA | _EXPERTS | _MINIMAX_ROPE | {"num_key_value_heads": 1},
    "gpt_oss": LLAMA | _EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.1, "swiglu_alpha": 1.3},
    "smollm3": LLAMA | _SMOLLM3 | {"attention_bias": True, "mlp_bias": True},
}
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
_GEMMA4_TOWER = {"standardize": True, "patch_size": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 4, 4]}}
# Checkpoints that also take images: the text model's config, and the vision model's.
NESTED = {
    "gemma3": (SHAPES["gemma3_text"], _ENCODER | {"image_size": 32, "patch_size": 4}),
    "gemma4": (
        SHAPES["gemma4_text"],
        _ENCODER | {"num_key_value_heads": 2, "position_embedding_size": 64, "head_dim": 8} | _GEMMA4_TOWER,
    ),
    "idefics3": (LLAMA | {"model_type": "llama"}, _ENCODER | {"image_size": 32, "patch_size": 8}),
    "mistral3": (SHAPES["mistral"] | {"model_type": "mistral"}, _ENCODER),
    # transformers has no head_dim for this one.
    "qwen2_5_vl": (LLAMA | _WINDOWED | _MROPE | {"hidden_size": 144}, _QWEN_ENCODER | {"out_hidden_size": 144}),
    "qwen3_5": (LLAMA | _DELTA, _QWEN_ENCODER),
    "qwen3_5_moe": (LLAMA | _DELTA_EXPERTS, _QWEN_ENCODER),
    "qwen3_vl": (LLAMA | _MROPE, _QWEN_ENCODER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (LLAMA | _MROPE | _QWEN_EXPERTS, _QWEN_ENCODER | {"deepstack_visual_indexes": [0]}),
}
EXPERT_FAMILIES = ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"]
EXPERT_FAMILIES += ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe_lite", "glm4_moe", "minimax_m2"]

# Checkpoints that the quantization libraries wrote, and the tokens for which they hold the expected logprobs.
SAMPLES = Path(__file__).parents[1] / "worker" / "quantized"
EXPERT_SAMPLES = SAMPLES.with_name("quantized_experts")
SAMPLE_TOKENS = [3, 14, 15, 9, 26, 5]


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
    # Biases start as 0 and scales as 1, which would hide a slip.
    stored = model.state_dict()
    for name, tensor in stored.items():
        tensor.normal_(float(tensor.dim() == 1 and name.endswith(("weight", "scale", "scalar"))), 0.15)
    for name in filter(lambda name: name.endswith("A_log"), stored):
        stored[name] -= 2.5  # so that a state lasts for many tokens
    # No file holds these. They follow from the config, which the cases vary.
    derived = ("inv_freq", "embed_scale", "position_ids")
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
