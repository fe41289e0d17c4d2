"""Rotary tables, and the functions that they are made with."""

import math
import os
import subprocess
import sys

import pytest
import torch

from octavo_worker.layers import portable_math
from octavo_worker.layers.rotary import PlainRope, QueryGrowth, rotary_table

_PRINT_DIGEST = """
import hashlib, torch
from octavo_worker.layers import portable_math, rotary as r

original = {"original_max_position_embeddings": 100}
ropes = [
    r.PlainRope(rope_theta=1e6),
    r.LinearRope(rope_type="linear", factor=3),
    r.Llama3Rope(rope_type="llama3", factor=7, low_freq_factor=1, high_freq_factor=4, **original),
    r.YarnRope(rope_type="yarn", factor=40, truncate=False, **original),
    r.ProportionalRope(rope_type="proportional", partial_rotary_factor=0.25),
]
tables = [r.rotary_table(rope, head_size, 3000) for rope in ropes for head_size in (96, 128)]
tables.append(r.QueryGrowth(llama_4_scaling_beta=0.1, **original).factors(30_000))
tables.append(portable_math.exp(torch.arange(-500, 500) / 77))
print(hashlib.sha256(b"".join(table.numpy().tobytes() for table in tables)).hexdigest())
"""


def test_tables_have_the_same_bits_with_no_vector_instructions(capsys):
    exec(_PRINT_DIGEST, {})
    plain_cpu = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA"}
    there = subprocess.check_output([sys.executable, "-c", _PRINT_DIGEST], env=os.environ | plain_cpu, text=True)
    assert there == capsys.readouterr().out


def test_a_table_is_within_a_rounding_of_the_float32_angles_cosines_and_sines():
    length = 2**20 + 3
    frequencies = 1 / torch.tensor([1.0, 10.0, 100.0, 1000.0])
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies).double()
    table = rotary_table(PlainRope(), 8, length)
    assert (table - torch.cat([angles.cos(), angles.sin()], dim=1)).abs().max() < 2**-25 + 1e-9
    assert table[0].tolist() == [1] * 4 + [0] * 4


def test_queries_grow_with_each_whole_original_context():
    factors = QueryGrowth(llama_4_scaling_beta=0.5, original_max_position_embeddings=2).factors(5)
    assert factors.tolist() == pytest.approx([1 + 0.5 * math.log(count) for count in (1, 1, 2, 2, 3)])


def test_exp_is_rounded_once_and_passes_damage_on():
    values = torch.cat([5 * torch.randn(200), torch.tensor([0, 1e30, -1e30, math.inf, math.nan])])
    torch.testing.assert_close(portable_math.exp(values), values.double().exp().float(), rtol=0, atol=0, equal_nan=True)
