"""Recurrent layers."""

from dataclasses import replace

import torch

from octavo_worker.kernels.interface import (
    StateRuns,
)
from octavo_worker.kernels.recurrence import DeltaSpec, StateCache
from tests.support.gpu_launches.worker import rows
from tests.support.kernels import make_batch


def launch_delta_net(worker):
    """With the widths of Qwen3.5-27B."""
    worker.case = "delta net"
    kernels = worker.kernels
    table = torch.empty(1, 128)
    integers = torch.zeros(1, 5, dtype=torch.int32)
    spec = DeltaSpec(16, 48, 128, 128, torch.empty(4, 10240), decay_terms=table, norm_scale=table, epsilon=1e-6)
    state = StateCache(pool=torch.empty(32, 1, 8192), first_line=0)
    for tokens in (1, 1024):
        batch = make_batch(kernels, [0] * tokens, range(tokens))
        batch = replace(batch, states=StateRuns(pages=integers, runs=integers, stops=integers))
        kernels.recurrent.delta_net(rows(tokens, 16384), rows(tokens, 96), batch, spec, state)


SETS = {"delta_net": launch_delta_net}
