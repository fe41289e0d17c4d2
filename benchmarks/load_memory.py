"""What loading costs in memory, on Linux: `python -m benchmarks.load_memory MODEL none int8 int4`.

Each load is a process of its own. It first loads a toy, so that the libraries' and kernels' own memory is not counted.
"""

import multiprocessing
import re
import sys
import time
from pathlib import Path

from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.kernels.interface import Matrix
from octavo_worker.models.registry import read_config
from tests.support.in_process import load

# The smallest KV pool, since warming up makes a huge page of each layer's keys and values resident.
FLAGS = {"device": "cpu", "max_model_len": 256, "max_num_seqs": 1, "num_gpu_blocks_override": 16}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def measure(model: str, name: str) -> None:
    flags, config = FLAGS | {"quantization": None if name == "none" else name}, read_config(ModelFiles.open(model))
    load("shape:toy", **flags)
    sizes = {"layers": 0, "tables": 0}
    counted = MatrixLoader._counted

    def counted_by_kind(loader: MatrixLoader, matrix: Matrix) -> Matrix:
        before = loader.bytes
        counted(loader, matrix)
        sizes["tables" if matrix.outputs == config.vocab_size else "layers"] += loader.bytes - before
        return matrix

    MatrixLoader._counted = counted_by_kind
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident("VmRSS"), time.process_time()
    worker = load(model, **flags)
    weights, held, peak = sum(sizes.values()), resident("VmRSS") - before, resident("VmHWM") - before
    layer_parameters = sum(config.parameters.by_layer.values())
    print(
        f"{worker[1].quantization or name:8}{sizes['layers'] / (2 * layer_parameters):17.1%}"
        f"{weights / 2**20:13.1f}{held / 2**20:14.1f}{peak / weights:16.2f}{time.process_time() - start:8.1f}",
        flush=True,
    )


def main(model: str, *quantizations: str) -> None:
    print(f"{'':8}{'layers / 16-bit':>17}{'weights MiB':>13}{'resident MiB':>14}{'peak / weights':>16}{'CPU s':>8}")
    for name in quantizations:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(model, name))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main(*sys.argv[1:])
