from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from octavo_proto.steps import Logprobs, NewRequest
from octavo_worker.kernels import sampling_tables as columns
from octavo_worker.kernels.interface import Batch, Kernels, TokenLogprobs
from octavo_worker.kernels.sampling_tables import SamplingTables
from octavo_worker.readouts.masks import mask_of, mask_words
from octavo_worker.step.transfers import upload

_GREEDY_BELOW = 1e-5
_SMALLEST, _LARGEST = 1e-30, 1e30  # well inside float32, in which the kernels divide by these


class Sampler:
    """Holds each request's parameters in its row and no other state.

    Penalties are counted from the history, and the noise is a hash of the seed and the position, so a request
    continues the same wherever it is resumed.
    """

    def __init__(self, kernels: Kernels, num_rows: int, vocab_size: int) -> None:
        self._kernels, self._vocab_size = kernels, vocab_size
        with kernels.device:
            self.tables = SamplingTables(
                floats=torch.zeros(num_rows, columns.NUM_FLOATS),
                integers=torch.zeros(num_rows, columns.NUM_INTEGERS, dtype=torch.int64),
                bias_tokens=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.int32),
                bias_values=torch.zeros(num_rows, MAX_LOGIT_BIASES),
                stop_tokens=torch.zeros(num_rows, MAX_STOP_TOKENS, dtype=torch.int32),
                masks=torch.empty(num_rows, mask_words(vocab_size), dtype=torch.int32),
            )

    def add(self, row: int, request: NewRequest) -> None:
        sampling, tables = request.sampling, self.tables
        floats = np.empty(columns.NUM_FLOATS)
        floats[columns.TEMPERATURE] = 0 if sampling.temperature < _GREEDY_BELOW else min(sampling.temperature, _LARGEST)
        floats[columns.TOP_P] = max(sampling.top_p, _SMALLEST)
        floats[columns.MIN_P] = sampling.min_p
        floats[columns.REPETITION_PENALTY] = min(max(sampling.repetition_penalty, _SMALLEST), _LARGEST)
        floats[columns.FREQUENCY_PENALTY] = sampling.frequency_penalty
        floats[columns.PRESENCE_PENALTY] = sampling.presence_penalty
        integers = np.empty(columns.NUM_INTEGERS, np.int64)
        integers[columns.SEED] = np.uint64(sampling.seed).view(np.int64)
        integers[columns.TOP_K] = sampling.top_k
        integers[columns.PROMPT_LENGTH] = request.prompt_length
        integers[columns.MIN_LENGTH] = request.prompt_length + (0 if request.grammar else sampling.min_tokens)
        integers[columns.NUM_BIASES] = len(sampling.logit_bias)
        integers[columns.NUM_STOPS] = len(sampling.stop_tokens)
        integers[columns.VOCAB_LIMIT] = sampling.vocab_limit
        integers[columns.IS_MASKED] = bool(request.grammar or sampling.allowed_tokens)
        if sampling.allowed_tokens:
            self.set_mask(row, mask_of(sampling.allowed_tokens, self._vocab_size))
        for table, values in (
            (tables.floats, floats),
            (tables.integers, integers),
            (tables.bias_tokens, list(sampling.logit_bias)),
            (tables.bias_values, list(sampling.logit_bias.values())),
            (tables.stop_tokens, sampling.stop_tokens),
        ):
            if len(values):
                upload(table[row, : len(values)], values)

    def set_mask(self, row: int, mask: np.ndarray) -> None:
        upload(self.tables.masks[row], mask)

    def sample(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._kernels.sample(logits, batch, self.tables)

    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Mapping[int, int]) -> TokenLogprobs:
        """The model's own, before any edit, for the rows in `counts`."""
        rows = upload(torch.empty(len(counts), dtype=torch.int64, device=logits.device), list(counts))
        return self._kernels.logprobs(logits.index_select(0, rows), tokens.index_select(0, rows), max(counts.values()))


def read_logprobs(found: Sequence[Tensor], counts: Mapping[int, int]) -> dict[int, Logprobs]:
    """From what `Sampler.logprobs` gave, once it is on the host."""
    rows = zip(counts.items(), *(column.tolist() for column in found), strict=True)
    return {
        index: Logprobs(logprob, rank, top_tokens[:count], top_logprobs[:count])
        for (index, count), logprob, rank, top_tokens, top_logprobs in rows
    }
