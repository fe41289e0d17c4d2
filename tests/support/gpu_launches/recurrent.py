"""Recurrent layers."""

from dataclasses import replace

import torch

from octavo_worker.kernels.interface import Run, StateRuns
from octavo_worker.kernels.recurrence import DeltaSpec, StateCache
from tests.support.gpu_launches.worker import rows
from tests.support.kernels import make_batch


def launch_layer(worker, case, key_heads, value_heads, key_size, value_size, decays=1, **options):
    worker.case = case
    kernels = worker.kernels
    values = value_heads * value_size
    convolved = 2 * key_heads * key_size + values
    spec = DeltaSpec(
        key_heads,
        value_heads,
        key_size,
        value_size,
        convolution=torch.empty(4, convolved),
        decay_terms=torch.empty(2, value_heads * decays),
        norm_scale=torch.empty(values),
        epsilon=1e-6,
        **options,
    )
    integers = torch.zeros(1, len(Run._fields), dtype=torch.int32)
    states = StateRuns(*[integers] * 5, longest_draft=16)
    log = rows(1, spec.log_width)
    state = StateCache(pool=torch.empty(32, 1, 8192), first_line=0)
    for tokens in (1, 1024):
        batch = make_batch(kernels, [0] * tokens, range(tokens))
        batch = replace(batch, states=states)
        qkvz = rows(tokens, convolved + values)
        ba = rows(tokens, spec.ba_width)
        kernels.recurrent.delta_net(qkvz, qkvz[:, convolved:], ba, batch, spec, state, log)


def launch_delta_net(worker):
    """With the widths of Qwen3.5-27B."""
    launch_layer(worker, "delta net", 16, 48, 128, 128)


def launch_mamba(worker):
    """With the widths of Nemotron 3 Nano, and of Nemotron-H 47B, whose state and norm are the widest."""
    mamba = {"convolution_bias": torch.empty(128), "skips": torch.empty(128)}
    launch_layer(worker, "mamba", 8, 64, 128, 64, **mamba)
    launch_layer(worker, "wide mamba", 8, 256, 256, 64, **mamba)


def launch_kda(worker):
    """With the widths of GLM-5.3-Flash."""
    launch_layer(worker, "kda", 64, 64, 128, 128, decays=128, log_decay_bound=-5.0, sigmoid_gate=True)


SETS = {"delta_net": launch_delta_net, "mamba": launch_mamba, "kda": launch_kda}
