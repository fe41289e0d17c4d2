"""The device's own limits: the better of reading and copying, and a large product until the clocks settle."""

import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.workload import WORKLOADS


def seconds(work: Callable[[], object], device: str, repeats: int) -> float:
    """For one run, after one that is not timed."""
    synchronize = torch.get_device_module(device).synchronize
    work()
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def main(device: str) -> None:
    workload = WORKLOADS[device]
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; DEVICE=cpu runs this check through the interpreter")
    name = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter, at toy size: not GPU figures"
    report(name=name, torch=torch.__version__, triton=version("triton"), transformers=version("transformers"))
    if device == "cuda":
        report(free_bytes=torch.cuda.mem_get_info()[0])

    source = torch.ones(workload.probe_bytes // 4, device=device)
    target = torch.empty_like(source)
    read = seconds(source.sum, device, repeats=20)
    copy = seconds(lambda: target.copy_(source), device, repeats=20)
    report(bandwidth=workload.probe_bytes / min(read, copy / 2))

    size = workload.probe_matrix
    a, b = torch.randn(2, size, size, device=device, dtype=getattr(torch, workload.dtype))
    report(matmul_rate=2 * size**3 / seconds(lambda: a @ b.T, device, repeats=workload.probe_products))


if __name__ == "__main__":
    main(*sys.argv[1:])
