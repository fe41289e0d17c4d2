"""The kernels of a mixture of experts. Each backend orders slots in its own way, so results are read by `combine`."""

from dataclasses import replace
from itertools import combinations_with_replacement

import pytest
import torch

from octavo_worker.kernels import small_scales
from octavo_worker.kernels.interface import Code, Coding, Quantized, RouterSpec, SigmoidScores
from tests.support import reference
from tests.support.kernels import (
    FLOAT4_VALUES,
    activations,
    assert_close,
    combine,
    is_interpreted,
    is_triton,
    make_batch,
    pack,
    rounds_inputs,
)

# The interpreter warns of arithmetic on the rows of slots with no expert, which hold anything.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")
only_triton = pytest.mark.parametrize("kernels", ["triton-float16"], indirect=True)


def router(num_experts, top_k, renormalize=True):
    return RouterSpec(top_k=top_k, renormalize=renormalize, local_experts=range(num_experts))


def on_device(kernels, values):
    return torch.as_tensor(values).to(kernels.device, kernels.dtype)


def route(kernels, logits, spec, positions=None):
    return kernels.route(logits, make_batch(kernels, [0] * len(logits), positions or range(len(logits))), spec)


def dense_stack(kernels, count, outputs, inputs, dtype=None):
    """The packed stack, and its weights."""
    weights = (torch.randn(count, outputs, inputs) / inputs**0.5).to(dtype or kernels.dtype)
    return pack_stack(kernels, weights), weights


def pack_stack(kernels, weights):
    """From iterators, as the loader does, and in chunks that straddle the CPU's panels."""
    return kernels.pack_experts((iter(weight.split(41)) for weight in weights), *weights.shape)


