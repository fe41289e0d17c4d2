"""What is measured: at full size on a GPU, and at toy size through Triton's interpreter."""

import random
from dataclasses import dataclass
from typing import Any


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
    decode_tokens: int
    prompt_lengths: dict[str, int]
    prompt_tokens: int  # in all, at each length
    requests: int
    request_lengths: tuple[int, int]
    checked_prompts: tuple[int, ...]  # their lengths
    checked_tokens: int  # generated after each of them
    served_tokens: int  # enough that the stream still runs when its worker is killed

    @property
    def max_model_len(self) -> int:
        return self.prompt_lengths["long"] + 2 * self.decode_tokens

    def mixed_requests(self) -> list[tuple[list[int], int]]:
        """Each prompt, with the number of tokens to generate."""
        rng = random.Random(0)
        lengths = self.request_lengths
        return [(prompt(rng, rng.randint(*lengths)), rng.randint(*lengths)) for _ in range(self.requests)]


def prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(256) for _ in range(length)]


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
        decode_tokens=256,
        prompt_lengths={"short": 1024, "medium": 8192, "long": 32768},
        prompt_tokens=32768,
        requests=256,
        request_lengths=(100, 1024),
        checked_prompts=(30, 3000),
        checked_tokens=16,
        served_tokens=1000,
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
        decode_tokens=3,
        prompt_lengths={"short": 3, "medium": 6, "long": 9},
        prompt_tokens=6,
        requests=3,
        request_lengths=(2, 3),
        checked_prompts=(2, 10),
        checked_tokens=3,
        served_tokens=6,
    ),
}
