"""`--enable-return-routed-experts`, under the real scheduler, and gathered as the gateway gathers them."""

from collections import deque

import numpy as np
import pytest

from octavo_api.requests.routed_experts import RoutedExperts
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler, Totals
from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from tests.support import probes
from tests.support.routers import assert_routed_as_in_transformers
from tests.support.shapes.basic import GEMMA4_EXPERTS
from tests.support.tiny_models import EXPERT_FAMILIES, SHAPES, random_model, save_model
from tests.worker.conftest import ON_GPU

PROMPT = [5, 6, 7, 5, 6, *range(20, 55)]
FAMILY = "qwen2_moe"
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("experts"), FAMILY)


def load(folder, device=DEVICE, **flags):
    return probes.load(folder, enable_return_routed_experts=True, device=device, **flags)


def request(number, prompt=PROMPT, new_tokens=24, start=0):
    sampling = Sampling(seed=number, temperature=1.0, allowed_tokens=[5, 6, 7], routed_experts_start=start)
    return Request(number, list(prompt), len(prompt), len(prompt) + new_tokens, sampling)


def run(worker, requests, scheduler=None):
    """Each request's experts."""
    runner, info = worker
    if scheduler is None:
        runner.reset()
        scheduler = Scheduler(info.capacity, prefix_caching=False)
    found = {each.id: RoutedExperts(each.sampling.routed_experts_start, info.experts_shape) for each in requests}
    for each in requests:
        scheduler.add(each)
    in_flight = deque()
    while scheduler.requests or in_flight:
        while len(in_flight) < 2 and (step := scheduler.schedule()):
            in_flight.append(runner.launch(step))
        result = in_flight.popleft().wait()
        for experts in result.routed_experts:
            found[experts.request_id].add(experts)
        scheduler.update(result)
    return [found[each.id].before(len(each.tokens) - 1) for each in requests]


def assert_each_as_alone(folder, requests, found):
    plain = load(folder)
    for each, experts in zip(requests, found, strict=True):
        alone = request(each.id, each.tokens[: each.prompt_length], each.max_length - each.prompt_length)
        (expected,) = run(plain, [alone])
        assert each.tokens == alone.tokens
        assert len(expected) == len(each.tokens) - 1
        np.testing.assert_array_equal(experts, expected[each.sampling.routed_experts_start :])


def case(family, device="cpu", marks=pytest.mark.exhaustive, **changes):
    return pytest.param(family, device, changes, marks=marks, id=f"{family}-{'cpu' if device == 'cpu' else 'triton'}")


@pytest.mark.parametrize(
    ("family", "device", "changes"),
    [
        case(FAMILY, marks=()),
        case("mixtral", num_local_experts=300, sliding_window=8),  # ids of two bytes, and no other cache that is whole
        case("gemma4_text", **GEMMA4_EXPERTS),
        case(FAMILY, device="cuda" if ON_GPU else "interpreter"),
        *(case(family) for family in EXPERT_FAMILIES if family in SHAPES.keys() - {FAMILY, "mixtral"}),
    ],
)
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")
def test_they_are_transformers_computed_or_cached(tmp_path, family, device, changes):
    is_slow = device == "interpreter"
    worker = load(save_model(tmp_path, family, **changes), device, max_num_batched_tokens=16 if is_slow else 64)
    scheduler = Scheduler(worker[1].capacity, prefix_caching=True)
    prompt = PROMPT[:18] if is_slow else PROMPT * 4
    reference = random_model(family, **changes)
    for number in range(2):
        each = request(number, prompt, new_tokens=2 if is_slow else 8)
        (found,) = run(worker, [each], scheduler)
        assert bool(each.cached_tokens) == bool(number)
        assert_routed_as_in_transformers(reference, each.tokens, found)


def test_choices_that_share_a_prompt_are_preempted_and_have_drafts_rejected(folder, draft_tokens):
    pool = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 9, "max_model_len": 128}
    worker = load(folder, speculative_config={"method": "ngram"}, max_num_batched_tokens=37, **pool)
    totals = Totals()
    requests = [request(number, new_tokens=60, start=start) for number, start in enumerate([0, 0, 21, len(PROMPT)])]
    found = run(worker, requests, Scheduler(worker[1].capacity, prefix_caching=True, totals=totals))
    assert totals.preemptions and totals.prefix_cache_hits
    assert totals.draft_tokens > totals.accepted_tokens > 0
    assert_each_as_alone(folder, requests, found)


def test_they_come_back_from_host_memory(folder):
    pool = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": 4, "max_model_len": 64}
    worker = load(folder, kv_offloading_size=0.01, **pool)
    scheduler = Scheduler(worker[1].capacity, prefix_caching=True)
    requests = [request(number, [9 + number % 3, *PROMPT], new_tokens=3) for number in range(6)]
    found = [run(worker, [each], scheduler)[0] for each in requests]
    assert [each.cached_tokens for each in requests] == [0, 0, 0, 32, 32, 32]
    assert_each_as_alone(folder, requests, found)


def test_a_model_with_no_experts_is_refused(tiny_llama):
    with pytest.raises(StartupError, match="--enable-return-routed-experts is only for models that"):
        load(tiny_llama)
