"""Perplexity through the worker's own kernels: `python -m benchmarks.perplexity MODEL TEXT none int8 int4 fp8-cache`.

It follows llama-perplexity, so that the two compare: windows of 512 tokens, of which the second half is scored.
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from octavo_runtime.model_files import ModelFiles
from octavo_worker.kernels.interface import PAGE
from tests.support.in_process import load
from tests.support.kernels import make_batch

WINDOW = 512
FLAGS = {  # any other name is a quantization's
    "none": {},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "no-cpu-bfloat16": {"cpu_bfloat16": False},
}


def perplexity(model: str, name: str, windows: torch.Tensor) -> float:
    flags = FLAGS.get(name, {"quantization": name})
    runner, _ = load(model, **flags, max_model_len=WINDOW, kv_cache_memory_bytes="1G")
    decoder, kernels = runner.context.model, runner.context.kernels
    losses = []
    for tokens in windows:
        batch = make_batch(
            kernels,
            rows=[0] * WINDOW,
            positions=range(WINDOW),
            history=tokens[None],
            pages=[range(WINDOW // PAGE)],
            tile_sizes=decoder.tile_sizes,
        )
        logits = decoder.head(decoder(batch)[WINDOW // 2 : -1]).float().cpu()
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[WINDOW // 2 + 1 :]))
    return math.exp(sum(losses) / len(losses))


def main(model: str, text: str, *names: str) -> None:
    tokens = AutoTokenizer.from_pretrained(ModelFiles.open(model).folder).encode(Path(text).read_text("utf-8-sig"))
    if len(tokens) < WINDOW:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and a window takes {WINDOW}")
    windows = torch.tensor(tokens[: len(tokens) // WINDOW * WINDOW]).view(-1, WINDOW)
    print(f"{len(windows)} windows, {len(windows) * (WINDOW // 2 - 1)} tokens scored")
    first = None
    for name in names:
        found = perplexity(model, name, windows)
        first = first or found
        print(f"{name:8}{found:9.4f}{found / first - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
