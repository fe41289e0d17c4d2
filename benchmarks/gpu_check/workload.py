"""What is checked and measured: at full size on a GPU, and at toy size through Triton's interpreter."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.gpu_check.cut_models import CUT_MODELS


class RaceLoads(NamedTuple):
    one_client: tuple[int, int]  # tokens in and out
    medium_prompt: int
    long_prompt: int
    clients: int  # each sends two requests, on average
    batch_prompts: tuple[int, int]  # the least and the most tokens
    batch_outputs: tuple[int, int]
    max_model_len: int


class RuleSizes(NamedTuple):
    prompt: int
    new_tokens: int
    step_tokens: int
    others: tuple[int, ...]  # requests beside it, in each batched run
    others_prompt: int  # at most
    chunks: tuple[int, ...]  # the token budget of each chunked run


@dataclass(frozen=True, kw_only=True)
class Workload:
    device: str  # torch's
    dtype: str
    model: str
    experts_model: str
    served_model: str  # a small one, since it starts twice and shares the device
    flags: dict[str, Any]  # of every worker
    probe_bytes: int
    probe_matrix: int
    probe_products: int
    checked_prompts: tuple[int, ...]  # their lengths
    checked_tokens: int  # generated after each of them
    served_tokens: int  # enough that the stream still runs when its worker is killed
    rule: RuleSizes
    race: RaceLoads


def prompt(rng: random.Random, length: int, vocab_size: int = 256) -> list[int]:
    return [rng.randrange(vocab_size) for _ in range(length)]


WORKLOADS = {
    "cuda": Workload(
        device="cuda",
        dtype="bfloat16",
        model="shape:llama-3.1-8b",
        experts_model="shape:qwen3-30b-a3b",
        served_model="shape:qwen3-0.6b",
        flags={"device": "cuda"},
        probe_bytes=4 << 30,
        probe_matrix=8192,
        probe_products=500,
        checked_prompts=(30, 3000),
        checked_tokens=16,
        served_tokens=1000,
        # Kernels and tiles change with a step's tokens, so these give steps of every size from 1 to 4,096.
        rule=RuleSizes(
            prompt=2287,
            new_tokens=40,
            step_tokens=4096,
            others=(12, 28, 90),
            others_prompt=300,
            chunks=(99, 200, 400, 700, 1500),
        ),
        race=RaceLoads(
            one_client=(512, 128),
            medium_prompt=8192,
            long_prompt=32000,
            clients=64,
            batch_prompts=(256, 1024),
            batch_outputs=(64, 256),
            max_model_len=32768,
        ),
    ),
    "cpu": Workload(
        device="cpu",
        dtype="float16",
        model="shape:toy",
        experts_model="shape:toy-experts",
        served_model="shape:toy",
        flags={"device": "interpreter", "max_num_seqs": 4, "max_num_batched_tokens": 8},
        probe_bytes=16 << 20,
        probe_matrix=128,
        probe_products=5,
        checked_prompts=(2, 10),
        checked_tokens=3,
        served_tokens=6,
        rule=RuleSizes(prompt=17, new_tokens=2, step_tokens=20, others=(2,), others_prompt=3, chunks=(10,)),
        race=RaceLoads(
            one_client=(2, 3),
            medium_prompt=4,
            long_prompt=9,
            clients=2,
            batch_prompts=(1, 2),
            batch_outputs=(1, 2),
            max_model_len=16,
        ),
    ),
}


class Case(NamedTuple):
    """A shape or one of `CUT_MODELS`, and how it is run."""

    shape: str
    overrides: dict[str, Any]  # of its config
    flags: dict[str, Any] = {}  # noqa: RUF012
    gib: float = 0  # of GPU memory that it needs


def _quantized(method: str, **fields: object) -> dict[str, Any]:
    return {"quantization_config": {"quant_method": method, **fields}}


def _layers(count: int) -> dict[str, Any]:
    return {"num_hidden_layers": count}


_FP8 = _quantized("fp8", activation_scheme="dynamic")
_FP8_BLOCKS = _quantized("fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
_GPTQ = _quantized("gptq", bits=4, group_size=128, desc_act=False, sym=True)

RULE_CASES = {
    "cuda": {
        "qwen3.5-27b": Case("qwen3.5-27b", _layers(4), gib=13),
        "llama-3.1-8b": Case("llama-3.1-8b", _layers(2), gib=7),
        "gemma-4-26b-a4b": Case("gemma-4-26b-a4b", _layers(3), gib=11),
        "gpt-oss-20b": Case("gpt-oss-20b", _layers(2), gib=8),
        "qwen3-30b-a3b": Case("qwen3-30b-a3b", _layers(2), gib=8),
        "deepseek-v3": Case("deepseek-v3", _layers(2) | {"first_k_dense_replace": 1}, gib=22),
        "fp8 experts": Case("qwen3-30b-a3b", _layers(2) | _FP8_BLOCKS, gib=7),
        "int4 experts": Case("qwen3-30b-a3b", _layers(2) | _GPTQ, gib=6),
        "int4": Case("llama-3.1-8b", _layers(2), {"quantization": "int4"}, gib=6),
        "int8": Case("llama-3.1-8b", _layers(2), {"quantization": "int8"}, gib=6),
        "fp8": Case("llama-3.1-8b", _layers(2), {"quantization": "fp8"}, gib=6),
        "fp8 cache": Case("llama-3.1-8b", _layers(2), {"kv_cache_dtype": "fp8"}, gib=7),
        **{name: Case(name, {}, gib=model.gib) for name, model in CUT_MODELS.items()},
    },
    "cpu": {"fp8 experts": Case("toy-experts", _FP8_BLOCKS)},
}
# A config, unlike a flag, makes both servers quantize the same layers.
RACES = {
    "cuda": {
        "8b": Case("llama-3.1-8b", {}),
        "fp8": Case("llama-3.1-8b", _FP8),
        "int4": Case("llama-3.1-8b", _GPTQ),
        "30b": Case("qwen3-30b-a3b", {}),
        "qwen3.5": Case("qwen3.5-27b", {}),
        "gemma": Case("gemma-4-26b-a4b", {}),
        "gpt-oss": Case("gpt-oss-20b", {}),
    },
    "cpu": {
        "8b": Case("toy", {}),
        "fp8": Case("toy", _FP8),
        "int4": Case("toy", _GPTQ),
        "30b": Case("toy-experts", {}),
    },
}
