"""How long drafts are: from the chances that they are accepted, and the costs that are measured."""

import random

import numpy as np
import pytest
import torch

from octavo_worker.settings import SpeculativeConfig
from octavo_worker.speculation.interface import Opening
from octavo_worker.speculation.ngram import NgramRow
from octavo_worker.speculation.on_device import Acceptance
from octavo_worker.speculation.pacing import Pacer, Timing

DEPTH = 8


def simulated_speed(rate, step_cost, pass_cost=0.0, requests=1, steps=3000):
    """Over that with no drafts, on a stand-in machine whose times are `step_cost(tokens)` with 5% of noise."""
    chance = random.Random(0)
    pacer = Pacer(torch.device("cpu"), max_tokens=512, pass_cost=0.1 * bool(pass_cost), tokens_per_pass=1)
    of_all = Acceptance()
    acceptances = [Acceptance(of_all) for _ in range(requests)]
    tokens = seconds = 0
    for _ in range(steps):
        chances = np.array([[np.cumprod([each.chance] * DEPTH) for each in acceptances]])
        choice = pacer.choose(chances, requests, room=256)
        for acceptance, length in zip(acceptances, choice.lengths, strict=True):
            accepted = next((depth for depth in range(length) if chance.random() > rate), length)
            acceptance.add(accepted, drafted=length)
            tokens += accepted + 1
        count = requests + sum(choice.lengths)
        times = choice.passes * pass_cost, step_cost(count)
        seconds += sum(times)
        pacer.add(Timing(count, choice.passes, True, *(1 + int(1e4 * t * chance.gauss(1, 0.05)) for t in times)))
    return tokens / seconds / (requests / step_cost(requests))


def bound_by_memory(tokens):
    return max(1 + 0.01 * tokens, tokens / 12)


def bound_by_arithmetic(tokens):
    return 0.2 + 0.8 * tokens


@pytest.mark.parametrize(
    ("rate", "step_cost", "pass_cost", "requests"),
    [
        *((rate, bound_by_memory, pass_cost, 1) for rate in (0, 0.5, 0.9) for pass_cost in (0, 0.15)),
        (0.7, bound_by_memory, 0.9, 1),
        (0.5, bound_by_arithmetic, 0, 1),
        (0.8, bound_by_memory, 0.1, 4),
        (0.6, bound_by_memory, 0.1, 16),
    ],
)
def test_drafts_come_close_to_the_best_length_and_lose_under_2_percent(rate, step_cost, pass_cost, requests):
    best = max(
        sum(rate**depth for depth in range(length + 1))
        * step_cost(requests)
        / (step_cost(requests * (1 + length)) + length * pass_cost)
        for length in range(DEPTH + 1)
    )
    found = simulated_speed(rate, step_cost, pass_cost, requests)
    print(f"{found:.3f} of a possible {best:.3f}")
    assert found > max(0.93 * best, 0.98)


def test_each_request_gets_the_better_speculator_within_the_room():
    pacer = Pacer(torch.device("cpu"), max_tokens=64, pass_cost=0.1, tokens_per_pass=1)
    head = [0.8, 0.64, 0.1, 0]
    chances = np.array([[head, head], [[0.95, 0.9, 0.85, 0.8], [0.2, 0, 0, 0]]])
    assert pacer.choose(chances, num_tokens=2, room=9) == ([1, 0], [4, 1], 1)
    assert pacer.choose(chances, num_tokens=2, room=3).lengths == [3, 0]


def test_a_pause_ends_by_itself():
    acceptance = Acceptance()
    for _ in range(100):
        acceptance.add(accepted=0, drafted=1)
    assert acceptance.chance < 0.1
    for _ in range(1000):
        acceptance.add(accepted=0, drafted=0)
    assert acceptance.chance > 0.4


def looked_up(tokens, unseen=0, **config):
    row = NgramRow(SpeculativeConfig(**config), tokens)
    row.search()
    opening = Opening(len(tokens) + unseen, limit=3)
    return row.draft(opening) if row.chances(opening) else None


def test_a_lookup_follows_the_longest_match_and_of_those_the_latest():
    assert looked_up([1, 2, 3, 4, 5, 9, 2, 6, 7, 1, 2]) == [3, 4, 5]
    assert looked_up([1, 2, 3, 4, 5, 9, 2, 6, 7, 1, 2], prompt_lookup_max=1) == [6, 7, 1]
    assert looked_up([70000, 0xD800, 70000, 0xD800]) == [70000, 0xD800, 70000]
    assert looked_up([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4], unseen=2) == [7, 8, 1]
    assert looked_up([1, 2, 3]) is None
    assert looked_up([1, 2, 1], prompt_lookup_min=2) is None


@pytest.mark.parametrize(("vocabulary", "least", "most"), [(1, 0.95, 1), (2, 0.35, 0.65), (30, 0, 0.15)])
def test_a_lookup_learns_its_chances_with_no_draft(vocabulary, least, most):
    chance = random.Random(0)
    row, firsts = NgramRow(SpeculativeConfig(), [0]), []
    for length in range(2, 1000):
        row.add([chance.randrange(vocabulary)], drafted=0)
        row.search()
        firsts += row.chances(Opening(length, limit=1))
    assert least < np.mean(firsts[-500:]) <= most
