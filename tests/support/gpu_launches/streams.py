"""Several residual streams."""

import torch

from octavo_worker.kernels.interface import NormWeights
from octavo_worker.kernels.streams import HyperSpec, NgramTable
from tests.support.gpu_launches.worker import TYPE, rows
from tests.support.kernels import make_batch


def launch_hyper_connections(worker):
    """The first connection, a later one and the end, with the widths of DeepSeek-V4-Flash and of a wider model."""
    worker.case = "hyper-connections"
    for size in (4096, 7168):
        norm = NormWeights(torch.empty(size), None, 1e-6)
        update = mixing = None
        for logits, rounds in ((24, 20), (24, 20), (4, 0)):
            spec = HyperSpec(4, torch.empty(logits, 4 * size), torch.empty(logits), 1e-6, 1e-6, rounds)
            _, update, mixing = worker.kernels.streams.mix_and_collapse(rows(1, 4 * size), update, mixing, spec, norm)


def launch_gated_streams(worker):
    """With the widths of Qwen3.8-Flash-Next."""
    worker.case = "gated streams"
    kernels = worker.kernels
    streams = rows(1, 10240)
    norm = NormWeights(torch.empty(10240), None, 1e-6)
    low_rank, gates = kernels.linear(streams, kernels.unwritten(324, 10240)).tensor_split([320], dim=1)
    kernels.activate(low_rank, "silu", gated=False)
    kernels.streams.add_and_norm(streams, None, None, 4, norm)
    kernels.streams.add_and_norm(streams, rows(1, 2560), gates, 4, norm)
    kernels.streams.gated_sum(streams, streams, 4)
    kernels.streams.gate_by_match(streams, streams, rows(1, 2560))
    for dtype in (TYPE, torch.float8_e4m3fn):
        table = NgramTable(kernels.new_pages(32, 160, dtype), 1.0, torch.empty(16, 5, dtype=torch.int64), 248044)
        kernels.streams.embed_ngrams(make_batch(kernels, [0], [0]), table)


SETS = {"hyper_connections": launch_hyper_connections, "gated_streams": launch_gated_streams}
