"""What is measured: at full size on a GPU, and at toy size through Triton's interpreter."""

import random
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    device: str
    dtype: str
    model: str
    probe_bytes: int
    probe_matrix: int
    decode_tokens: int
    contexts: tuple[int, int]  # a medium and a long one, to decode after
    prefill_requests: int
    prefill_length: int
    requests: int
    lengths: tuple[int, int]
    flags: dict[str, Any] = field(default_factory=dict)

    def mixed_requests(self) -> list[tuple[list[int], int]]:
        """Each prompt, with the number of tokens to generate."""
        rng = random.Random(0)
        return [(prompt(rng, rng.randint(*self.lengths)), rng.randint(*self.lengths)) for _ in range(self.requests)]


def prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(256) for _ in range(length)]


_TOY_FLAGS = {"device": "interpreter", "max_num_seqs": 4, "max_num_batched_tokens": 8}
WORKLOADS = {
    "cuda": Workload(
        "cuda",
        "bfloat16",
        "shape:llama-3.1-8b",
        4 << 30,
        8192,
        256,
        (1024, 16384),
        32,
        1024,
        256,
        (100, 1024),
        {"device": "cuda", "max_model_len": 17408},
    ),
    "cpu": Workload("cpu", "float16", "shape:toy", 16 << 20, 128, 4, (4, 12), 2, 8, 4, (2, 4), _TOY_FLAGS),
}
