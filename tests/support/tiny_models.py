"""Small random-weight models, saved by transformers."""

import torch
import transformers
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
    "attention_bias": True,
    "mlp_bias": True,
}
GPT2 = {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 512}


def save_model(folder, family="llama", dtype=torch.float32, max_shard_size="1GB", **overrides):
    shape = {"llama": LLAMA, "gpt2": GPT2}[family] | {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | overrides)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # biases start as 0 and norms as 1, which would hide a slip
            parameter.normal_(float(parameter.dim() == 1 and name.endswith("weight")), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    sentencepiece_tokenizer().save_pretrained(folder)
    return str(folder)


def reference_logprobs(model, sequences):
    """transformers' logprobs, in float32, of the token after each position of each sequence."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    with torch.no_grad():
        return [reference(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in sequences]
