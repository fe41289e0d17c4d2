"""Runs on the released tree, and so may use its tests: writes a model for each of its cases, and cases.json."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models

from tests.support.tiny_models import SAMPLES, SHAPES, save_like_vicuna, save_model
from tests.worker.test_models import ROPES


def copy_sample(sample: Path, folder: Path) -> None:
    """A sample has no tokenizer, and a gateway needs one."""
    shutil.copytree(sample, folder)
    size = json.loads((sample / "config.json").read_text())["vocab_size"]
    vocabulary = {chr(ord("A") + token): token for token in range(size)}
    core = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def write_models(root: Path) -> None:
    for family in SHAPES:
        save_model(root / family, family=family)
    for name, rope in ROPES.items():
        save_model(root / f"rope-{name}", family="llama", rope_parameters=rope)
    for sample in SAMPLES.iterdir():
        copy_sample(sample, root / sample.name)
    save_model(root / "bfloat16", family="llama", dtype=torch.bfloat16)
    save_like_vicuna(root / "float16-bin")


def list_cases(root: Path) -> dict[str, dict]:
    """Each case is a model and the worker's flags."""
    cases = {folder.name: {"model": folder.name, "flags": []} for folder in sorted(root.iterdir())}
    # qwen3 ties its head, and gpt2 stores its matrices transposed.
    for family in ("llama", "qwen3", "gpt2"):
        for quantization in ("int8", "int4"):
            cases[f"{family}-{quantization}"] = {"model": family, "flags": ["--quantization", quantization]}
    cases["awq"]["flags"] = ["--quantization", "awq_marlin"]
    cases["gptq-4"]["flags"] = ["-q", "gptq_marlin"]
    cases["ngram"] = {"model": "llama", "flags": ["--speculative-config", '{"method": "ngram"}']}
    return cases


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    write_models(destination)
    (destination / "cases.json").write_text(json.dumps(list_cases(destination)))
