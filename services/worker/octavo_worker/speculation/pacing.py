"""How many draft tokens each request gets, for the most tokens in a given time.

Ranks must decide alike, even on different CPUs. So they agree on their timings, and use only IEEE's basic operations.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from octavo_worker.parallel.collectives import Agreement

# What one more token adds to a step, as a share of a step of one token. A first guess, until it is measured.
_TOKEN_COST = {"cpu": 0.06, "cuda": 0.004}
_LEARNING_RATE = 0.25
# Of the way back to the first guess, with each agreement. Or a cost that came out too high would never be tried again.
_FORGETTING = 0.004
_WORST_SURPRISE = 0.4  # of a step's time; more than that is likely another process's doing
_STEPS_AN_AGREEMENT = 4
# Steps of one size teach nothing, so after a run of them one draft is halved. The runs grow up to this length.
_LONGEST_RUN = 48


class Timing(NamedTuple):
    """Of one step."""

    tokens: int
    passes: int  # of a drafting model, before it
    is_like_last: bool  # it differs from the step before only in its drafts, so the two can be compared
    drafting_us: int
    step_us: int


class Choice(NamedTuple):
    """By request."""

    speculators: list[int]
    lengths: list[int]
    passes: int


class Pacer:
    """Costs are shares of a step of one token. They come from steps that follow each other, so a slow drift cancels."""

    def __init__(self, device: torch.device, max_tokens: int, pass_cost: float, tokens_per_pass: int) -> None:
        self._first_token_cost = _TOKEN_COST[device.type]
        self._first_pass_cost = self._pass_cost = pass_cost
        self._tokens_per_pass = tokens_per_pass
        # Tokens share a cost in bands, two to each doubling of their number: 2, 3, 4 and 5, 6 and 7, 8 to 11, ...
        starts = [first << doublings for doublings in range(max_tokens.bit_length()) for first in (2, 3)]
        self._bands = np.searchsorted(starts, np.arange(max_tokens + 1), side="right")
        self._token_costs = np.full(self._bands[-1] + 1, self._first_token_cost)
        self._agreement = Agreement()
        self._timings: list[Timing] = []
        self._last_count = 0  # of draft tokens
        self._run = 0  # steps with that many
        self._longest_run = 2
        self._sum_costs()

    def choose(self, chances: np.ndarray, num_tokens: int, room: int) -> Choice:
        """`chances` is [speculators, requests, depth], for a step that has `num_tokens` with no drafts.

        Only the first speculator may have a model, whose passes serve all requests at once.
        """
        choice = self._fastest(chances, num_tokens, room)
        count = sum(choice.lengths)
        self._run = self._run + 1 if count == self._last_count else 0
        self._last_count = count
        if not count or self._run < self._longest_run:
            return choice
        self._run = 0
        self._longest_run = min(self._longest_run + 1, _LONGEST_RUN)
        return self._fastest(chances, num_tokens, room=count // 2)

    def _fastest(self, chances: np.ndarray, num_tokens: int, room: int) -> Choice:
        _, num_requests, depth = chances.shape
        best = Choice([0] * num_requests, [0] * num_requests, passes=0)
        best_speed = num_tokens / self._step_costs[num_tokens]
        most_passes = -(-int(chances[0].any(axis=0).sum()) // self._tokens_per_pass) if self._first_pass_cost else 0
        for passes in range(most_passes + 1):
            offered = chances.copy()
            if self._first_pass_cost:
                offered[0, :, passes * self._tokens_per_pass :] = 0
            speculators = offered.cumsum(axis=2)[:, :, -1].argmax(axis=0)
            gains = offered[speculators, np.arange(num_requests)].ravel()
            likeliest = np.argsort(-gains, kind="stable")[: min(room, np.count_nonzero(gains))]
            costs = self._step_costs[num_tokens + 1 :][: len(likeliest)] + passes * self._pass_cost
            speeds = (num_tokens + gains[likeliest].cumsum()) / costs
            if len(speeds) and speeds.max() > best_speed:
                best_speed = speeds.max()
                lengths = np.bincount(likeliest[: speeds.argmax() + 1] // depth, minlength=num_requests)
                best = Choice(speculators.tolist(), lengths.tolist(), passes)
        return best

    def add(self, timing: Timing) -> None:
        """Timings are taken in a few at a time, since ranks must exchange them."""
        self._timings.append(timing)
        if len(self._timings) <= _STEPS_AN_AGREEMENT:
            return
        timings = self._timings
        self._timings = timings[-1:]
        if any(each.passes or (each.is_like_last and each.tokens != last.tokens) for last, each in pairwise(timings)):
            slowest = self._agreement.highest([time for each in timings for time in each[-2:]])
            pairs = zip(timings, slowest[::2], slowest[1::2], strict=True)
            for last, each in pairwise(Timing(*each[:-2], drafting, step) for each, drafting, step in pairs):
                self._learn_pass_cost(each)
                self._learn_token_costs(last, each)
        self._token_costs += _FORGETTING * (self._first_token_cost - self._token_costs)
        self._pass_cost += _FORGETTING * (self._first_pass_cost - self._pass_cost)
        self._sum_costs()

    def _learn_pass_cost(self, timing: Timing) -> None:
        if timing.passes:
            measured = self._step_costs[timing.tokens] * timing.drafting_us / timing.step_us / timing.passes
            self._pass_cost += _LEARNING_RATE * min(measured - self._pass_cost, _WORST_SURPRISE)

    def _learn_token_costs(self, last: Timing, timing: Timing) -> None:
        """The tokens that only one of the two steps had take the blame for a surprise, by least mean squares."""
        if not timing.is_like_last or timing.tokens == last.tokens:
            return
        small, large = sorted([last, timing])
        cost = self._step_costs[small.tokens]
        surprise = cost * large.step_us / small.step_us - self._step_costs[large.tokens]
        bound = _WORST_SURPRISE * self._step_costs[large.tokens]
        counts = np.bincount(self._bands[small.tokens + 1 : large.tokens + 1], minlength=len(self._token_costs))
        shares = counts / (counts @ counts + cost * cost)  # a few tokens in a large step say little, amid its noise
        self._token_costs += _LEARNING_RATE * min(max(surprise, -bound), bound) * shares
        self._token_costs.clip(min=self._first_token_cost / 10, out=self._token_costs)
        self._sum_costs()

    def _sum_costs(self) -> None:
        costs = self._token_costs[self._bands]
        costs[:2] = 0, 1
        self._step_costs = costs.cumsum()  # by the number of tokens
