"""Guessing with a checkpoint's own MTP head.

Its layer has a place in the model's KV pool and runs after every step, since it needs each token's hidden state. So it
shares cached prefixes, whose last position may have been computed with another next token: that can only cost a guess.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.mtp import MtpLayer
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.speculation.interface import Opening
from octavo_worker.speculation.on_device import DeviceDrafter, guess_cost, share_guesses
from octavo_worker.step.inputs import StepInputs


class MtpHead(NamedTuple):
    layer: MtpLayer
    hidden_size: int
    relative_size: float  # of a guess, to a step of the model


class MtpSpeculator:
    reads_tokens = False

    def __init__(self, head: MtpHead, kernels: Kernels, inputs: StepInputs, sampler: Sampler, longest: int) -> None:
        """`inputs` are the runner's: they still describe its step in `observe`, and are free in `propose`."""
        self._head = head
        self._kernels = kernels
        self._inputs = inputs
        self._sampler = sampler
        self._longest = longest
        max_requests = min(len(inputs.tables.history), inputs.max_tokens)
        self._hidden = torch.zeros(inputs.max_tokens, head.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._outputs = torch.zeros_like(self._hidden)  # for the tokens that were sampled from
        self._last_outputs: dict[DeviceDrafter, int] = {}  # of the last step
        self._forward = kernels.record(self._run_layer, max_rows=inputs.max_tokens)
        self._sample = kernels.record(self._run_head, max_rows=max_requests)
        self._sample(1)  # all padding, so that its kernels are compiled now

    def begin(self, row_index: int, request: NewRequest) -> DeviceDrafter:
        return DeviceDrafter(index=row_index)

    def observe(self, hidden: Tensor, sampled: Sequence[DeviceDrafter | None]) -> None:
        self._hidden[: len(hidden)].copy_(hidden)
        self._forward(len(hidden))
        self._last_outputs = {drafter: index for index, drafter in enumerate(sampled) if drafter}

    def propose(self, openings: dict[DeviceDrafter, Opening], room: int) -> list[int]:
        cost = guess_cost(self._head.relative_size, num_requests=len(openings), device=self._kernels.device)
        counts = dict.fromkeys(openings, 0)
        for drafter in filter(self._last_outputs.__contains__, openings):
            drafter.known, limit = openings[drafter]
            counts[drafter] = drafter.acceptance.best_length(min(self._longest, limit, room), cost)
            room -= counts[drafter]
        # Longest first, so that those who go on keep their places in the buffers.
        drafters = sorted(filter(counts.get, counts), key=counts.__getitem__, reverse=True)
        if drafters:
            self._gather_outputs(drafters)
            for depth in range(counts[drafters[0]]):
                self._guess([drafter for drafter in drafters if counts[drafter] > depth], depth)
        self._last_outputs = {}
        share_guesses(self._inputs.tables, counts)
        return list(counts.values())

    def _gather_outputs(self, drafters: list[DeviceDrafter]) -> None:
        """Each one's output after its last right guess goes to the front."""
        places = np.array([(drafter.index, self._last_outputs[drafter]) for drafter in drafters])
        rows, lasts = upload(torch.empty(places.shape, dtype=torch.int64, device=self._kernels.device), places).T
        self._outputs[: len(places)] = self._outputs.index_select(0, lasts - self._inputs.tables.verifier.wrong[rows])

    def _guess(self, drafters: list[DeviceDrafter], depth: int) -> None:
        for drafter in drafters:
            drafter.computed = drafter.known - 2 + depth
            drafter.length = drafter.computed + 1
        count, _ = self._inputs.stage((drafter, 1) for drafter in drafters)
        if depth:  # the first output is from `observe`
            self._hidden[:count].copy_(self._outputs[:count])
            self._forward(count)
        self._sample(count)

    def _run_layer(self, count: int) -> Results:
        inputs = self._inputs
        outputs = self._head.layer(
            inputs.tokens(count), following=inputs.next_tokens(count), hidden=self._hidden[:count]
        )
        self._kernels.scatter(outputs, slots=inputs.slots(count), out=self._outputs)
        return (outputs,)

    def _run_head(self, count: int) -> Results:
        logits = self._head.layer.decoder.head(self._outputs[:count])
        return (self._sampler.sample(logits, self._inputs.next_tokens(count)),)
