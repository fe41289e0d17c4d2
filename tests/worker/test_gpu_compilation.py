"""What the kernels' machine code shows without a GPU. With `-s`, these print the counts in docs/performance.md."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

pytestmark = pytest.mark.timeout(900)  # with an empty cache, one chip takes minutes

# The most shared memory that one program may have, in KB.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100; a kernel that needs more is compiled to a bare trap
PRODUCTS = {"attend", "linear", "grouped_linear"}
KERNELS = {"embed", "norm", "activate", "scatter", "add_in_order", "sample", "logprobs", "multiply", "add_gated"}
KERNELS |= {"rotate_and_cache", "plan_attention", "merge_parts", "gather", "expand_matrix", "add", "soft_cap"}
KERNELS |= {"route", "gather_slots", "add_biases", "combine"} | PRODUCTS
KERNELS |= {"convolve", "recur", "gated_norm", "gate", "linear_by_head", "sum_squares", "norm_across_heads"}
FP8_KERNELS = {"round_tokens"}

INSTRUCTIONS_FOR_A_WEIGHT = 6
INSTRUCTIONS_FOR_NVFP4 = 6.2  # it misses the budget on most chips, with a scale for every 16 weights
INSTRUCTIONS_FOR_32_KEYS = 220
# The attention that misses its budget, with the instructions and the spilled bytes that it may not grow past.
_WITHOUT_WGMMA = {"tall tile": (280, 40), "short tile": (570, 0), "invariant tile": (570, 56)}
OVER_BUDGET = {
    80: _WITHOUT_WGMMA,
    89: _WITHOUT_WGMMA,
    90: {"invariant tile": (INSTRUCTIONS_FOR_32_KEYS, 88)},
    100: {"short tile": (225, 0), "invariant tile": (230, 216)},
    120: _WITHOUT_WGMMA,
}


def on_chips(always):
    """`make test` compiles for the chips in `always`, and `make test-exhaustive` for the others."""

    def marks(chip):
        return [] if chip in always else [pytest.mark.exhaustive, pytest.mark.xdist_group(f"sm_{chip}")]

    return pytest.mark.parametrize("chip", [pytest.param(chip, marks=marks(chip)) for chip in SHARED_MEMORY])


@cache
def compile_for(chip, launches):
    if (chip, launches) == (120, "all") and not os.environ.get("OCTAVO_TEST_ALL_CHIPS"):
        pytest.skip("it takes minutes, and sm_89 has the same shared memory: set OCTAVO_TEST_ALL_CHIPS=1")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for_gpu", str(chip), launches]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def budgeted(chip, *kernels):
    loops = [compiled for compiled in compile_for(chip, "loops") if compiled["kernel"] in kernels]
    for loop in loops:
        counts = "{instructions:.2f} instructions, {registers} registers, {spilled_bytes} bytes spilled".format(**loop)
        print(f"\nsm_{chip} {loop['kernel']}, {loop['phase']}: {counts}", end="")
    return loops


@on_chips(always={90})
def test_a_quantized_decode_loop_is_within_its_budget(chip):
    loops = budgeted(chip, "linear", "grouped_linear")
    assert len(loops) == 12
    for loop in loops:
        most = INSTRUCTIONS_FOR_NVFP4 if loop["phase"] == "nvfp4" else INSTRUCTIONS_FOR_A_WEIGHT
        assert loop["instructions"] <= most, loop
        assert (loop["spilled_bytes"], loop["hazards"]) == (0, []), loop


@on_chips(always={90})
def test_attention_is_within_its_budget_or_no_further_over_it(chip):
    loops = budgeted(chip, "attend")
    assert len(loops) == 3
    for loop in loops:
        instructions, spilled_bytes = OVER_BUDGET[chip].get(loop["phase"], (INSTRUCTIONS_FOR_32_KEYS, 0))
        assert loop["instructions"] <= instructions, loop
        assert loop["spilled_bytes"] <= spilled_bytes, loop
        assert loop["hazards"] == [], loop


@on_chips(always={90})
def test_every_kernel_compiles_within_shared_memory(chip):
    compilations = compile_for(chip, "all")
    assert {compiled["kernel"] for compiled in compilations} == KERNELS | (FP8_KERNELS if chip >= 89 else set())
    for compiled in compilations:
        assert compiled["shared"] <= SHARED_MEMORY[chip] * 1024, compiled
        assert compiled["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, compiled


@on_chips(always={90})
def test_no_batch_size_or_length_compiles_anything_while_serving(chip):
    assert {compiled["phase"] for compiled in compile_for(chip, "all")} == {"start-up", "other models"}


@on_chips(always={90})
def test_every_product_fetches_ahead_and_leaves_a_running_wgmma_alone(chip):
    for compiled in compile_for(chip, "all"):
        if compiled["kernel"] in PRODUCTS:
            assert compiled["tensor_cores"], compiled
            assert compiled["buffers"] >= 2, compiled
            assert compiled["hazards"] == [], compiled


@on_chips(always={90})
@pytest.mark.parametrize("launches", ["hybrids", "all"])
def test_the_compiler_keeps_every_loops_bounds(chip, launches):
    assert [compiled["kernel"] for compiled in compile_for(chip, launches) if compiled["lost_bounds"]] == []
