"""How loading grows with the number of tensors: `python -m benchmarks.load_time`.

The checkpoints have Qwen3-30B-A3B's 128 experts in each layer, in one file. They are so narrow that the tensors' number
takes the time, and not their bytes.
"""

import tempfile
import time

import torch

from tests.support.in_process import load
from tests.support.tiny_models import random_model

FLAGS = {"device": "cpu", "max_model_len": 64, "max_num_seqs": 1, "kv_cache_memory_bytes": "64M"}
EXPERTS = 128


def main() -> None:
    print(f"{'experts tensors':>16}{'CPU s':>8}{'µs each':>9}")
    for layers in (6, 24, 96):
        with tempfile.TemporaryDirectory() as folder:
            model = random_model("qwen3_moe", num_hidden_layers=layers, num_experts=EXPERTS, moe_intermediate_size=16)
            model.to(torch.bfloat16).save_pretrained(folder)
            if layers == 6:
                load(folder, **FLAGS)  # so that the kernels' own loading is not counted
            start = time.process_time()
            load(folder, **FLAGS)
            seconds = time.process_time() - start
        tensors = layers * EXPERTS * 3
        print(f"{tensors:16}{seconds:8.1f}{seconds / tensors * 1e6:9.0f}", flush=True)


if __name__ == "__main__":
    main()
