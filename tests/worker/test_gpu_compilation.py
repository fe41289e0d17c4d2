"""What the kernels' machine code shows without a GPU."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

pytestmark = pytest.mark.timeout(1500)  # with an empty cache, one chip takes minutes

# The most shared memory that one program may have, in KB.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100; a kernel that needs more is compiled to a bare trap
MATRIX_PRODUCTS = {"linear", "grouped_linear", "linear_by_head", "route_hidden", "persistent_gated_linear"}
# A tile of attention holds two sets of sums, and the scan a head's matrix. They spill what their loops do not use.
MAY_SPILL = {"attend", "attend_selected", "scan"}
TRADED_BYTES = 32  # ptxas may spill a few registers to make room for one more program, on the chips that were not timed
CODED_CASES = ("int4", "int8", "nvfp4", "mxfp4")


def whole(chip):
    """Every launch in `gpu_launches/`, which takes minutes to compile."""
    marks = [pytest.mark.exhaustive, pytest.mark.xdist_group(f"sm_{chip}")]
    return pytest.param(chip, "all", marks=marks)


def cut_models(chip):
    """Each of the GPU check's cut models, loaded and served."""
    is_wanted = os.environ.get("OCTAVO_TEST_CUT_MODELS")
    skip = pytest.mark.skipif(not is_wanted, reason="it takes minutes: set OCTAVO_TEST_CUT_MODELS=1")
    return pytest.param(chip, "cut-models", marks=[*whole(chip).marks, skip, pytest.mark.timeout(7200)])


on_whole_chips = pytest.mark.parametrize(("chip", "launches"), [whole(chip) for chip in SHARED_MEMORY])
# `make test` compiles what an H100 runs for Llama 3.1 8B.
_LAUNCHES = [(90, "8b"), *map(whole, SHARED_MEMORY)]
on_chips = pytest.mark.parametrize(("chip", "launches"), _LAUNCHES)
with_cut_models = pytest.mark.parametrize(("chip", "launches"), [*_LAUNCHES, *map(cut_models, SHARED_MEMORY)])


@cache
def compile_for(chip, launches):
    if chip == 120 and not os.environ.get("OCTAVO_TEST_ALL_CHIPS"):
        pytest.skip("it takes minutes, and sm_89 has the same shared memory and tiles: set OCTAVO_TEST_ALL_CHIPS=1")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for_gpu", str(chip), launches]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def compilations(chip, launches):
    return compile_for(chip, launches)


def those(compilations, condition):
    return [f"{each['kernel']} for {each['case']}" for each in compilations if condition(each)]


@on_whole_chips
def test_every_kernel_is_compiled(chip, compilations):
    from octavo_worker.kernels.triton import backend, launch

    modules = [module for name, module in sys.modules.items() if name.startswith(backend.__package__)]
    kernels = {name for module in modules for name, value in vars(module).items() if isinstance(value, launch.Kernel)}
    kernels -= set() if chip >= 89 else {"round_tokens"}
    kernels -= set() if chip in (90, 100) else {"persistent_gated_linear"}
    assert {compiled["kernel"] for compiled in compilations} == kernels


@with_cut_models
def test_every_kernel_fits(chip, compilations):
    assert those(compilations, lambda compiled: compiled["shared"] > SHARED_MEMORY[chip] * 1024) == []
    assert those(compilations, lambda compiled: compiled["tensor_memory"] > TENSOR_MEMORY_COLUMNS) == []


@with_cut_models
def test_the_compiler_keeps_every_loops_bounds(compilations):
    assert those(compilations, lambda compiled: compiled["lost_bounds"]) == []


@with_cut_models
def test_no_batch_size_or_length_compiles_anything_while_serving(compilations):
    assert those(compilations, lambda compiled: compiled["is_serving"]) == []


@with_cut_models
def test_a_kernel_that_starts_early_waits_before_it_touches_data(chip, compilations):
    starts = {(compiled["starts_early"], compiled["waits_first"]) for compiled in compilations}
    assert starts == {(chip >= 90, chip >= 90)}


@with_cut_models
def test_no_other_kernel_than_attention_and_the_scan_spills_registers(chip, compilations):
    most = 0 if chip == 90 else TRADED_BYTES
    assert (
        those(compilations, lambda compiled: compiled["spilled_bytes"] > most and compiled["kernel"] not in MAY_SPILL)
        == []
    )


@on_chips
def test_attention_for_the_8b_shape_loops_on_tensor_cores_and_spills_nothing_there(compilations):
    loops = [each for each in compilations if (each["kernel"], each["case"]) == ("attend", "llama-3.1-8b")]
    assert loops
    for each in loops:
        assert each["loop"], "no loop of tensor-core products was found, so none could be checked"
        assert each["spills_in_loop"] == 0, each


@with_cut_models
def test_every_product_fetches_ahead_and_leaves_a_running_wgmma_alone(compilations):
    for compiled in compilations:
        assert compiled["hazards"] == [], compiled
        if compiled["kernel"] in {*MATRIX_PRODUCTS, "attend", "attend_selected", "select"}:
            assert compiled["tensor_cores"], compiled
            assert compiled["buffers"] >= 2, compiled


@on_whole_chips
def test_codes_are_expanded_in_registers(chip, compilations):
    """A small change to `codes.py` can make Triton pass each plane of codes through shared memory."""
    cases = ("int4", "mxfp4") if chip == 100 else CODED_CASES  # on the way to tensor memory, several scales a plane do
    loops = [each for each in compilations if each["case"].startswith(cases) and each["loop"]]
    assert len(loops) > 5
    assert [each for each in loops if each["shared_stores_in_loop"]] == []


def test_a_kernel_that_does_not_fit_is_one_line_at_start_up():
    refusal = compile_for(90, "unfit")[-1]["refusal"]
    assert refusal.startswith("this GPU cannot run the kernel linear for this model (300 x 64 weights)")
    assert refusal.endswith("Hardware limit: 4096.")
    assert "\n" not in refusal
