"""Several residual streams."""

import torch

from octavo_worker.kernels.interface import NormWeights
from octavo_worker.kernels.streams import HyperSpec
from tests.support.gpu_launches.worker import rows


def launch_hyper_connections(worker):
    """With the widths of DeepSeek-V4-Flash and of V4-Pro: the first connection, a later one, and the end."""
    worker.case = "hyper-connections"
    for size in (4096,):
        norm = NormWeights(torch.empty(size), None, 1e-6)
        update = mixing = None
        for logits, rounds in ((24, 20), (24, 20), (4, 0)):
            spec = HyperSpec(4, torch.empty(logits, 4 * size), torch.empty(logits), 1e-6, 1e-6, rounds)
            _, update, mixing = worker.kernels.streams.mix_and_collapse(rows(1, 4 * size), update, mixing, spec, norm)


SETS = {"hyper_connections": launch_hyper_connections}
