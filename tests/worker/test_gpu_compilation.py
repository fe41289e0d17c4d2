import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most shared memory that one program may have, in KB: A100, L4 and L40S, H100.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227}
KERNELS = {"embed", "norm", "activate", "scatter", "add_in_order", "linear", "sample", "logprobs"}
KERNELS |= {"rotate_and_cache", "attend", "merge_splits", "gather", "multiply", "add_gated"}
KERNELS |= {"route", "gather_slots", "grouped_linear", "combine"}


def compile_for(chip):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for_gpu", str(chip)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def compilations():
    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("chip", SHARED_MEMORY)
def test_every_kernel_compiles_within_shared_memory(compilations, chip):
    assert {compiled["kernel"] for compiled in compilations[chip]} == KERNELS
    for compiled in compilations[chip]:
        assert compiled["cubin"] > 0
        assert compiled["shared"] <= SHARED_MEMORY[chip] * 1024, compiled
        assert compiled["tensor_cores"] or compiled["kernel"] not in ("attend", "linear", "grouped_linear")


@pytest.mark.parametrize("chip", SHARED_MEMORY)
def test_no_batch_size_or_length_compiles_anything_while_serving(compilations, chip):
    assert {compiled["phase"] for compiled in compilations[chip]} == {"start-up", "other models"}


@pytest.mark.parametrize("chip", SHARED_MEMORY)
def test_attention_fetches_keys_ahead(compilations, chip):
    assert min(compiled["buffers"] for compiled in compilations[chip] if compiled["kernel"] == "attend") >= 2


@pytest.mark.parametrize("chip", SHARED_MEMORY)
def test_the_experts_product_fetches_ahead(compilations, chip):
    assert min(compiled["buffers"] for compiled in compilations[chip] if compiled["kernel"] == "grouped_linear") >= 2
