"""What differs between kinds of device, apart from their kernels: types, defaults and measuring memory."""

import gc
import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.memory import HostMemory
from octavo_worker.parallel import collectives
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup.memory import MemoryShare

_CUDA_RESERVE = 256 << 20  # for the driver's own allocations, even at a utilization of 1
_TRITON_ARITHMETIC = "Triton, version 3"  # raise it with any change to the bits that those kernels give


class PoolBytes(NamedTuple):
    default: int  # the KV pool's size if no flag sets it
    limit: int  # the most that a flag may ask for


class Numerics(NamedTuple):
    """What decides a model's bits, besides its weights. Streams move only among workers that describe it alike."""

    dtype: torch.dtype
    bfloat16_products: bool = False
    integer_sums: bool = False
    gpu_kernels: str = ""
    float32_routers: bool = False
    fp8_cache: bool = False
    long_rope_factors: bool = False

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        remarks = [
            (self.bfloat16_products, " products"),
            (self.integer_sums, ", with integer sums"),
            (self.gpu_kernels, f" in {self.gpu_kernels}"),
            (self.float32_routers, ", with float32 routers"),
            (self.fp8_cache, ", with an FP8 cache"),
            (self.long_rope_factors, ", with long rope factors"),
        ]
        return self.dtype_name + "".join(words for applies, words in remarks if applies)


class Device(Protocol):
    where: torch.device
    step_tokens: int  # the default token budget
    block_size: int  # the default
    more_memory: str  # advice for when the weights do not fit
    pool_flags: str  # what to raise for a larger KV pool
    can_sleep: bool  # its kernels' memory can be given back

    def default_dtype(self, stored: torch.dtype, prefers_float16: bool) -> torch.dtype:
        """What `--dtype auto` means for weights that are stored as `stored`.

        `prefers_float16` chooses between the 16-bit types, on a device that narrows float32.
        """

    def weight_itemsize(self, stored: torch.dtype, dtype: torch.dtype) -> int:
        """The bytes that one dense weight takes once it is loaded."""

    def kernels(self, dtype: torch.dtype, fp8_products: bool) -> Kernels:
        """`fp8_products` allows rounding activations for FP8 weights. Only some GPUs do."""

    def numerics(self, dtype: torch.dtype, has_integer_codes: bool) -> Numerics:
        """How its kernels round. All ranks must ask together."""

    def usable_bytes(self) -> int:
        """What this rank may use, before it loads anything."""

    def pool_bytes(self, rehearse: Callable[[], object]) -> PoolBytes:
        """What is left for the KV pool. `rehearse` runs the largest step, and returns what a runner keeps."""


