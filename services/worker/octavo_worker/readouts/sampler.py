"""Each request's sampling parameters on the device, and the kernels that use them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS
from octavo_proto.sampling import PARAMETERS
from octavo_proto.steps import Logprobs, NewRequest, Sampling
from octavo_worker.kernels.backend import Kernels
from octavo_worker.kernels.interface import Batch, TokenLogprobs
from octavo_worker.kernels.sampling_tables import FLOAT_COLUMNS, INTEGER_COLUMNS, SamplingTables, mask_of, mask_words
from octavo_worker.kernels.transfers import upload
from octavo_worker.readouts.guides import needs_guide
from octavo_worker.settings import LogprobsMode

_GREEDY_BELOW = 1e-5  # a temperature
# Parameters come as float64, and the kernels divide by them in float32. These are well inside its range.
_SMALLEST = 1e-30
_LARGEST = 1e30


def _float_row(sampling: Sampling) -> np.ndarray:
    values = {}
    for name in FLOAT_COLUMNS:
        value = min(getattr(sampling, name), _LARGEST)
        is_positive = PARAMETERS[name].above == 0  # so it must not round to 0
        values[name] = max(value, _SMALLEST) if is_positive else value
    if values["temperature"] < _GREEDY_BELOW:
        values["temperature"] = 0
    return np.array([values[name] for name in FLOAT_COLUMNS], np.float64)


def _integer_row(request: NewRequest) -> np.ndarray:
    sampling = request.sampling
    min_tokens = 0 if needs_guide(request) else sampling.min_tokens  # a guide may allow nothing but an end token
    values = {
        **{name: getattr(sampling, name) for name in INTEGER_COLUMNS if name in PARAMETERS},
        "seed": np.uint64(sampling.seed).view(np.int64),  # the same bits, since the table is signed
        "prompt_length": request.prompt_length,
        "min_length": request.prompt_length + min_tokens,
        "num_biases": len(sampling.logit_bias),
        "num_stops": len(sampling.stop_tokens),
        "vocab_limit": sampling.vocab_limit,
        "is_masked": bool(sampling.allowed_tokens),
    }
    return np.array([values[name] for name in INTEGER_COLUMNS], np.int64)


class Sampler:
    """Holds each request's parameters in its row and no other state.

    Penalties are counted from the history, and the noise is a hash of the seed and the position, so a request
    continues the same wherever it is resumed.
    """

    def __init__(
        self,
        kernels: Kernels,
        num_rows: int,
        vocab_size: int,
        num_samples: int = 0,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        num_samples = max(num_samples, num_rows)
        is_processed = logprobs_mode in ("processed_logprobs", "processed_logits")
        self._gives_logits = logprobs_mode in ("raw_logits", "processed_logits")
        self._kernels = kernels
        self._has_masks = False
        self._vocab_size = vocab_size
        with kernels.device:
            self.tables = SamplingTables(
                floats=torch.zeros(num_rows, len(FLOAT_COLUMNS)),
                integers=torch.zeros(num_rows, len(INTEGER_COLUMNS), dtype=torch.int64),
                bias_tokens=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.int32),
                bias_values=torch.zeros(num_rows, MAX_LOGIT_BIASES),
                stop_tokens=torch.zeros(num_rows, MAX_STOP_TOKENS, dtype=torch.int32),
                masks=torch.empty(num_rows + num_samples, mask_words(vocab_size), dtype=torch.int32),
                guide_rows=torch.zeros(num_samples, dtype=torch.int32),
                processed=torch.empty(num_samples, vocab_size) if is_processed else None,
            )
        self._unguided = replace(self.tables, guide_rows=self.tables.guide_rows.clone(), processed=None)

    def add(self, row: int, request: NewRequest) -> None:
        sampling = request.sampling
        tables = self.tables
        if sampling.allowed_tokens:
            upload(tables.masks[row], mask_of(sampling.allowed_tokens, self._vocab_size))
        for table, values in (
            (tables.floats, _float_row(sampling)),
            (tables.integers, _integer_row(request)),
            (tables.bias_tokens, list(sampling.logit_bias)),
            (tables.bias_values, list(sampling.logit_bias.values())),
            (tables.stop_tokens, sampling.stop_tokens),
        ):
            if len(values):
                upload(table[row, : len(values)], values)

    def set_masks(self, masks: Mapping[int, np.ndarray]) -> None:
        """The guides' masks for this step, by sample."""
        if not (masks or self._has_masks):
            return
        self._has_masks = bool(masks)
        first = len(self.tables.floats)
        rows = np.zeros(len(self.tables.guide_rows), np.int32)
        rows[list(masks)] = first + np.arange(len(masks))
        upload(self.tables.guide_rows, rows)
        if masks:
            upload(self.tables.masks[first : first + len(masks)], np.array(list(masks.values())))

    def sample(self, logits: Tensor, batch: Batch) -> Tensor:
        return self._kernels.sample(logits, batch, self.tables)

    def sample_draft(self, logits: Tensor, batch: Batch) -> Tensor:
        """With no guide's mask, since a guide has not yet seen the tokens that a draft follows."""
        return self._kernels.sample(logits, batch, self._unguided)

    def logprobs(self, logits: Tensor, tokens: Tensor, counts: Mapping[int, int]) -> TokenLogprobs:
        """Of the last `sample`. `counts` has the rows that want them, and how many each."""
        logits = logits if self.tables.processed is None else self.tables.processed
        rows = upload(torch.empty(len(counts), dtype=torch.int64, device=logits.device), list(counts))
        return self.score(logits.index_select(0, rows), tokens.index_select(0, rows), max(counts.values()))

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs:
        """Each row's token and its `count` likeliest, as logprobs or as logits."""
        if self.tables.processed is not None:
            logits = logits.float()  # so that a prompt's need no kernel that the warm-up did not compile
        found = self._kernels.logprobs(logits, tokens, count)
        if not self._gives_logits:
            return found
        own, top = (logits.gather(1, each.long()).float() for each in (tokens[:, None], found.top_tokens))
        return found._replace(logprobs=own[:, 0], top_logprobs=top)


def read_logprobs(found: Sequence[Tensor], counts: Mapping[int, int]) -> dict[int, Logprobs]:
    """From what `Sampler.logprobs` gave, once it is on the host."""
    if not counts:
        return {}
    logprobs, ranks, top_tokens, top_logprobs = found
    # Every row is as wide as the widest, so each is cut before it becomes Python's numbers.
    rows = zip(
        counts.items(),
        logprobs.tolist(),
        ranks.tolist(),
        top_tokens.numpy(force=True),
        top_logprobs.numpy(force=True),
        strict=True,
    )
    return {
        index: Logprobs(
            logprob=logprob, rank=rank, top_tokens=tokens[:count].tolist(), top_logprobs=values[:count].tolist()
        )
        for (index, count), logprob, rank, tokens, values in rows
    }
