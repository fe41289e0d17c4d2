"""The kernels as other hosts get them."""

import os
import platform
import subprocess
import sys

import pytest

from octavo_runtime.resources import available_memory, usable_cores
from octavo_worker.kernels.cpu.simd import HAS_AVX2, HAS_AVX512

PRODUCTS = """
import hashlib, sys, numba, torch
from octavo_worker.kernels.cpu import backend, tiles, widening
tiles._SUMS = int(sys.argv[1])
widening._PAYS = tiles._SUMS == 6
torch.manual_seed(0)
kernels, x = backend.CpuKernels(threads=3), torch.randn(20, 2077)
weight = kernels.pack([torch.randn(250, 2077).bfloat16()], 250, 2077, torch.randn(250))
products = torch.cat([kernels.linear(x[:rows], weight) for rows in range(1, 20)])
print(numba.threading_layer(), hashlib.sha256(products.numpy().tobytes()).hexdigest())
"""

INTEGER_PRODUCTS = """
import hashlib, torch
from octavo_worker.checkpoint.quantization.layout import Layout
from octavo_worker.checkpoint.quantization.rounding import rounded
from octavo_worker.kernels.cpu import backend
from octavo_worker.kernels.interface import Code
torch.manual_seed(0)
kernels, x, weight = backend.CpuKernels(threads=2), torch.randn(30, 128), torch.randn(40, 128)
layer = rounded(weight.__getitem__, 128, slice(0, 128), Code.UINT4, x.device)
packed = kernels.pack([Layout.of(layer).arrange(layer.read(slice(0, 40)))], 40, 128, None)
products = torch.cat([kernels.linear(x[:rows], packed) for rows in (1, 9, 30)])
print(hashlib.sha256(products.numpy().tobytes()).hexdigest())
"""

ATTENTION = """
import hashlib, torch
from octavo_worker.kernels.cpu import backend
from octavo_worker.kernels.interface import Heads
from tests.support.paged_attention import PagedAttention
torch.manual_seed(0)
paged = PagedAttention(backend.CpuKernels(threads=2), Heads(6, 3, 24), torch.bfloat16, [150, 40])
print(hashlib.sha256(torch.cat(paged.step([(0, 0, 150), (1, 0, 3)])).numpy().tobytes()).hexdigest())
"""

AVX512_ASSEMBLY = """
from numba import cfunc, types
from octavo_worker.kernels.cpu import matmul
floats, integer = types.CPointer(types.float32), types.int64
arguments = [integer] * 3 + [floats, floats, integer, floats, integer, types.CPointer(types.uint16)]
kernel = cfunc(types.void(*arguments, integer, integer, floats, integer, integer))(matmul.linear)
print(kernel._library.get_asm_str())
"""


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.exhaustive
def test_other_tiles_widening_and_pool_give_the_same_bits(tmp_path):
    ours = run(PRODUCTS, "6", NUMBA_CACHE_DIR=str(tmp_path / "narrow")).split()
    other = run(PRODUCTS, "24", NUMBA_CACHE_DIR=str(tmp_path / "wide"), NUMBA_THREADING_LAYER="workqueue").split()
    assert other == ["workqueue", ours[1]]
    assert list(tmp_path.glob("wide/**/matmul.linear*.nbc")), "compiled kernels are kept on disk"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 back end")
@pytest.mark.parametrize("cpu", ["skylake-avx512", pytest.param("znver4", marks=pytest.mark.exhaustive)])
def test_an_avx512_host_keeps_its_sums_in_512_bit_registers(cpu):
    assembly = run(AVX512_ASSEMBLY, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="+avx512f,+avx512bw,+fma")
    products = [line for line in assembly.splitlines() if "vfmadd" in line]
    assert products
    assert all("zmm" in line for line in products)
    largest_loop = max(assembly.split("\n.LBB"), key=lambda block: block.count("vfmadd")).split("\n\tj")[0]
    assert not [line for line in largest_loop.splitlines() if "(%rsp)" in line], "neither sums nor addresses spill"


@pytest.mark.skipif(not HAS_AVX512, reason="needs a CPU that runs both")
@pytest.mark.exhaustive
def test_avx2_and_avx512_give_the_same_bits(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(PRODUCTS, "6", **avx2) == run(PRODUCTS, "24", NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.exhaustive
@pytest.mark.skipif(not HAS_AVX2, reason="needs a CPU that runs both")
def test_integer_products_give_the_same_bits_without_their_instructions(tmp_path):
    portable = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(INTEGER_PRODUCTS, **portable) == run(INTEGER_PRODUCTS)


@pytest.mark.exhaustive
@pytest.mark.skipif(not HAS_AVX512, reason="needs a CPU that runs both")
def test_attention_gives_the_same_bits_with_avx2(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(ATTENTION, **avx2) == run(ATTENTION)


@pytest.mark.exhaustive
def test_kernels_compile_where_numba_turns_avx_off(tmp_path):
    assert len(run(PRODUCTS, "6", NUMBA_ENABLE_AVX="0", NUMBA_CACHE_DIR=str(tmp_path)).split()) == 2


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/container",
    "sys/fs/cgroup/pod/container/memory.max": "max",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/not/visible\n2:cpu,cpuacct:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("stand_in_files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_cores_and_memory_follow_the_cgroup(tmp_path, stand_in_files):
    for name, content in stand_in_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (usable_cores(tmp_path), available_memory(tmp_path)) == (1, 4000)
