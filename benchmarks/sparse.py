"""What sparse attention costs as the context grows: `python -m benchmarks.sparse [--family deepseek_v4]`.

The model has one layer and random weights. The sizes of heads, the top k and the window are the published ones. It has
16 heads in attention and 16 in the indexer, and all that is not timed is small.
"""

import argparse

from benchmarks.stopwatch import CONTEXTS, report_by_context
from octavo_worker.kernels.cpu import selection

_SLIM = {
    "vocab_size": 32000,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "index_n_heads": 16,
    "q_lora_rank": 128,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "dtype": "bfloat16",
}
SHAPES = {
    "deepseek_v32": _SLIM | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "deepseek_v4": _SLIM | {"compress_ratios": [4], "o_lora_rank": 32, "num_hash_layers": 0},
}
PARTS = {"the indexer": (selection.nominate, selection.select), "attention": (selection.attend, selection.attend)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=SHAPES, default="deepseek_v32")
    parser.add_argument("--contexts", type=int, nargs="+", default=CONTEXTS, help="ascending, and 1,000 or more apart")
    arguments = parser.parse_args()
    report_by_context(SHAPES[arguments.family] | {"model_type": arguments.family}, PARTS, arguments.contexts)
