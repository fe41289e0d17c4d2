"""Running the model for one step after another."""

from collections import deque
from collections.abc import Callable

import torch

from octavo_proto.steps import Capacity, GrammarSource, NewRequest, Sampling, Step
from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.kernels.interface import Kernels, Results
from octavo_worker.kernels.transfers import Download, Event
from octavo_worker.layers.decoder import Model
from octavo_worker.offload.copier import Copier
from octavo_worker.readouts.grammars import GrammarCompiler, Parser
from octavo_worker.readouts.guides import Guide, needs_guide
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.readouts.scoring import Scorer
from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.draft_model import Draft
from octavo_worker.speculation.mtp import MtpHead
from octavo_worker.step.adapters import AdapterInputs
from octavo_worker.step.guessing import Guessing
from octavo_worker.step.images import ImageInputs
from octavo_worker.step.inputs import StepInputs
from octavo_worker.step.masking import Masking
from octavo_worker.step.pooling_runner import PoolingRunner
from octavo_worker.step.resources import Loader, Resources
from octavo_worker.step.results import PendingResult
from octavo_worker.step.rows import RequestRows, Work
from octavo_worker.step.states import StateInputs

_MAX_SCORED_ROWS = 64


class ModelRunner:
    """Runs steps: all scheduled tokens as one flat batch, then logits and sampling for the rows that need them.

    A sampled token goes into its request's row on the device, where the next step reads it. So a step does not
    wait for the one before, unless a guide or a speculator needs those tokens on the host.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        capacity: Capacity,
        hidden_size: int,
        vocab_size: int,
        loads: Resources,
        speculation: SpeculativeConfig | None = None,
        draft: Draft | MtpHead | None = None,
        adapters: AdapterBank | None = None,
        make_images: Callable[[int], ImageInputs] | None = None,
    ) -> None:
        """`make_images` is given the most tokens in a step."""
        self.resources = loads
        self.copier: Copier | None = None  # given once the pool is final
        self._model = model
        self._kernels = kernels
        self._max_tokens = capacity.max_num_batched_tokens
        self._max_requests = min(capacity.max_num_seqs, self._max_tokens)
        self._max_sampled = min(capacity.max_num_seqs + capacity.max_draft_tokens, self._max_tokens)
        self._rows = RequestRows(capacity, kernels.device)
        self._sampler = Sampler(kernels, capacity.max_num_seqs, vocab_size)
        self._vocab_size = vocab_size
        loads.loaders[GrammarSource] = Loader(GrammarCompiler(vocab_size).start)
        self._masking = Masking(self._sampler)
        self._states = StateInputs(self._rows, capacity, kernels.device) if capacity.state_blocks else None
        # Right guesses that are computed again come on top of the engine's budget.
        self._most_repeated = self._max_sampled if self._states and speculation else 0
        max_rows = self._max_tokens + self._most_repeated
        self._images = make_images(max_rows) if make_images else None
        self._adapters = AdapterInputs(adapters, kernels, loads, self._rows, max_rows) if adapters else None
        self._inputs = StepInputs(
            tables=self._rows.tables,
            max_tokens=max_rows,
            tile_sizes=model.tile_sizes,
            states=self._states.runs if self._states else None,
            device=kernels.device,
        )
        self._guessing = None
        if speculation:
            self._guessing = Guessing(
                config=speculation,
                draft=draft,
                kernels=kernels,
                rows=self._rows,
                inputs=self._inputs,
                sampler=self._sampler,
                has_states=self._states is not None,
            )
        # The hidden states that are sampled from: the first recording leaves them here for the second.
        self._last_hidden = torch.zeros(self._max_sampled, hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._scorer = Scorer(
            kernels=kernels,
            head=model.head,
            history=self._rows.history,
            max_rows=min(_MAX_SCORED_ROWS, self._max_sampled),
        )
        self._unread: deque[PendingResult] = deque()  # oldest first
        self._forward = kernels.record(self._run_model, max_rows=max_rows)
        # A recording of its own, so that a step with no adapter pays nothing for them.
        self._forward_adapted = kernels.record(self._run_adapted, max_rows=max_rows) if adapters else self._forward
        self._sample = kernels.record(self._run_head, max_rows=self._max_sampled)

    def warm_up(self, largest: bool = False) -> None:
        """Run every kernel, so that none is compiled while a request waits. The largest step shows the peak memory."""
        request_ids = range(self._max_requests if largest else 1)
        if largest:
            self._forward_adapted(self._max_tokens)  # all padding
        requests = [
            NewRequest(
                id=request_id,
                tokens=[0],
                prompt_length=1,
                computed=0,
                blocks=[[0]] * self._rows._num_groups,
                sampling=Sampling(logprobs=1),
                max_length=2,
            )
            for request_id in request_ids
        ]
        self.launch(Step(new=requests, counts=dict.fromkeys(request_ids, 1))).wait()
        self.reset()

    def progress(self) -> int | None:
        return self._kernels.progress()

    def reset(self) -> None:
        self._unread.clear()
        self._rows.clear()
        if self._guessing:
            self._guessing.reset()
        if self.copier:
            self.copier.reset()
        self.resources.reset()
        if self._adapters:
            self._adapters.reset()

    def launch(self, step: Step) -> PendingResult:
        """Give the device a step. On a GPU, this returns before the step has run."""
        while self._unread and self._unread[0].is_ready():
            self._unread.popleft().wait()
        self._update_rows(step)
        work = [(self._rows.by_id[request_id], count) for request_id, count in step.counts.items()]
        pending = PendingResult(copied=self.copier.run(step) if self.copier else {})
        work = self._masking.before_model(work, pending)
        if self._guessing:
            work = self._guessing.extend(work, pending, room=self._room_for_guesses)
        if self._states:
            if self._guessing:
                work = [(row, row.rewind_to_state() + count) for row, count in work]
            self._states.stage(work, step)
        if self._images:
            self._images.stage(work)
        forward = self._forward_adapted if self._adapters and self._adapters.stage(work) else self._forward
        starts = [row.computed for row, _ in work]  # before staging advances them
        num_tokens, pending.sampled = self._inputs.stage(work)
        if num_tokens:
            if not self._unread:
                self._masking.start_slow_masks(pending.sampled)
            (hidden,) = forward(num_tokens)
            if pending.sampled:
                self._choose_tokens(work, pending)
            pending.scores += self._scorer.score(work, starts=starts, hidden=hidden)
            if self._guessing:
                self._guessing.observe(hidden[:num_tokens], pending.sampled)
        pending.end = Event(self._kernels.device)
        self._unread.append(pending)
        return pending

    def _update_rows(self, step: Step) -> None:
        for row, request in self._rows.update(step):
            self._sampler.add(row.index, request)
            if self._images:
                self._images.add(row, request, history=self._rows.history)
            if needs_guide(request):
                parser = Parser(self.resources[request.grammar], self._vocab_size) if request.grammar else None
                row.guide = Guide(request=request, parser=parser, vocab_size=self._vocab_size)
            if self._guessing:
                self._guessing.add(row, request)

    def _catch_up(self) -> None:
        """Wait for the earlier steps, so that every row's guide has seen all its tokens."""
        while self._unread:
            self._unread.popleft().wait()

    def _room_for_guesses(self, work: Work) -> int:
        room = min(self._max_tokens - sum(count for _, count in work), self._max_sampled - len(work))
        if not self._states:
            return room
        in_step = {row.index for row, _ in work}
        others = (row for row in self._rows.by_id.values() if row.index not in in_step)
        return min(room, self._most_repeated - sum(max(row.computed - row.absorbed, 0) for row in others))

    def _choose_tokens(self, work: Work, pending: PendingResult) -> None:
        if any(row.guide for row in pending.sampled):
            self._catch_up()  # while the device runs this step's forward pass
            self._masking.before_sampling(work, pending)
        for index, row in enumerate(pending.sampled):
            if row.is_waiting:
                pending.dropped.add(index)
            elif row.logprobs is not None:
                pending.logprob_counts[index] = row.logprobs
        if self._guessing:
            logits, draws = self._guessing.sample_and_check(self._sample, pending)
        else:
            logits, draws = self._sample(len(pending.sampled))
        results = [draws[: len(pending.sampled)]]
        if pending.logprob_counts:
            results += self._sampler.logprobs(logits, tokens=draws[:, 0], counts=pending.logprob_counts)
        pending.download = Download(results)

    def _run_model(self, count: int) -> Results:
        batch = self._inputs.tokens(count)
        hidden = self._model(self._images.extend(batch) if self._images else batch)
        self._kernels.scatter(hidden, slots=self._inputs.slots(count), out=self._last_hidden)
        return (hidden,)

    def _run_adapted(self, count: int) -> Results:
        assert self._adapters
        with self._adapters.routed(self._inputs.tokens(count)):
            return self._run_model(count)

    def _run_head(self, count: int) -> Results:
        logits = self._model.head(self._last_hidden[:count])
        return logits, self._sampler.sample(logits, self._inputs.sampled_tokens(count))


Runner = ModelRunner | PoolingRunner
