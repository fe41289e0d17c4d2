"""Drafting with a checkpoint's own MTP head.

Its layer has a place in the model's KV pool and runs after every step, since it needs each token's hidden state. So it
shares cached prefixes, whose last position may have been computed with another next token: that can only cost a draft.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.kernels.interface import Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.mtp import MtpLayer
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.llama import Llama
from octavo_worker.settings import SpeculativeConfig, WorkerSettings
from octavo_worker.speculation.interface import DraftContext, LoadedSpeculator, Method, Opening, Target
from octavo_worker.speculation.on_device import USUAL_LONGEST, Acceptance, DeviceDrafter, DeviceSpeculator


def has_mtp_head(target: Target) -> bool:
    names = target.config.mtp_names if isinstance(target.config, Llama) else None
    return names is not None and target.builder.weights.has_layer(names.projection)


def _check(settings: WorkerSettings, speculation: SpeculativeConfig, files: ModelFiles, config: ModelConfig) -> None:
    if not (isinstance(config, Llama) and config.mtp_names):
        raise StartupError(f"--speculative-config: the method mtp is not implemented for {config.architecture}")


def _load(settings: WorkerSettings, speculation: SpeculativeConfig, target: Target) -> LoadedSpeculator:
    config = target.config
    assert isinstance(config, Llama) and config.mtp_names
    names = config.mtp_names
    if not has_mtp_head(target):
        raise StartupError(f"--speculative-config: {target.name} has no MTP head, since it lacks {names.projection}")
    layer = config.build_mtp(target.builder, target.model, names)
    table = config.vocab_size * config.hidden_size
    head_share = table / (table + sum(config.parameters.by_layer.values()))
    relative_size = head_share + (1 - head_share) / config.num_hidden_layers
    longest = speculation.num_speculative_tokens or USUAL_LONGEST
    return LoadedSpeculator(partial(MtpSpeculator, layer, relative_size), longest, caches=layer.decoder.caches)


MTP = Method(_load, _check)


class MtpSpeculator(DeviceSpeculator[DeviceDrafter]):
    """It uses the runner's inputs, which still describe the step in `observe`, and are free in `propose`."""

    def __init__(self, layer: MtpLayer, relative_size: float, context: DraftContext) -> None:
        super().__init__(context, context.step.inputs, relative_size)
        max_tokens = self._inputs.max_tokens
        self._layer = layer
        self._hidden = context.step.new_hidden(max_tokens)
        self._outputs = context.step.new_hidden(max_tokens)  # for the tokens that were sampled from
        self._last_outputs: dict[DeviceDrafter, int] = {}  # of the last step
        self._forward = self._kernels.record(self._run_layer, max_rows=max_tokens)
        self._sample = self._kernels.record(self._run_head, max_rows=min(len(self._history), max_tokens))
        self._sample(1)  # all padding, so that its kernels are compiled now

    def begin(self, row_index: int, request: NewRequest) -> DeviceDrafter:
        return DeviceDrafter(index=row_index, acceptance=Acceptance(self._acceptance))

    def observe(self, hidden: Tensor, sampled: Sequence[DeviceDrafter]) -> None:
        self._hidden[: len(hidden)].copy_(hidden)
        self._forward(len(hidden))
        self._last_outputs = {drafter: index for index, drafter in enumerate(sampled)}

    def chances(self, drafter: DeviceDrafter, opening: Opening) -> list[float]:
        return super().chances(drafter, opening) if drafter in self._last_outputs else []

    def propose(self, openings: dict[DeviceDrafter, Opening]) -> list[int]:
        lengths = {}
        for drafter, opening in openings.items():
            drafter.known, lengths[drafter] = opening
        # Longest first, so that those who go on keep their places in the buffers.
        drafters = sorted(lengths, key=lengths.__getitem__, reverse=True)
        self._gather_outputs(drafters)
        for depth in range(lengths[drafters[0]]):
            self._draft([drafter for drafter in drafters if lengths[drafter] > depth], depth)
        self._last_outputs = {}
        return self._share(lengths)

    def _gather_outputs(self, drafters: list[DeviceDrafter]) -> None:
        """Each one's output after its last accepted token goes to the front."""
        places = np.array([(drafter.index, self._last_outputs[drafter]) for drafter in drafters])
        rows, lasts = upload(torch.empty(places.shape, dtype=torch.int64, device=self._kernels.device), places).T
        self._outputs[: len(places)] = self._outputs.index_select(0, lasts - self._verifier.num_rejected[rows])

    def _draft(self, drafters: list[DeviceDrafter], depth: int) -> None:
        for drafter in drafters:
            drafter.computed = drafter.known - 2 + depth
            drafter.length = drafter.computed + 1
        count = self._stage(dict.fromkeys(drafters, 1)).num_tokens
        if depth:  # the first output is from `observe`
            self._hidden[:count].copy_(self._outputs[:count])
            self._forward(count)
        self._sample(count)

    def _run_layer(self, count: int) -> Results:
        inputs = self._inputs
        outputs = self._layer(inputs.tokens(count), following=inputs.next_tokens(count), hidden=self._hidden[:count])
        self._kernels.scatter(outputs, inputs.sample_indices(count), out=self._outputs)
        return (outputs,)

    def _run_head(self, count: int) -> Results:
        logits = self._layer.decoder.head(self._outputs[:count])
        return (self._sampler.sample_draft(logits, self._inputs.next_tokens(count)),)
