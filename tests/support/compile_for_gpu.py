"""Compiles what a worker would launch, for a chip that is not here: `python -m tests.support.compile_for_gpu 90 all`.

The real runner and backend make the launches, on host tensors. A stand-in driver names the target, and each launch
stops after compiling. Prints a JSON line for each compilation. After the chip come sets in `gpu_launches/`,
or one of their groups.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from octavo_worker.kernels.triton import agreement
from octavo_worker.kernels.triton.chips import Chip
from octavo_worker.kernels.triton.products import cublas
from tests.support import gpu_launches, loop_bounds, sass
from tests.support.gpu_launches.worker import Worker

CHIPS = {
    80: Chip(80, multiprocessors=108, shared_memory=163 << 10),  # A100
    89: Chip(89, multiprocessors=142, shared_memory=99 << 10),  # L40S
    90: Chip(90, multiprocessors=132, shared_memory=227 << 10),  # H100
    100: Chip(100, multiprocessors=148, shared_memory=227 << 10),  # B200
    120: Chip(120, multiprocessors=188, shared_memory=99 << 10),  # RTX PRO 6000
}
_TOUCHES_DATA = re.compile(r"\b(ld\.global|st\.global|atom\.|red\.|cp\.async|griddepcontrol\.wait)")
_REFUSED_ROWS = (128, 1024)  # by the stand-in for cuBLASLt, so that the tiles that would replace it are compiled too


class StandInDriver:
    def __init__(self, chip):
        self.chip = chip

    def get_current_target(self):
        return GPUTarget("cuda", self.chip.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def stand_in_cublas(x, weight):
    if len(x) in _REFUSED_ROWS:
        raise NotImplementedError
    return x.new_empty(len(x), len(weight))


def stand_in_scaled_mm(mat_a, mat_b, output_dtype, **_):
    return stand_in_cublas(mat_a.view(output_dtype), mat_b.T)


def stand_in_comparison(run, expected):
    """Nothing is computed, so whatever runs is taken to agree."""
    try:
        run()
    except NotImplementedError:
        return "cannot run"


def facts(compiled):
    # Only products are looked for in the machine code.
    code = sass.disassemble(compiled) if "mma" in compiled.asm["ptx"] else sass.Code("")
    # Attention has a second, longer loop for the few keys that need a mask. ptxas unrolls a short product whole.
    loop = min(code.product_loops(), key=len, default=[])
    # Buffers for the loads that a loop fetches ahead, leaving out those for page numbers and scales.
    buffers = re.findall(r"local_alloc +: \(\) -> !ttg.memdesc<(\d+)(?:x\d+){2,}x(?:bf16|f8|i8)", compiled.asm["ttgir"])
    first_access = _TOUCHES_DATA.findall(compiled.asm["ptx"])[:1]
    return sass.resources(compiled.asm["cubin"]) | {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "tensor_memory": compiled.metadata.tmem_size or 0,
        "lost_bounds": loop_bounds.count_lost_bounds(compiled),
        "starts_early": compiled.metadata.launch_pdl,
        "waits_first": first_access == ["griddepcontrol.wait"],
        "tensor_cores": any(each.is_product for each in code.instructions),
        "buffers": max(map(int, buffers), default=0),
        "hazards": code.wgmma_hazards(),
        "loop": len(loop),
        "spills_in_loop": sum(each.opcode.startswith(("LDL", "STL")) for each in loop),
        "shared_stores_in_loop": sum(each.opcode.startswith("STS") for each in loop),
    }


def main(chip, launches):
    driver = StandInDriver(chip)
    worker = Worker(chip)
    seen = set()

    def compile_only(kernel, *arguments, grid, warmup, launch=triton.JITFunction.run, **options):
        compiled = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps({"case": worker.case, "is_serving": worker.is_serving} | facts(compiled)), flush=True)
        if worker.shared_memory_left and compiled.metadata.shared > worker.shared_memory_left:
            raise triton.OutOfResources(compiled.metadata.shared, worker.shared_memory_left, "shared memory")

    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    torch.nn.functional.linear = stand_in_cublas
    cublas.scaled_mm = stand_in_scaled_mm
    agreement.find_fault = stand_in_comparison
    agreement.random_rows = lambda rows, width, dtype, device: torch.empty(rows, width, dtype=dtype)
    for name in launches:
        gpu_launches.SETS[name](worker)


if __name__ == "__main__":
    main(CHIPS[int(sys.argv[1])], launches=gpu_launches.GROUPS.get(sys.argv[2], sys.argv[2:]))
