"""The rule at a shape's real widths: a request has the same bits alone, batched, chunked, cached and resumed."""

import itertools
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from benchmarks.gpu_check.cut_models import model_of
from benchmarks.gpu_check.record import report, report_failure
from benchmarks.gpu_check.workload import RULE_CASES, WORKLOADS, Case, Workload, prompt
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import STEPS_IN_FLIGHT, Scheduler
from octavo_proto.steps import Sampling
from tests.support.in_process import load
from tests.support.outputs import each_output

_SAMPLING = Sampling(seed=7, temperature=2.0, top_p=0.95, logprobs=5)

Trace = dict[int, Any]  # by position: the token there, and its logprobs


class Rule:
    def __init__(self, workload: Workload, case: Case) -> None:
        self._sizes = sizes = workload.rule
        limits = {
            "max_model_len": 2 * sizes.prompt,
            "max_num_seqs": 1 + max(sizes.others),
            "max_num_batched_tokens": sizes.step_tokens,
            "kv_cache_memory_bytes": "2G" if workload.device == "cuda" else "4M",
        }
        flags = workload.flags | limits | {"load_format": "dummy"} | case.flags
        model = model_of(case.shape)
        self._runner, self._info = load(model, dtype=workload.dtype, hf_overrides=case.overrides, **flags)
        self._rng = random.Random(0)
        self._ids = itertools.count()  # the scheduler takes them for the order of arrival
        self._prompt = prompt(self._rng, sizes.prompt, self._info.vocab_size)

    def alone(self) -> Trace:
        """The only run with no prefix cache, which also changes what a recurrent layer does."""
        return self._trace(self._scheduler(prefix_caching=False))

    def other_ways(self, alone: Trace) -> Iterator[tuple[str, Trace]]:
        sizes = self._sizes
        for count in sizes.others:
            yield f"batched with {count}", self._trace(self._scheduler(), others=count)
        for budget in sizes.chunks:
            yield f"in chunks of {budget}", self._trace(self._scheduler(budget=budget), others=min(sizes.others) // 2)
        scheduler = self._scheduler()
        yield "filling the cache", self._trace(scheduler, is_scored=False)
        yield "cached", self._trace(scheduler, is_scored=False, is_cached=True)
        output = [alone[sizes.prompt + index][0] for index in range(sizes.new_tokens // 2)]
        yield "resumed", self._trace(self._scheduler(), is_scored=False, output=output)

    def _scheduler(self, budget: int = 0, prefix_caching: bool = True) -> Scheduler:
        self._runner.reset()
        capacity = replace(self._info.capacity, max_num_batched_tokens=budget or self._sizes.step_tokens)
        return Scheduler(capacity, prefix_caching=prefix_caching)

    def _other(self) -> Request:
        length = self._rng.randint(1, self._sizes.others_prompt)
        tokens = prompt(self._rng, length, self._info.vocab_size)
        max_length = length + self._rng.randint(1, self._sizes.new_tokens)
        return Request(next(self._ids), tokens, length, max_length, Sampling())

    def _trace(
        self,
        scheduler: Scheduler,
        others: int = 0,
        output: Sequence[int] = (),
        is_scored: bool = True,
        is_cached: bool = False,
    ) -> Trace:
        """A scored prompt shows every row of a large step, where attention would average a rare difference away."""
        length = len(self._prompt)
        sampling = replace(_SAMPLING, prompt_logprobs=1 if is_scored else None)
        before = [self._other() for _ in range(min(others, 3))]
        ours = Request(next(self._ids), [*self._prompt, *output], length, length + self._sizes.new_tokens, sampling)
        ours.scored = 1 if is_scored else None
        after = [self._other() for _ in range(others - len(before))]
        for request in [*before, ours, *after]:
            scheduler.add(request)

        scores: list[Any] = []
        outputs: list[Any] = []
        in_flight: deque[Any] = deque()
        while scheduler.requests:
            while len(in_flight) < STEPS_IN_FLIGHT and (step := scheduler.schedule()):
                in_flight.append(self._runner.launch(step))
            result = in_flight.popleft().wait()
            scores += [entry for chunk in result.prompt_logprobs for entry in chunk.tokens]
            outputs += [each for each in each_output(scheduler.update(result)) if each.request_id == ours.id]
        assert bool(ours.cached_tokens) == is_cached
        assert len(scores) == (length - 1 if is_scored else 0)
        assert len(output) + len(outputs) == self._sizes.new_tokens
        trace = {place: (self._prompt[place], entry) for place, entry in enumerate(scores, start=1)}
        return trace | {place: (each.token, each.logprobs) for place, each in enumerate(outputs, length + len(output))}


def main(device: str, name: str) -> None:
    rule = Rule(WORKLOADS[device], RULE_CASES[device][name])
    alone = rule.alone()
    for way, found in rule.other_ways(alone):
        differing = [place for place in found if found[place] != alone[place]]
        report(**{way: not differing})
        if differing:
            first = differing[0]
            report_failure(
                f"{way}: {len(differing)} of {len(found)} positions differ, the first at {first}\n"
                f"alone: {alone[first]}\nthere: {found[first]}"
            )
    logprobs = [entry.logprob for _, entry in alone.values()]
    assert all(-100 < logprob <= 0 for logprob in logprobs), "some logprobs are far off, or not finite"
    assert len(set(logprobs)) > len(logprobs) // 10, "the logprobs hardly vary, so that their equality shows nothing"


if __name__ == "__main__":
    main(*sys.argv[1:])
