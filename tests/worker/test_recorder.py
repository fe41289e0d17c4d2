"""Recordings on the CPU: how long an activation's buffer is its own, and calls of any length."""

import pytest
import torch

from octavo_worker.kernels.cpu.backend import CpuKernels
from octavo_worker.kernels.cpu.memory import ActivationPool
from octavo_worker.kernels.cpu.recorder import Recorder
from tests.support.kernels import pack


def test_a_buffer_is_reused_only_once_its_last_slice_is_gone():
    pool = ActivationPool()
    whole = pool.take(4, 32)
    address = whole.data_ptr()
    half = whole[:, 16:]
    del whole
    other = pool.take(4, 32)
    assert other.data_ptr() != address
    del half
    assert pool.take(4, 32).data_ptr() == address


def test_a_slice_keeps_its_values_through_a_recording():
    torch.manual_seed(0)
    kernels = CpuKernels(threads=2)
    x = torch.randn(9, 32)
    first, second = (pack(kernels, torch.randn(32, 32)) for _ in range(2))

    def layers(rows):
        half = kernels.linear(x[:rows], first)[:, 16:]
        later = kernels.linear(x[:rows], second)  # of the same shape, so it would take a buffer that was let go
        return (kernels.concatenate([half, later]),)

    assert torch.equal(kernels.record(layers, 9)(9)[0], layers(9)[0])


def weigh(
    first, last, part, scratch, out, a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, t, u, v, w, x, y, z
):  # fmt: skip
    total = 0
    for digit in (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q, r, s, t, u, v, w, x, y, z):
        total = 5 * total + digit
    out[0] = total


def test_a_call_may_have_any_number_of_arguments():
    digits = {name: index % 5 for index, name in enumerate("abcdefghijkmnopqrstuvwxyz", start=1)}
    out = torch.zeros(1, dtype=torch.int64)
    Recorder(threads=2).call(weigh, 1, out=out, **digits)
    assert out.item() == int("".join(map(str, digits.values())), base=5)
    with pytest.raises(TypeError, match="weigh has no parameter extra"):
        Recorder(threads=2).call(weigh, 1, out=out, extra=1, **digits)
