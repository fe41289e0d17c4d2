"""A worker whose kernels are compiled and never run."""

from dataclasses import replace
from unittest.mock import patch

import torch

from benchmarks.gpu_check.cut_models import model_of
from octavo_worker.kernels.interface import Quantized
from octavo_worker.kernels.triton import backend, graphs
from octavo_worker.kernels.triton.products import packing
from octavo_worker.kernels.triton.products.operands import Fp8Matrix
from octavo_worker.parallel.shard import Shard
from octavo_worker.startup import devices
from octavo_worker.startup import load as startup
from octavo_worker.startup.memory import MemoryShare
from tests.support.in_process import load

TYPE = torch.bfloat16


class UnlaunchedKernels(backend.TritonKernels):
    def pack_experts(self, experts, count, outputs, inputs):
        first_chunk = next(iter(next(iter(experts))))
        return self.unwritten(outputs, inputs, getattr(first_chunk, "coding", None), count)

    def unwritten(self, outputs, inputs, coding=None, count=None):
        """With a `count`, a stack."""
        first = Quantized(torch.empty(1, inputs * coding.code.bits // 32), None, coding) if coding else torch.empty(0)
        with patch.object(torch, "zeros", torch.empty):
            stack = packing._empty_stack(first, (count or 1, outputs, inputs), self.memory, TYPE, self._fp8_products)
        if isinstance(stack, Fp8Matrix) and not coding.has_row_scales and outputs % (2 * packing.BLOCK) == 0:
            stack = replace(stack, block_scales=stack.scales[..., 0])
        return stack if count else packing.first_of(stack)

    def sample(self, logits, batch, tables):
        """The host reads the result as token ids."""
        return super().sample(logits, batch, tables).zero_()


class StandInDevice(devices.Cpu):
    step_tokens = devices.Cuda.step_tokens
    block_size = devices.Cuda.block_size

    def __init__(self, kernels):
        super().__init__(MemoryShare(Shard(), folder=None), threads=1)
        self._kernels = kernels

    def kernels(self, dtype, fp8_products):
        return self._kernels


class Worker:
    def __init__(self, chip):
        self.kernels = UnlaunchedKernels(
            torch.device("cpu"), TYPE, chip, fp8_products=True, make_graphs=graphs.stand_in_graphs
        )
        self.case = ""  # what the next compilation is reported under
        self.is_serving = False
        self.shared_memory_left = None  # a kernel that needs more fails, as Triton's launch would

    def load(self, shape, **flags):
        self.case = shape
        with (
            patch.object(startup, "choose_device", lambda *_: StandInDevice(self.kernels)),
            patch.object(startup, "check_fit"),  # weights that are never written take no memory
            patch.object(startup.RandomWeights, "read", lambda _, name, *shape, **__: torch.empty(shape, dtype=TYPE)),
        ):
            return load(model_of(shape), load_format="dummy", kv_cache_memory_bytes="1G", **flags)

    def serve_layer(self, case, layer):
        """Its launches at start-up, and then at other batch sizes."""
        self.case = case
        replay = self.kernels.record(layer, 8192)
        self.is_serving = True
        for tokens in (2, 3, 16, 17, 64, 65, 256, 257, 513, 1024, 1025, 2049, 8191):
            replay(tokens)
        self.is_serving = False


def rows(count, width):
    return torch.empty(count, width, dtype=TYPE)