def quantized_stack(kernels, code, count, outputs, inputs, columns=None):
    """The packed stack, and its weights. With `columns`, each expert orders its inputs differently among that many."""
    group_size = 32
    order = None
    if columns:
        order = torch.stack([torch.randperm(max(columns, inputs))[:columns] for _ in range(count)]).int()
        order[order >= inputs] = -1
    codes = torch.randint(2**code.bits, (count, outputs, columns or inputs), dtype=torch.uint8)
    grid = (count, outputs, codes.shape[2] // group_size)
    if code is Code.FLOAT8:
        codes[codes & 0x7F == 0x7F] = 1  # not a number
        values = codes.view(torch.float8_e4m3fn).double()
        zeros = torch.zeros(grid).half()
    elif code is Code.FLOAT4:
        values = FLOAT4_VALUES[codes.long()].double()
        zeros = torch.zeros(grid).half()
    else:
        values = codes.double()
        zeros = torch.randint(2**code.bits, grid).half()
    scales = (torch.randn(grid) / values.std() / inputs**0.5 / 2).half()
    if code is Code.FLOAT4:
        scales = (scales.abs() * 256).to(torch.float8_e4m3fn).float().clamp(min=2**-9) / 256
    weights = (values - zeros.repeat_interleave(group_size, 2)) * scales.repeat_interleave(group_size, 2)
    if order is not None:
        weights = weights @ (order[:, :, None] == torch.arange(inputs)).double()

    words = (codes[..., ::2] | codes[..., 1::2] << 4 if code.bits == 4 else codes).view(torch.int32)
    terms = torch.stack([scales, zeros], dim=3).flatten(2)
    if code is Code.FLOAT4:
        terms = small_scales.pack(scales.flatten(end_dim=1), factor=1.0)[0].unflatten(0, (count, outputs))
    coding = Coding(code, group_size, order)
    chunks = [
        [Quantized(words[expert, rows], terms[expert, rows], coding) for rows in (slice(21), slice(21, None))]
        for expert in range(count)
    ]
    return kernels.pack_experts(chunks, count, outputs, inputs), weights


def project(kernels, x, logits, spec, stack, positions=None):
    """Experts that are one matrix each."""
    routing = route(kernels, logits, spec, positions)
    return combine(kernels, kernels.grouped_linear(x, stack, routing, by_slot=False), routing)


def expected_projection(x, logits, spec, weights):
    return reference.mixture(x.cpu(), logits.cpu(), spec, lambda expert, row: weights[expert].double() @ row)


def mlp(kernels, x, routing, up, down):
    hidden = kernels.grouped_linear(x, up, routing, by_slot=False, activation="silu", gated=True)
    return combine(kernels, kernels.grouped_linear(hidden, down, routing, by_slot=True), routing)


def expected_mlp(x, logits, spec, up, down):
    def expert(index, row):
        return down[index].double() @ reference.activate((up[index].double() @ row)[None], "silu", gated=True)[0]

    return reference.mixture(x.cpu(), logits.cpu(), spec, expert)


@pytest.mark.parametrize(("num_experts", "top_k"), [(1, 1), (5, 5), (8, 2), (60, 4), (512, 10)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route(kernels, num_experts, top_k, renormalize):
    logits = activations(kernels, 18, num_experts) * 3
    spec = router(num_experts, top_k, renormalize)
    routing = route(kernels, logits, spec)
    experts, weights = reference.route(logits.cpu(), top_k, renormalize)
    assert routing.experts.tolist() == experts.tolist()
    torch.testing.assert_close(routing.weights.cpu(), weights.float(), atol=1e-6, rtol=1e-5)
    assert torch.equal(route(kernels, logits[17:].clone(), spec).weights, routing.weights[17:])


def sqrt_softplus(logits):
    return torch.nn.functional.softplus(logits.cpu().double()).sqrt()


@pytest.mark.parametrize("centre", [0, -30, 40])  # far below 0, 1 + exp(x) rounds to 1
def test_scores_of_sqrt_softplus(kernels, centre):
    logits = activations(kernels, 18, 60) * 4 + centre
    biases = torch.randn(60)
    scoring = SigmoidScores(kernels.place(biases), is_sqrt_softplus=True)
    routing = route(kernels, logits, replace(router(60, 6), sigmoid=scoring))
    experts = (sqrt_softplus(logits) + biases).topk(6).indices
    weights = sqrt_softplus(logits).gather(1, experts)
    assert routing.experts.tolist() == experts.tolist()
    torch.testing.assert_close(routing.weights.cpu().double(), weights / weights.sum(1, True), atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("local", [range(7), range(2, 5)])
def test_a_table_gives_each_token_id_its_experts_and_may_repeat_one(kernels, local):
    table = torch.randint(7, (50, 3))
    table[:25] = table[:25, :1]  # so that one expert has more slots than there are tokens, were they all filed
    table[:12] = 3
    history = torch.stack([torch.randint(12, (20,)), torch.randint(50, (20,))])
    rows = [1] * 9 + [0] * 11
    positions = [*range(4, 13), *range(11)]
    spec = RouterSpec(3, True, local, sigmoid=SigmoidScores(is_sqrt_softplus=True, table=kernels.place(table)))
    weight = (torch.randn(7, 72) / 4).to(kernels.dtype)
    stack, weights = dense_stack(kernels, len(local), 40, 72)
    x = activations(kernels, 20, 72)

    reported = torch.zeros(1, 20, 3, dtype=torch.int32, device=kernels.device)

    def mixed(tokens):
        batch = replace(make_batch(kernels, rows[tokens], positions[tokens], history), routed_experts=reported)
        routing = kernels.route(x[tokens].clone(), batch, spec, pack(kernels, weight))
        return combine(kernels, kernels.grouped_linear(x[tokens].clone(), stack, routing, by_slot=False), routing)

    experts = table[history[rows, positions]]
    shares = sqrt_softplus(x.cpu().double() @ weight.double().T).gather(1, experts)
    by_expert = torch.zeros(20, 7).double().scatter_add(1, experts, shares / shares.sum(1, keepdim=True))
    expected = torch.einsum("te,eoi,ti->to", by_expert[:, local], weights.double(), x.cpu().double())
    together = mixed(slice(20))
    assert_close(kernels, together, expected)
    assert reported[0].tolist() == experts.tolist()
    assert torch.equal(mixed(slice(7, 10)), together[7:10])


@pytest.mark.parametrize("scores", ["softmax", "softmax of all", "sigmoid"])
def test_a_router_gives_the_same_bits_in_one_launch_and_in_two(kernels, scores):
    weight = (torch.randn(150, 72) / 4).to(kernels.dtype)
    bias = torch.randn(150).to(kernels.dtype)
    matrix = pack(kernels, weight, bias)
    sigmoid = SigmoidScores(kernels.place(torch.zeros(150))) if scores == "sigmoid" else None
    spec = replace(router(150, 4, renormalize=scores != "softmax of all"), sigmoid=sigmoid)
    x = activations(kernels, 20, 72)

    def routed(rows):
        return kernels.route(x[rows].clone(), make_batch(kernels, [0] * len(x[rows]), range(20)), spec, matrix)

    together = routed(slice(20))
    logits = x.cpu().double() @ weight.double().T + bias
    chosen = logits.gather(1, together.experts.cpu().long())
    assert_close(kernels, chosen, logits.topk(4).values)
    if sigmoid:
        assert_close(kernels, together.weights, chosen.sigmoid() / chosen.sigmoid().sum(1, keepdim=True))
    for rows in (slice(19, 20), slice(3, 8), slice(0, 1)):  # the first must leave its counter at 0
        few = routed(rows)
        assert torch.equal(few.experts, together.experts[rows])
        assert torch.equal(few.weights, together.weights[rows])


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_a_float32_router_is_not_rounded_in_one_launch_or_in_two(gpu_kernels, scores):
    """The experts are all alike in 16 bits."""
    kernels = gpu_kernels
    weight = (torch.randn(72) / 8).bfloat16().half().float() * (1 + (torch.rand(150, 72) - 0.5) * 2**-12)
    bias = 1 + torch.rand(150) * 2**-14
    assert len(weight.to(kernels.dtype).unique(dim=0)) == 1
    matrix = kernels.pack_float32_router(weight, bias)
    sigmoid = SigmoidScores(kernels.place(torch.zeros(150))) if scores == "sigmoid" else None
    spec = replace(router(150, 4, renormalize=False), sigmoid=sigmoid)
    x = activations(kernels, 20, 72)

    def routed(rows):
        return kernels.route(x[rows].clone(), make_batch(kernels, [0] * len(x[rows]), range(20)), spec, matrix)

    together = routed(slice(20))
    logits = x.cpu().double() @ weight.double().T + bias
    shares = logits.sigmoid() if sigmoid else logits.softmax(1)
    best = shares.topk(4).values
    torch.testing.assert_close(shares.gather(1, together.experts.cpu().long()), best, atol=0, rtol=3e-6)
    torch.testing.assert_close(together.weights.cpu().double(), best, atol=0, rtol=3e-6)
    for rows in (slice(19, 20), slice(3, 8)):
        few = routed(rows)
        assert torch.equal(few.experts, together.experts[rows])
        assert torch.equal(few.weights, together.weights[rows])


@pytest.mark.parametrize(("dtype", "lost"), [(torch.bfloat16, 0), (torch.float16, 2**-46)])
def test_a_float32_routers_terms_add_up_to_it(dtype, lost):
    from octavo_worker.kernels.triton import routing

    weight = torch.randn(64, 64) * torch.logspace(-8, 3, 64)
    first, second, third = routing.split(weight, dtype).double().chunk(3)
    assert (first + second / 2**11 + third / 2**22 - weight).abs().max() <= lost


def test_experts_with_biases(kernels):
    stack, weights = dense_stack(kernels, 3, 2 * 21, 40)
    biases = torch.randn(3, 2 * 21)
    x = activations(kernels, 5, 40)
    logits = activations(kernels, 5, 3)
    routing = route(kernels, logits, router(3, 2))
    slots = kernels.grouped_linear(x, replace(stack, bias=kernels.place(biases)), routing, False, "silu", gated=True)

    def expert(index, row):
        return reference.activate((weights[index].double() @ row + biases[index])[None], "silu", gated=True)[0]

    assert_close(
        kernels, combine(kernels, slots, routing), reference.mixture(x.cpu(), logits.cpu(), router(3, 2), expert)
    )


@pytest.mark.parametrize("tokens", [3, 40], ids=["one launch", "two launches"])
def test_a_router_reports_its_choices_among_all_ranks_experts(kernels, tokens):
    matrix = pack(kernels, (torch.randn(150, 72) / 4).to(kernels.dtype))
    x = activations(kernels, tokens, 72)
    batch = make_batch(kernels, [0] * tokens, range(tokens))
    expected = torch.full((3, 41, 4), -1, dtype=torch.int32, device=kernels.device)
    reported = expected.clone()
    expected[1, :tokens] = kernels.route(x, batch, router(150, 4), matrix).experts
    spec = replace(router(150, 4), local_experts=range(75, 150), layer=1)
    kernels.route(x, replace(batch, routed_experts=reported), spec, matrix)
    assert torch.equal(reported, expected)


def test_ties_go_to_the_lower_index(kernels):
    logits = [[1, 1, 1, 1, 1], [0, 2, 0, 2, 0], [-1, -0.0, 0.0, -0.0, 0.0], [3, 4, 4, 5, 4]]
    routing = route(kernels, on_device(kernels, logits), router(5, 3))
    assert routing.experts.tolist() == [[0, 1, 2], [1, 3, 0], [1, 2, 3], [3, 1, 2]]


@pytest.mark.parametrize("renormalize", [False, True])
def test_logits_that_are_not_finite_choose_distinct_experts_and_harm_no_other_token(kernels, renormalize):
    nan, inf = torch.nan, torch.inf
    rows = [[nan] * 5, [-inf] * 5, [inf] * 5, [nan, 1, nan, nan, nan], [-inf, nan, inf, 0, nan], [1, 5, 2, 4, 3]]
    logits = on_device(kernels, rows)
    spec = router(5, 3, renormalize)
    for chosen in route(kernels, logits, spec).experts.tolist():
        assert len(set(chosen) & set(range(5))) == 3
    x = activations(kernels, 6, 16)
    stack, weights = dense_stack(kernels, 5, 16, 16)
    found = project(kernels, x, logits, spec, stack)
    assert_close(kernels, found[5:], expected_projection(x[5:], logits[5:], spec, weights))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (50, 33), (130, 160)])
def test_grouped_linear_at_ragged_sizes(kernels, outputs, inputs):
    x = activations(kernels, 7, inputs)
    logits = activations(kernels, 7, 3)
    spec = router(3, 2, renormalize=False)
    for dtype in [kernels.dtype] if is_triton(kernels) else [torch.bfloat16, torch.float16, torch.float32]:
        stack, weights = dense_stack(kernels, 3, outputs, inputs, dtype)
        assert_close(kernels, project(kernels, x, logits, spec, stack), expected_projection(x, logits, spec, weights))


def test_rows_after_an_experts_last_chunk_are_zeros(kernels):
    weights = torch.randn(2, 40, 16).to(kernels.dtype) / 4
    weights[0, 7:] = 0
    weights[1, 33:] = 0
    stack = kernels.pack_experts([[weights[0, :7]], [weights[1, :33]]], 2, 40, 16)
    x = activations(kernels, 2, 16)
    logits = on_device(kernels, [[1, 0], [0, 1]])
    spec = router(2, 1)
    assert_close(kernels, project(kernels, x, logits, spec, stack), expected_projection(x, logits, spec, weights))


def test_gated_experts_give_a_token_the_same_bits_alone_and_in_a_batch(kernels):
    up, up_weights = dense_stack(kernels, 6, 2 * 21, 40)
    down, down_weights = dense_stack(kernels, 6, 40, 21)
    x = activations(kernels, 19, 40)
    logits = activations(kernels, 19, 6)
    spec = router(6, 3)
    together = mlp(kernels, x, route(kernels, logits, spec), up, down)
    assert_close(kernels, together, expected_mlp(x, logits, spec, up_weights, down_weights))
    for rows in (slice(18, 19), slice(2, 6)):
        routing = route(kernels, logits[rows].clone(), spec)
        assert torch.equal(mlp(kernels, x[rows].clone(), routing, up, down), together[rows])


@pytest.mark.parametrize("num_experts", [2, 5], ids=["tall tiles", "short tiles"])
def test_one_expert_takes_every_token_and_the_unused_do_not_matter(kernels, num_experts):
    weights = torch.full((num_experts, 130, 24), torch.nan, dtype=kernels.dtype)
    weights[1] = torch.randn(130, 24) / 5
    stack = pack_stack(kernels, weights)
    x = activations(kernels, 135, 24)
    logits = activations(kernels, 135, num_experts)
    logits[:, 1] = 20
    spec = router(num_experts, 1)
    together = project(kernels, x, logits, spec, stack)
    assert_close(kernels, together, x.cpu().double() @ weights[1].double().T)
    assert torch.equal(project(kernels, x[133:].clone(), logits[133:].clone(), spec, stack), together[133:])


@pytest.mark.parametrize("local_experts", [range(1), range(3, 6)], ids=str)
def test_another_ranks_experts_are_left_out(kernels, local_experts):
    spec = RouterSpec(top_k=2, renormalize=True, local_experts=local_experts)
    up, up_weights = dense_stack(kernels, len(local_experts), 32, 24)
    down, down_weights = dense_stack(kernels, len(local_experts), 24, 16)
    x = activations(kernels, 18, 24)
    logits = activations(kernels, 18, 7)
    logits[0, [2, 6]] = 20  # neither is ours
    routing = route(kernels, logits, spec)
    chosen, _ = reference.route(logits.cpu(), 2, renormalize=True)
    ours = (chosen >= local_experts.start) & (chosen < local_experts.stop)
    assert routing.experts.tolist() == torch.where(ours, chosen - local_experts.start, -1).tolist()
    found = mlp(kernels, x, routing, up, down)
    assert_close(kernels, found, expected_mlp(x, logits, spec, up_weights, down_weights))
    assert not mlp(kernels, x[:1].clone(), route(kernels, logits[:1].clone(), spec), up, down).any()


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
@pytest.mark.parametrize("columns", [(None, None), (128, 32)], ids=["in order", "reordered"])
def test_quantized_experts(kernels, code, columns):
    """Reordered, the first stack has more columns than inputs and the second has fewer."""
    up, up_weights = quantized_stack(kernels, code, 3, outputs=2 * 64, inputs=96, columns=columns[0])
    down, down_weights = quantized_stack(kernels, code, 3, outputs=45, inputs=64, columns=columns[1])
    x = activations(kernels, 5, 96)
    logits = activations(kernels, 5, 4)
    logits[4, 3] = 2
    spec = RouterSpec(top_k=2, renormalize=True, local_experts=range(1, 4))
    together = mlp(kernels, x, route(kernels, logits, spec), up, down)
    expected = expected_mlp(x, logits, spec, up_weights, down_weights)
    assert_close(kernels, together, expected, at_least=2**-13 if rounds_inputs(kernels, code) else 0)
    assert torch.equal(mlp(kernels, x[4:].clone(), route(kernels, logits[4:].clone(), spec), up, down), together[4:])


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
def test_quantized_experts_of_a_real_width(gpu_kernels, code):
    kernels = gpu_kernels
    width = 128 if is_interpreted(kernels) else 768
    up, up_weights = quantized_stack(kernels, code, 3, outputs=2 * width, inputs=width, columns=None)
    down, down_weights = quantized_stack(kernels, code, 3, outputs=width, inputs=width, columns=None)
    for tokens in (2,) if is_interpreted(kernels) else (2, 60, 600):
        x = activations(kernels, tokens, width)
        logits = activations(kernels, tokens, 3)
        found = mlp(kernels, x, route(kernels, logits, router(3, 2)), up, down)
        assert_close(kernels, found, expected_mlp(x, logits, router(3, 2), up_weights, down_weights))


def test_a_recording_follows_new_routings_at_any_number_of_rows(kernels):
    up, _ = dense_stack(kernels, 3, 32, 16)
    down, _ = dense_stack(kernels, 3, 16, 16)
    x = activations(kernels, 8, 16)
    logits = activations(kernels, 8, 3)
    batch = make_batch(kernels, [0] * 8, range(8))

    def layer(rows):
        first_rows = replace(batch, rows=batch.rows[:rows], positions=batch.positions[:rows])
        return (mlp(kernels, x[:rows], kernels.route(logits[:rows], first_rows, router(3, 2)), up, down),)

    replay = kernels.record(layer, 8)
    for rows in (8, 1, 3):
        x.normal_()
        logits.normal_()
        batch.positions.fill_(-1)[:rows] = 0
        assert torch.equal(replay(rows)[0][:rows], layer(rows)[0])


@only_triton
def test_padding_routes_nowhere(kernels):
    stack, _ = dense_stack(kernels, 4, 20, 16)
    x = activations(kernels, 5, 16)
    logits = activations(kernels, 5, 4)
    x[3:] = torch.nan
    logits[4] = torch.nan
    positions = [7, 8, 0, -1, -1]
    spec = router(4, 2)
    assert route(kernels, logits, spec, positions).experts[3:].tolist() == [[-1, -1], [-1, -1]]
    padded = project(kernels, x, logits, spec, stack, positions)
    assert torch.equal(padded[:3], project(kernels, x[:3], logits[:3], spec, stack))
    assert not padded[3:].any()


def test_one_expert_takes_many_of_the_shortest_tiles(gpu_kernels):
    kernels = gpu_kernels
    stack, weights = dense_stack(kernels, 10, 70, 136)
    x = activations(kernels, 140, 136)
    logits = activations(kernels, 140, 10)
    logits[:131, 4] = 20  # more than one band of tiles
    spec = router(10, 1)
    assert_close(kernels, project(kernels, x, logits, spec, stack), expected_projection(x, logits, spec, weights))


@only_triton
def test_stack_offsets_past_32_bits(kernels):
    small, weights = dense_stack(kernels, 1, 256, 2**11)
    count = 2**31 // weights.numel() + 1
    data = torch.empty(count, *weights.shape[1:], dtype=kernels.dtype, device=kernels.device)  # on a CPU, never touched
    data[-1] = small.data[0]
    x = activations(kernels, 1, small.inputs)
    logits = on_device(kernels, [[0] * (count - 1) + [1]])
    found = project(kernels, x, logits, router(count, 1), replace(small, data=data))
    assert_close(kernels, found, x.cpu().double() @ weights[0].double().T)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 2), (5, 2), (9, 1), (9, 3), (6, 4)])
def test_a_launch_has_tiles_for_any_routing(tokens, top_k):
    from octavo_worker.kernels.triton.products.launches import max_row_tiles

    routings = (
        counts for counts in combinations_with_replacement(range(tokens + 1), 3) if sum(counts) <= tokens * top_k
    )
    needed = max(sum(-(-count // 4) for count in counts) for counts in routings)
    assert max_row_tiles(tokens=tokens, top_k=top_k, num_buckets=3, tile_rows=4) == needed
