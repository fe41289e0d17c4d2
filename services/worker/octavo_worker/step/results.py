"""Reading a step's result back from the device."""

from dataclasses import dataclass, field

from octavo_proto.steps import StepResult
from octavo_worker.kernels.transfers import Download, Event
from octavo_worker.readouts.sampler import read_logprobs
from octavo_worker.readouts.scoring import PendingScores
from octavo_worker.step.rows import Row

_CAUSES = "its weights are damaged, or its activations overflow its --dtype"
NOT_FINITE = f"the model computed logits that are NaN or infinite: {_CAUSES}"
_VECTOR_NOT_FINITE = f"the model computed a vector that is NaN or infinite: {_CAUSES}"


@dataclass
class PendingResult:
    """A step that the device may still be running. Steps must be waited for in order."""

    sampled: list[Row] = field(default_factory=list)  # a row with a draft is here once more for each guess
    logprob_counts: dict[int, int] = field(default_factory=dict)  # by index into `sampled`
    dropped: set[int] = field(default_factory=set)  # indices into `sampled` of the rows that had no mask
    download: Download | None = None
    scores: list[PendingScores] = field(default_factory=list)
    pooled: list[Row] = field(default_factory=list)
    vectors: Download | None = None  # one for each of `pooled`
    failed: dict[int, str] = field(default_factory=dict)
    postponed: list[int] = field(default_factory=list)
    guesses: dict[int, int] = field(default_factory=dict)  # how many a row has, by its index
    wrong: Download | None = None  # how many of them the verifier found wrong, likewise
    copied: dict[int, bool] = field(default_factory=dict)
    end: Event | None = None  # also of a step that samples nothing, or the engine would run far ahead of the device
    _result: StepResult | None = None
    _kept: list[tuple[Row, list[int]]] = field(default_factory=list)  # the new tokens of each row with a drafter

    def is_ready(self) -> bool:
        return self.end is not None and self.end.is_done()

    def wait(self) -> StepResult:
        """Also tells each row's guide what was sampled."""
        if self._result is None:
            scores = [each.wait() for each in self.scores]
            self._result = StepResult(
                prompt_logprobs=scores,
                failed=self.failed,
                postponed=self.postponed,
                drafted=sum(self.guesses.values()),
                copied=self.copied,
            )
            if self.download:
                self._read_tokens(self.download, self._result)
            if self.vectors:
                self._read_vectors(self.vectors, self._result)
        return self._result

    def settle(self) -> None:
        """Take back the wrong guesses, and tell each row's drafter what was sampled."""
        self.wait()
        for row, tokens in self._kept:
            assert row.drafter
            drafted = self.guesses.get(row.index, 0)
            row.take_back(drafted + 1 - len(tokens))
            row.drafter.add(tokens, drafted=drafted)

    def _read_vectors(self, download: Download, result: StepResult) -> None:
        (vectors,) = download.wait()
        are_finite = vectors.isfinite().all(dim=1).tolist()
        for row, vector, is_finite in zip(self.pooled, vectors.numpy(), are_finite, strict=True):
            if is_finite:
                result.vectors[row.request_id] = vector.tobytes()
            else:
                result.failed[row.request_id] = _VECTOR_NOT_FINITE
                result.model_faults.append(row.request_id)
            result.ids.append(row.request_id)
            result.tokens.append(0)  # which only ends the request

    def _read_tokens(self, download: Download, result: StepResult) -> None:
        draws, *scores = download.wait()
        tokens, faults = draws.T.tolist()
        has_faults = any(faults)
        logprobs = read_logprobs(scores, self.logprob_counts)
        wrong = self.wrong.wait()[0].tolist() if self.wrong else []
        index = 0
        while index < len(tokens):
            if index in self.dropped:
                index += 1
                continue
            row = self.sampled[index]
            drafted = self.guesses.get(row.index, 0)
            accepted = drafted - wrong[row.index] if drafted else 0
            kept = tokens[index : index + accepted + 1]  # the token after the last right guess is sound too
            if has_faults and any(faults[index : index + len(kept)]):
                result.failed[row.request_id] = NOT_FINITE
                result.model_faults.append(row.request_id)
            if index in logprobs:
                result.logprobs |= {len(result.ids) + n: logprobs[index + n] for n in range(len(kept))}
            result.ids += [row.request_id] * len(kept)
            result.tokens += kept
            result.accepted += accepted
            if row.guide:
                row.guide.add(kept[0])  # a row with a guide has no guesses
            if row.drafter:
                self._kept.append((row, kept))
            index += drafted + 1
