"""Windows free their blocks, and one pool serves all layers, with no change to any bit."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.cut_models import CUT_MODELS
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler, Totals
from octavo_proto.steps import CacheSpec, Capacity, Sampling, StepResult
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.kernels.cpu.delta_net import state_lines
from octavo_worker.kernels.interface import PAGE
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import PagedCache
from octavo_worker.layers.dry_run import _Counter
from octavo_worker.models.registry import read_config
from octavo_worker.parallel.shard import Shard
from octavo_worker.step.kv_pool import PoolLayout
from tests.support import drafts, probes
from tests.support.guided import Run
from tests.support.shapes.basic import GEMMA4_SMALL
from tests.support.tiny_models import reference_logprobs, save_model

GIB = 1 << 30
MODELS = {
    "mistral": {"family": "mistral", "sliding_window": 150},
    "gpt_oss": {"family": "gpt_oss", "sliding_window": 128},
    "gemma4": {"family": "gemma4_text", "sliding_window": 70, **GEMMA4_SMALL},
}
NEW_TOKENS = 130  # so that decoding crosses a span


def prompt(seed, length=900):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    """With what three requests give when every layer keeps all its blocks, and in a pool that must free them."""
    model = save_model(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    _, info = worker = probes.load(model, num_gpu_blocks_override=256, max_num_batched_tokens=200)
    expected = three_requests(Run(worker, model, groups=(CacheSpec(),) * len(info.capacity.groups)))
    freed = three_requests(Run(worker, model, num_blocks=50))
    return SimpleNamespace(model=model, worker=worker, expected=expected, freed=freed)


def three_requests(run):
    for request_id in range(3):
        run.add(request_id, NEW_TOKENS, prompt=prompt(request_id))
    return run.finish()


def test_far_past_the_window_it_is_within_1e_3_of_transformers(served):
    run = served.freed
    (expected,) = reference_logprobs(served.model, [prompt(0) + run.tokens[0]])
    chosen = expected[-NEW_TOKENS - 1 : -1].gather(1, torch.tensor(run.tokens[0])[:, None])
    np.testing.assert_allclose(run.logprobs[0], chosen.flatten(), atol=1e-3, rtol=0)


def test_a_pool_too_small_for_one_request_whole_serves_three_with_the_same_bits(served):
    run = served.freed
    assert len(prompt(0)) > run.scheduler.capacity.num_blocks * PAGE
    assert (run.tokens, run.logprobs) == (served.expected.tokens, served.expected.logprobs)
    assert run.scheduler.cache.pool.num_free == run.scheduler.cache.pool.size


def test_a_preempted_request_gets_the_same_bits(served):
    run = Run(served.worker, served.model).add(0, NEW_TOKENS, prompt=prompt(0), call="two")
    run.add(1, NEW_TOKENS, prompt=prompt(1), call="two")
    while len(run.tokens[1]) < NEW_TOKENS // 2:
        run.step()
    run.add(2, NEW_TOKENS, prompt=prompt(2)).add(3, 1, prompt=[5]).finish()  # three rows, so one must give way
    assert run.scheduler._totals.preemptions
    assert {index: run.logprobs[index] for index in range(3)} == served.expected.logprobs


def test_a_request_resumes_from_the_cache_with_the_same_bits(served):
    run = Run(served.worker, served.model).add(0, NEW_TOKENS, prompt=prompt(0)).finish()
    run.add(1, NEW_TOKENS, prompt=prompt(0), output=run.tokens[0][:100], seed=0).finish()
    assert run.scheduler._totals.prefix_cache_hits == (900 + 100 - 1) // PAGE * PAGE
    assert run.logprobs[1] == served.expected.logprobs[0][100:]


@drafts.at_any_cost()
def test_drafts_past_the_window_change_no_token(served):
    def greedy(worker):
        run = Run(worker, served.model, num_blocks=50)
        return run.add(0, 320, prompt=prompt(0, 20), temperature=0, allowed_tokens=[7, 8]).finish()

    speculating = greedy(probes.load(served.model, speculative_config={"method": "ngram"}))
    assert speculating.accepted
    assert speculating.logprobs == greedy(served.worker).logprobs


def test_the_context_is_what_the_pool_holds_with_its_windows_freed(tmp_path):
    model = save_model(tmp_path, "gpt_oss")
    capacity = probes.load(model, num_gpu_blocks_override=50)[1].capacity
    assert capacity.max_model_len == (2 * 50 - 18) * PAGE  # the window's group needs 18 blocks
    with pytest.raises(StartupError, match="holds 1312 tokens, too few for a context of 2000, which needs 72 blocks"):
        probes.load(model, num_gpu_blocks_override=50, max_model_len=2000)


def layer(kv_heads, size, window=0):
    return PagedCache(page_size=kv_heads * size * PAGE, window=window, tile_tokens=1, key_scale=1, value_scale=1)


def gemma_4_31b():
    return [layer(4, 512) if index % 6 == 5 else layer(16, 256, window=1024) for index in range(60)]


@pytest.mark.parametrize(
    ("layers", "groups", "unused"),
    [
        ([layer(8, 128) for _ in range(32)], 1, 0),
        ([layer(8, 64, window=128 * (index % 2)) for index in range(24)], 2, 0),
        (gemma_4_31b(), 11, 0),
        ([layer(2, 512) if index % 6 == 5 else layer(8, 256, window=1024) for index in range(30)], 14, 0.22),
        ([layer(1, 24), layer(1, 40, window=9), layer(1, 16, window=9), layer(1, 24, window=5)], 4, 0.36),
    ],
    ids=["llama", "gpt-oss-20b", "gemma-4-31b", "gemma-4-26b", "uneven"],
)
def test_no_two_layers_of_a_group_overlap(layers, groups, unused):
    layout = PoolLayout(layers, torch.int16)
    assert len(layout.specs) == groups
    assert sum(4 * each.page_size for each in layers) >= (1 - unused) * layout.page_bytes
    assert_apart(layout, layers)


def assert_apart(layout, layers):
    layout.allocate(SimpleNamespace(new_pages=lambda count, size, dtype: torch.zeros(count, size, dtype=dtype)), 1, 1)
    pages = [tensor[each.pages.group] for each in layers for tensor in each.pages[: 1 + each.has_values]]
    tensors = [page.view(torch.int16) for page in pages]
    for number, tensor in enumerate(tensors):
        tensor.fill_(number)
    assert all((tensor == number).all() for number, tensor in enumerate(tensors))
    assert [layout.specs[each.pages.group].window for each in layers] == [each.window for each in layers]


class NoWeights(_Counter):
    """Stands in for the weights and the kernels, and gives each cache its real size."""

    dtype = torch.bfloat16
    state_lines = staticmethod(state_lines)

    def page_size(self, heads):
        return heads.cached_keys * PAGE * heads.size


_GEMMA_12B = {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 8, "sliding_window": 1024}
_QWEN4 = {"full_attention_interval": 4, "indexer_kv_heads": 1, "indexer_budget": 2048, "indexer_compress_ratio": 4}
ALL_LAYERS = {
    "gemma-4-12b": {"num_hidden_layers": 48, **_GEMMA_12B},
    "deepseek-v3.2": {"num_hidden_layers": 61},
    "deepseek-v4-flash": {"num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4]},
    "glm-5.3-flash": {"num_hidden_layers": 45, "layer_types": None},
    "qwen3.8-flash-next": {"num_hidden_layers": 48, **_QWEN4},
}


@pytest.mark.parametrize(
    ("name", "dtype", "token_bytes", "groups", "short", "long"),
    [
        ("gemma-4-12b", torch.bfloat16, 16384, 21, 1, 1),
        ("deepseek-v3.2", torch.bfloat16, 85888, 1, 1.03, 1.03),
        ("deepseek-v4-flash", torch.bfloat16, 6880, 36, 1.22, 1.04),
        ("deepseek-v4-flash", torch.float8_e4m3fn, 3440, 44, 1.04, 1.16),
        ("glm-5.3-flash", torch.bfloat16, 11968, 3, 1.03, 1.03),
        ("glm-5.3-flash", torch.float8_e4m3fn, 5984, 2, 1.03, 1.03),
        ("qwen3.8-flash-next", torch.bfloat16, 25344, 3, 1.11, 1),
    ],
    ids=str,
)
def test_little_of_a_large_models_blocks_is_unused(tmp_path, name, dtype, token_bytes, groups, short, long):
    """`short` and `long` are the bytes taken for each one needed, at 2,000 and 100,000 tokens."""
    (tmp_path / "config.json").write_text(json.dumps(CUT_MODELS[name].config | ALL_LAYERS[name]))
    config = read_config(ModelFiles.open(str(tmp_path)))
    nothing = NoWeights()
    builder = LayerBuilder(nothing, nothing, nothing, Shard(), hidden_size=config.hidden_size, max_length=2000)
    caches = config.build(builder).caches
    layers = [cache for cache in caches if isinstance(cache, PagedCache)]
    layout = PoolLayout(caches, dtype)
    block_size = math.lcm(PAGE, config.block_multiple)

    def page_bytes(cache):
        return cache.page_size * (1 + cache.has_values) * (cache.dtype or dtype).itemsize

    def taken_over_needed(length):
        blocks = [spec.most_blocks(length, block_size) for spec in layout.specs]
        needed = sum(page_bytes(each) * blocks[each.pages.group] for each in layers)
        return layout.page_bytes / len(blocks) * sum(blocks) / needed

    assert_apart(layout, layers)
    assert sum(page_bytes(each) for each in layers if not each.window) == token_bytes * PAGE
    assert len(layout.specs) == groups
    assert (taken_over_needed(2000), taken_over_needed(100_000)) == pytest.approx((short, long), abs=0.01)
    assert layout.blocks.shape[2] % 1024 == 0  # or a GPU would look up the page of each number of a recurrent state


class StandIn:
    """The real scheduler and pool layout, with a stand-in for the model."""

    def __init__(self, pool_bytes, layers=gemma_4_31b):
        layout = PoolLayout(layers(), torch.bfloat16)
        capacity = Capacity(pool_bytes // layout.page_bytes, PAGE, 1 << 18, 8, 8192, groups=layout.specs)
        self.totals = Totals()
        self.scheduler = Scheduler(capacity, prefix_caching=True, totals=self.totals)
        self.block_bytes = layout.page_bytes // len(layout.specs)
        self.held = []  # bytes, after each step

    def turn(self, tokens, new_tokens=1):
        """Returns how many tokens were cached."""
        request = Request(0, list(tokens), len(tokens), len(tokens) + new_tokens, Sampling())
        self.scheduler.add(request)
        pool = self.scheduler.cache.pool
        while self.scheduler.schedule():
            self.held.append((pool.size - pool.num_free) * self.block_bytes)
            self.scheduler.update(StepResult([0], [1]) if request.awaited else StepResult())
        assert len(request.tokens) == request.max_length
        return request.cached_tokens


@pytest.mark.parametrize("pool_gib", [4, 40])
def test_gemma_4_31b_holds_32k_tokens_in_under_4_gib_and_the_next_turn_hits(pool_gib):
    engine = StandIn(pool_gib * GIB)
    first = prompt(0, 32768 - 300)
    engine.turn(first, new_tokens=300)
    print(f"\nit holds at most {max(engine.held) / GIB:.2f} GiB between steps")
    assert max(engine.held) < 4 * GIB
    assert not engine.totals.preemptions
    assert engine.turn(first + [1] * 300 + prompt(1, 50)) == 32768 - PAGE


def test_a_long_prompt_does_not_flush_a_conversation_whose_answer_was_rewritten():
    engine = StandIn(14 * GIB)
    first = prompt(0, 4000)
    engine.turn(first, new_tokens=3000)
    engine.turn(prompt(1, 32768))
    assert engine.turn(first[:-5] + prompt(2, 50)) == 4000 - PAGE


def test_a_shared_opening_is_kept_once_a_second_request_has_shown_it():
    engine = StandIn(24 * GIB)
    opening = prompt(0, 3200)
    hits = [engine.turn(opening + prompt(seed, 30000)) for seed in (1, 2, 3)]
    assert hits == [0, 0, 3200]


def test_eviction_shortens_a_cached_prompt_by_degrees():
    engine = StandIn(3 * GIB // 2, lambda: [layer(8, 64, window=128 * (index % 2)) for index in range(24)])
    engine.turn(prompt(0, 30000))
    engine.turn(prompt(1, 30000))
    assert 10000 < engine.turn([*prompt(0, 30000), 5]) < 30000


def test_a_model_with_only_windows_finds_a_shared_opening():
    engine = StandIn(4 * GIB, lambda: [layer(8, 128, window=4096) for _ in range(32)])
    assert [engine.turn(prompt(0, 3200) + prompt(seed, 20000)) for seed in (1, 2, 3)] == [0, 3200, 3200]


def test_choices_compute_their_prompt_once_although_the_pool_shortens_its_chunks():
    scheduler = StandIn(8 * GIB).scheduler
    for request_id in range(4):
        scheduler.add(Request(request_id, prompt(0, 30000), 30000, 30001, Sampling()))
    computed = 0
    while step := scheduler.schedule():
        computed += sum(step.counts.values())
        sampled = [request.id for request in scheduler.running if request.awaited]
        scheduler.update(StepResult(sampled, [1] * len(sampled)))
    assert computed == 30000 + 3 * PAGE
