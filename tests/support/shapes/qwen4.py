"""Qwen4. The prompts are longer than its indexer's budget."""

from tests.support.shapes.basic import DELTA, DELTA_EXPERTS, LLAMA

_ROPE = {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
_QWEN4 = LLAMA | {"hc_lowrank": 13, "output_gate_type": "sigmoid", "rope_parameters": _ROPE}
_QWEN4 |= {"indexer_n_heads": 3, "indexer_kv_heads": 1, "indexer_head_dim": 20}
_QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 4}
# The table's last part is short, and two ranks meet within a part.
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 36, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 4, "split_ngram_parts": 5}

SHAPES = {
    "qwen4_text": _QWEN4 | DELTA | {"output_gate_type": None, "attention_bias": True, "hc_count": 3},
    "qwen4_moe_text": _QWEN4
    | DELTA_EXPERTS
    | _NGRAMS
    | {"ple_layer_ids": [1], "ngram_size": 4, "norm_topk_prob": False},
    "qwen4_exp_text": _QWEN4 | DELTA_EXPERTS | _NGRAMS,
}
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
NESTED = {family.removesuffix("_text"): (shape, _ENCODER) for family, shape in SHAPES.items()}
EXPERT_FAMILIES = ["qwen4_exp_text"]