class Cpu:
    where = torch.device("cpu")
    step_tokens = 512
    block_size = 16
    more_memory = "use a smaller model or more memory"
    pool_flags = "--kv-cache-memory-bytes"
    can_sleep = True

    def __init__(self, memory: MemoryShare, threads: int, bfloat16_products: bool | None = False) -> None:
        """With None, it multiplies in bfloat16 wherever it can."""
        self._memory = memory
        self._threads = threads
        self._bfloat16_products = bfloat16_products

    def default_dtype(self, stored: torch.dtype, prefers_float16: bool) -> torch.dtype:
        return stored

    def weight_itemsize(self, stored: torch.dtype, dtype: torch.dtype) -> int:
        return min(stored.itemsize, dtype.itemsize)

    def kernels(self, dtype: torch.dtype, fp8_products: bool) -> Kernels:
        from octavo_worker.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads=self._threads, bfloat16_products=self._multiplies_in_bfloat16(dtype))

    def numerics(self, dtype: torch.dtype, has_integer_codes: bool) -> Numerics:
        return Numerics(dtype, bfloat16_products=self._multiplies_in_bfloat16(dtype), integer_sums=has_integer_codes)

    def _multiplies_in_bfloat16(self, dtype: torch.dtype) -> bool:
        from octavo_worker.kernels.cpu.simd import HAS_BFLOAT16_PRODUCTS

        if self._bfloat16_products is None:
            is_possible = dtype == torch.bfloat16 and HAS_BFLOAT16_PRODUCTS
            return bool(collectives.smallest(int(is_possible), self.where))  # a group's nodes may differ
        if self._bfloat16_products and dtype != torch.bfloat16:
            raise StartupError("--cpu-bfloat16 is for bfloat16 models, with --dtype auto or --dtype bfloat16")
        if self._bfloat16_products and not HAS_BFLOAT16_PRODUCTS:
            raise StartupError("--cpu-bfloat16 needs a CPU with AVX512-BF16, and this one lacks it")
        return self._bfloat16_products

    def usable_bytes(self) -> int:
        return self._memory.bytes_for("weights")

    def pool_bytes(self, rehearse: Callable[[], object]) -> PoolBytes:
        available = self._memory.bytes_for("pool")
        return PoolBytes(default=available // 2, limit=available)


class Interpreter(Cpu):
    """The GPU path on a CPU, as far as Triton's interpreter takes it."""

    def __init__(self, settings: WorkerSettings, memory: MemoryShare) -> None:
        super().__init__(memory, threads=1)
        self._settings = settings

    def default_dtype(self, stored: torch.dtype, prefers_float16: bool) -> torch.dtype:
        return torch.float32

    def kernels(self, dtype: torch.dtype, fp8_products: bool) -> Kernels:
        os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined, so before the import
        from octavo_worker.kernels.triton import backend, chips, graphs

        return backend.TritonKernels(
            device=self.where,
            dtype=dtype,
            chip=chips.INTERPRETED,
            fp8_products=fp8_products,
            make_graphs=None if self._settings.enforce_eager else graphs.stand_in_graphs,
            memory=HostMemory(is_packed=False),  # the interpreter copies the whole storage of each argument
        )

    def numerics(self, dtype: torch.dtype, has_integer_codes: bool) -> Numerics:
        return Numerics(dtype, gpu_kernels=_TRITON_ARITHMETIC)

    def pool_bytes(self, rehearse: Callable[[], object]) -> PoolBytes:
        rehearse()
        return super().pool_bytes(rehearse)


class Cuda:
    step_tokens = 8192
    block_size = 64  # a tile of attention's keys, which TMA can then fetch as one piece
    more_memory = "raise --tensor-parallel-size or --gpu-memory-utilization, or free the GPU"
    pool_flags = "--gpu-memory-utilization or --tensor-parallel-size"

    def __init__(self, settings: WorkerSettings, local_rank: int, local_size: int) -> None:
        _check_gpu_count(needed=local_size)
        self.where = torch.device("cuda", local_rank)
        self.can_sleep = settings.enable_sleep_mode
        self._settings = settings
        torch.cuda.set_device(self.where)
        major, minor = torch.cuda.get_device_capability()
        if major < 8:
            raise StartupError(f"Octavo needs compute capability 8.0 or later, and this GPU has {major}.{minor}")
        self._free_at_start, total = torch.cuda.mem_get_info()
        self._budget: int = min(int(total * settings.gpu_memory_utilization), self._free_at_start - _CUDA_RESERVE)

    def default_dtype(self, stored: torch.dtype, prefers_float16: bool) -> torch.dtype:
        if stored.itemsize == 2:
            return stored
        return torch.float16 if prefers_float16 else torch.bfloat16

    def weight_itemsize(self, stored: torch.dtype, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def kernels(self, dtype: torch.dtype, fp8_products: bool) -> Kernels:
        from octavo_worker.kernels.triton import backend, chips, graphs, virtual_memory

        return backend.TritonKernels(
            device=self.where,
            dtype=dtype,
            chip=chips.chip_of(self.where),
            fp8_products=fp8_products,
            make_graphs=None if self._settings.enforce_eager else graphs.cuda_graphs,
            memory=virtual_memory.VirtualMemory(self.where) if self.can_sleep else None,
        )

    def numerics(self, dtype: torch.dtype, has_integer_codes: bool) -> Numerics:
        """Chips of other kinds have other tiles and tensor cores."""
        major, minor = torch.cuda.get_device_capability(self.where)
        return Numerics(dtype, gpu_kernels=f"{_TRITON_ARITHMETIC}, for sm_{major}{minor}")

    def usable_bytes(self) -> int:
        return self._budget

    def pool_bytes(self, rehearse: Callable[[], object]) -> PoolBytes:
        """Asks the driver, not torch, so that graphs, NCCL's buffers and loaded code all count."""
        torch.cuda.empty_cache()
        kept = rehearse()
        torch.cuda.synchronize()
        free, _ = torch.cuda.mem_get_info()
        del kept
        gc.collect()
        torch.cuda.empty_cache()
        used = self._free_at_start - free
        return PoolBytes(default=max(self._budget - used, 0), limit=max(free - _CUDA_RESERVE, 0))


def _check_gpu_count(needed: int) -> None:
    found = torch.cuda.device_count()
    if found >= needed:
        return
    if found:
        remedy = "lower --tensor-parallel-size or --data-parallel-size, add nodes with --nnodes"
    else:
        remedy = "use --device cpu"
    raise StartupError(
        f"this node needs {needed} GPU(s), one for each rank, and torch {torch.__version__} sees {found}: "
        f"{remedy}, or check the driver and CUDA_VISIBLE_DEVICES"
    )


def choose_device(settings: WorkerSettings, group: Group, threads: int) -> Device:
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    if settings.cpu_bfloat16 and (on_gpu or settings.device == "interpreter"):
        raise StartupError("--cpu-bfloat16 needs --device cpu")
    if on_gpu:
        return Cuda(settings, local_rank=group.machine.rank, local_size=group.machine.size)
    memory = MemoryShare(group.machine, folder=group.lasting_folder)
    if settings.device == "interpreter":
        return Interpreter(settings, memory=memory)
    return Cpu(memory=memory, threads=threads, bfloat16_products=settings.cpu_bfloat16)
