"""The recurrent kernels follow the recurrence, and give a token the same bits however its request reaches them."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from octavo_runtime.errors import StartupError
from octavo_worker.kernels.interface import Run, StateRuns
from octavo_worker.kernels.recurrence import LINE, DeltaSpec, StateCache
from tests.support.kernels import TOLERANCES, activations, assert_close, integers, is_interpreted, make_batch
from tests.worker.conftest import KINDS, ON_GPU

SLABS = 3
STATES = 6
MOST_RUNS = 5
LONGEST_DRAFT = 32
SLOTS = 100


class Shape(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int = 4
    row: int = 256  # a page's floats in one slab
    kind: str = "delta net"  # or "mamba" or "kda"
    log_decay_bound: float = 0.0
    dt_limits: tuple[float, float] = (0.0, math.inf)
    largest_rate: float = 3.0


# On a GPU these are Qwen3.5-27B's widths, and a long step takes the scan's other tile.
USUAL = Shape(16, 48, 128, 128, row=8192) if ON_GPU else Shape(1, 2, 16, 16)
# There, these have the widths of Nemotron 3 Nano and of a rank of GLM-5.3-Flash.
MAMBA = (Shape(8, 64, 128, 64, row=8192) if ON_GPU else Shape(1, 2, 16, 8))._replace(kind="mamba")
KDA = (Shape(16, 16, 128, 128, row=8192) if ON_GPU else Shape(1, 1, 16, 16))._replace(kind="kda", log_decay_bound=-5)
LONG = 700 if ON_GPU else 37
ODD = {
    "five taps and wider values": Shape(1, 1, 12, 40, taps=5),
    "one tap and wider keys": Shape(2, 2, 36, 7, taps=1),
    "three taps, and vectors that straddle pages": Shape(1, 1, 64, 24, taps=3, row=48),
}
ODD_KINDS = {
    "mamba with groups and limits on dt": Shape(2, 4, 12, 20, kind="mamba", dt_limits=(0.4, 1.1)),
    "kda with no bound": Shape(2, 2, 20, 20, kind="kda", taps=3, row=48),
    # Within one chunk, the product of either one's decays underflows.
    "kda that forgets at once": Shape(1, 1, 16, 16, kind="kda", largest_rate=100),
    "kda at its bound": KDA._replace(largest_rate=100),
}

# The interpreter is slow, and its float32 takes no path through a state that its float16 does not.
without_interpreted_float32 = pytest.mark.parametrize(
    "kernels", [kind for kind in KINDS if kind != "triton-float32"], indirect=True
)


@dataclass
class Piece:
    """A request's tokens in a step. `source` and `target` are rows of the page tables."""

    request: tuple[torch.Tensor, torch.Tensor]
    start: int
    end: int
    source: int = 0
    target: int = 0
    repeats: bool = False
    draft_tokens: int = 0  # the last ones, which the state does not take
    snapshots: dict[int, int] = field(default_factory=dict)  # rows, by position


class Layer:
    """The second of two layers, in a pool of shuffled pages where all that is unwritten is NaN."""

    def __init__(self, kernels, shape):
        self.kernels = kernels
        self.widths = [shape.key_heads * shape.key_size] * 2 + [shape.value_heads * shape.value_size]
        is_mamba = shape.kind == "mamba"
        decays = shape.value_heads * (shape.key_size if shape.kind == "kda" else 1)
        self.betas = 0 if is_mamba else shape.value_heads
        rates = torch.logspace(-2, math.log10(shape.largest_rate), decays)  # from a long memory to none
        # Under a bound, only a very negative input is remembered for long.
        biases = torch.randn(decays) - (3 / rates * (rates < 3) if shape.log_decay_bound else 0)
        self.spec = DeltaSpec(
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            convolution=kernels.place(torch.randn(shape.taps, sum(self.widths)) / shape.taps**0.5),
            decay_terms=kernels.place(torch.stack([rates, biases])),
            norm_scale=kernels.place(torch.rand(self.widths[-1])),
            epsilon=1e-5,
            convolution_bias=kernels.place(torch.randn(sum(self.widths)) / 2) if is_mamba else None,
            dt_limits=shape.dt_limits,
            log_decay_bound=shape.log_decay_bound,
            sigmoid_gate=shape.kind == "kda",
            skips=kernels.place(torch.randn(shape.value_heads)) if is_mamba else None,
        )
        lines = kernels.recurrent.state_lines(self.spec)
        pages = -(-2 * lines * LINE // (SLABS * shape.row))
        self.tables = integers(kernels, torch.randperm(STATES * pages).view(STATES, pages))
        pool = torch.empty(SLABS, STATES * pages, shape.row, device=kernels.device)
        pool.view(torch.int32).fill_(-1)  # NaN in every type
        self.state = StateCache(pool=pool, first_line=lines)
        self.log = activations(kernels, SLOTS, self.spec.log_width).fill_(torch.nan)
        self.slot_positions = integers(kernels, [-1] * SLOTS)
        self.free_slots = torch.randperm(SLOTS).tolist()
        self.logged = {}  # by row: the slots of its last draft

    def request(self, length):
        qkvz = activations(self.kernels, length, sum(self.widths) + self.widths[-1])
        return qkvz, activations(self.kernels, length, self.betas + self.spec.decay_terms.shape[1])

    def step(self, *pieces, padding=0):
        """Each piece's outputs."""
        runs = []
        stops = []
        positions = []
        read = []
        written = []
        num_read = sum(len(self.logged.get(piece.target, [])) for piece in pieces)
        for piece in pieces:
            logged = self.logged.get(piece.target, [])
            self.logged[piece.target] = [self.free_slots.pop() for _ in range(piece.draft_tokens)]
            in_log = len(read), len(logged), num_read + len(written), piece.draft_tokens
            read += logged
            written += self.logged[piece.target]
            own = sorted([*piece.snapshots.items(), (piece.end - piece.draft_tokens, piece.target)])
            if piece.draft_tokens:
                own.append((piece.end, -1))
            source = piece.source if piece.start or piece.repeats else -1
            runs.append(Run(len(positions), source, piece.repeats, len(stops), len(stops) + len(own), *in_log))
            stops += [(len(positions) + position - piece.start, target) for position, target in own]
            positions += range(piece.start, piece.end)
        runs += [Run(0, 0, 0, 0, 0)] * (MOST_RUNS - len(runs))
        positions += [-1] * padding
        states = StateRuns(
            pages=self.tables,
            runs=integers(self.kernels, runs),
            stops=integers(self.kernels, stops),
            slots=integers(self.kernels, (read + written + [0] * SLOTS)[:SLOTS]),
            slot_positions=self.slot_positions,
            longest_draft=max(run.num_logged for run in runs),  # so that no spare place hides a fault
        )
        self.free_slots += read
        batch = replace(make_batch(self.kernels, [0] * len(positions), positions), states=states)

        def batched(part):
            tokens = torch.cat([piece.request[part][piece.start : piece.end] for piece in pieces])
            return functional.pad(tokens, (0, 0, 0, padding), value=torch.nan)

        qkvz = batched(0)
        out = self.kernels.recurrent.delta_net(
            qkvz, qkvz[:, sum(self.widths) :], batched(1), batch, self.spec, self.state, self.log
        )
        return out[: len(out) - padding].clone().split([piece.end - piece.start for piece in pieces])

    def run(self, request, *cuts):
        """Alone, in a step between each two cuts."""
        starts = [0, *cuts]
        ends = [*cuts, len(request[0])]
        return torch.cat([self.step(Piece(request, start, end))[0] for start, end in zip(starts, ends, strict=True)])

    def assert_follows_reference(self, outputs, request):
        """An output is rounded several times on its way, and the norm then magnifies that."""
        assert_close(self.kernels, outputs, self.reference(request), at_least=3 * TOLERANCES[self.kernels.dtype])

    def reference(self, request):
        """Token by token, in float64."""
        spec = self.spec
        qkvz, ba = (part.cpu().double() for part in request)
        weights = spec.convolution.cpu().double()
        rates, biases = spec.decay_terms.cpu().double()
        qkv, z = qkvz.split([sum(self.widths), self.widths[-1]], dim=1)
        windows = functional.pad(qkv, (0, 0, len(weights) - 1, 0)).unfold(0, len(weights), 1)
        bias = 0 if spec.convolution_bias is None else spec.convolution_bias.cpu()
        q, k, v = functional.silu((windows * weights.T).sum(-1) + bias).split(self.widths, dim=1)
        group = spec.value_heads // spec.key_heads
        q, k = (x.unflatten(1, (spec.key_heads, -1)).repeat_interleave(group, dim=1) for x in (q, k))
        v = v.unflatten(1, (spec.value_heads, -1))
        if not spec.is_mamba:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q = q / spec.key_size**0.5
        b, a = ba[:, : self.betas], ba[:, self.betas :] + biases
        dt = functional.softplus(a).clamp(*spec.dt_limits)
        log_decays = spec.log_decay_bound * torch.sigmoid(rates * a) if spec.log_decay_bound else -rates * dt
        decays = log_decays.exp().unflatten(1, (spec.value_heads, -1, 1))
        matrix = torch.zeros(spec.value_heads, spec.key_size, spec.value_size, dtype=torch.float64)
        out = torch.empty_like(v)
        for token in range(len(out)):
            matrix *= decays[token]
            if spec.is_mamba:
                update = v[token] * dt[token, :, None]
            else:
                update = (v[token] - torch.einsum("hk,hkv->hv", k[token], matrix)) * b[token, :, None].sigmoid()
            matrix += k[token, :, :, None] * update[:, None, :]
            out[token] = torch.einsum("hk,hkv->hv", q[token], matrix)

        def normed(x, groups):
            x = x.unflatten(1, (groups, -1))
            return (x * (x.square().mean(-1, keepdim=True) + spec.epsilon).rsqrt()).flatten(1) * spec.norm_scale.cpu()

        gates = z.sigmoid() if spec.sigmoid_gate else functional.silu(z)
        if spec.is_mamba:
            return normed((out + spec.skips.cpu()[:, None] * v).flatten(1) * gates, spec.key_heads)
        return normed(out.flatten(1), spec.value_heads) * gates


@pytest.fixture(autouse=True)
def unwritten_scratch_is_nan(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(params=[USUAL, MAMBA, KDA], ids=lambda shape: shape.kind)
def layer(kernels, request):
    return Layer(kernels, request.param)


def test_a_prompt_follows_the_recurrence_and_can_be_cut_anywhere(layer):
    request = layer.request(LONG)
    whole = layer.run(request)
    layer.assert_follows_reference(whole, request)
    # Within the taps, at a chunk's end, and within a chunk.
    assert torch.equal(layer.run(request, 2, 16, 23), whole)
    if not is_interpreted(layer.kernels):
        for cut in (*range(1, 35), LONG - 1):
            assert torch.equal(layer.run(request, cut), whole), cut


def test_decoded_tokens_have_a_prompts_bits(layer):
    length, prompt = (18, 14) if is_interpreted(layer.kernels) else (LONG, 1)
    request = layer.request(length)
    assert torch.equal(layer.run(request, *range(prompt, length)), layer.run(request))


@without_interpreted_float32
def test_other_requests_and_padding_change_nothing(layer):
    first, second, third = (layer.request(length) for length in (18, LONG - 20, 3))
    (opening,) = layer.step(Piece(first, 0, 15))
    outputs = layer.step(
        Piece(third, 0, 3, target=2), Piece(first, 15, 18), Piece(second, 0, LONG - 20, target=1), padding=3
    )
    assert torch.equal(outputs[0], layer.run(third))
    assert torch.equal(torch.cat([opening, outputs[1]]), layer.run(first))
    assert torch.equal(outputs[2], layer.run(second))


@without_interpreted_float32
def test_requests_resume_from_snapshots(layer):
    request = layer.request(LONG)
    layer.step(Piece(request, 0, 15))
    # The first snapshot takes inputs and a tail that the step before left in the state.
    (rest,) = layer.step(Piece(request, 15, LONG, snapshots={16: 4, 32: 5}))
    resumed = layer.step(
        Piece(request, 16, 17, source=4, target=1),
        Piece(request, 16, 19, source=4, target=2),
        Piece(request, 32, 34, source=5, target=3),
    )
    resumed += layer.step(Piece(request, 17, 19, source=1, target=1), Piece(request, 34, 35, source=3, target=3))
    for start, outputs in zip((16, 16, 32, 17, 34), resumed, strict=True):
        assert torch.equal(outputs, rest[start - 15 :][: len(outputs)]), start


@without_interpreted_float32
def test_a_repeated_token_enters_the_state_once(layer):
    request = layer.request(18)
    whole = layer.run(request)
    start = 0
    for end in (1, 16, 17):  # a request's first token, a chunk's last, and a chunk's first
        (outputs,) = layer.step(Piece(request, start, end))
        (again,) = layer.step(Piece(request, end - 1, end, repeats=True))
        assert torch.equal(outputs, whole[start:end]), end
        assert torch.equal(again, whole[end - 1 : end]), end
        start = end
    assert torch.equal(layer.step(Piece(request, 17, 18))[0], whole[17:])


def check_drafts(layer, *schedules):
    """Each request has a prompt's length, and then for each step its draft's length and how much of that is right.

    With -1 right, the next step tries its last sure token again. With None, it sits the step out.
    """
    requests = [layer.request(prompt + sum(2 + step[0] for step in steps if step)) for prompt, *steps in schedules]
    expected = [layer.run(request) for request in requests]
    starts = [0] * len(requests)
    sure = [prompt for prompt, *_ in schedules]
    repeats = [False] * len(requests)
    for steps in zip(*(steps for _, *steps in schedules), strict=True):
        pieces = []
        for row, (length, right) in ((row, step) for row, step in enumerate(steps) if step):
            end = sure[row] + max(right, 0)
            parts = zip(requests[row], layer.request(length), strict=True)
            drafted = tuple(torch.cat([part[:end], wrong]) for part, wrong in parts)
            pieces.append(Piece(drafted, starts[row], sure[row] + length, row, row, repeats[row], length))
            repeats[row] = right < 0
            starts[row] = sure[row] + right
            sure[row] = starts[row] + 1
        for piece, outputs in zip(pieces, layer.step(*pieces, padding=1), strict=True):
            end = starts[piece.target] + repeats[piece.target]
            assert torch.equal(outputs[: end - piece.start], expected[piece.target][piece.start : end]), steps


@without_interpreted_float32
def test_accepted_draft_tokens_enter_the_state_and_the_others_leave_no_trace(layer):
    check_drafts(layer, [13, (5, 4), (2, -1), (2, 1), (0, 0)])


@pytest.mark.parametrize("kernels", [kind for kind in KINDS if ON_GPU or "triton" not in kind], indirect=True)
def test_drafts_may_end_anywhere_in_a_chunk(layer):
    for prompt in range(1, 18):
        check_drafts(layer, [prompt, (3, 3), (16, prompt - 2), (4, 2), (0, 0), (0, 0)], [1, *[(1, 1)] * 4, (0, 0)])


@pytest.mark.exhaustive
@without_interpreted_float32
def test_requests_share_the_log(layer):
    check_drafts(
        layer,
        [15, (LONGEST_DRAFT, LONGEST_DRAFT), (0, 0), (3, 0), (0, 0), (0, 0)],
        [1, (2, -1), (17, 15), None, (4, 4), (0, 0)],
        [16, (9, 2), (13, 13), (16, 16), None, (0, 0)],
    )


@pytest.mark.parametrize(
    "shape",
    [*ODD.values(), *(pytest.param(shape, marks=pytest.mark.exhaustive) for shape in ODD_KINDS.values())],
    ids=ODD | ODD_KINDS,
)
def test_odd_shapes(kernels, shape):
    layer = Layer(kernels, shape)
    request = layer.request(20)
    in_steps = layer.run(request, 15, 18)
    layer.assert_follows_reference(in_steps, request)
    if kernels.dtype != torch.float32:
        assert torch.equal(in_steps, layer.run(request))
    if not is_interpreted(kernels) or shape.taps == 5:
        check_drafts(layer, [2, (3, 2), (0, 0)])


def test_a_page_need_not_hold_whole_lines(gpu_kernels):
    """As with one FP8 KV head of 10."""
    layer = Layer(gpu_kernels, Shape(1, 1, 12, 20, row=40))
    request = layer.request(19)
    layer.assert_follows_reference(layer.run(request, 17), request)


def test_both_tiles_of_the_scan_give_the_same_bits(gpu_kernels, monkeypatch):
    layer = Layer(gpu_kernels, USUAL if ON_GPU else Shape(1, 1, 16, 48))
    request = layer.request(20)
    short = layer.run(request, 18)
    monkeypatch.setattr("octavo_worker.kernels.triton.delta_net.launches.SMALL_STEP_ROWS", 0)
    assert torch.equal(layer.run(request, 18), short)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_tile_for_decoding_is_used_only_if_it_agrees(gpu_kernels, monkeypatch, is_faulty):
    from octavo_worker.kernels.triton.delta_net import launches

    used = []

    def launch(*arguments, real=launches._launch):
        used.append(arguments[-1])
        return real(*arguments) * (1.01 if is_faulty and used[-1] == launches._DECODE_TILE else 1)

    monkeypatch.setattr(launches, "_launch", launch)
    monkeypatch.setattr(launches, "_PROBED_TOKENS", 20)
    hopper = gpu_kernels._chip._replace(capability=90, is_interpreted=False)
    gpu_kernels.recurrent = launches.TritonRecurrent(gpu_kernels.dtype, hopper)
    layer = Layer(gpu_kernels, USUAL if ON_GPU else Shape(1, 1, 16, 16))
    request = layer.request(3)
    layer.assert_follows_reference(layer.run(request, 2), request)
    prompt, decode = launches._PROMPT_TILE, launches._DECODE_TILE
    assert used == [prompt, decode, *[prompt if is_faulty else decode] * 2]


@pytest.mark.parametrize(
    ("capability", "itemsize", "tiles"), [(90, 2, 2), (90, 4, 1), (80, 2, 1), (89, 2, 1), (100, 2, 1), (120, 2, 1)]
)
def test_only_hopper_in_16_bits_has_two_tiles(capability, itemsize, tiles):
    from octavo_worker.kernels.triton.chips import INTERPRETED
    from octavo_worker.kernels.triton.delta_net.launches import scan_tile

    chip = INTERPRETED._replace(capability=capability)
    assert len({scan_tile(tokens, block=128, itemsize=itemsize, chip=chip) for tokens in (1, 512, 513, 8192)}) == tiles


@pytest.mark.parametrize("heads", [{"block": 256}, {"block": 128, "decays": 128}], ids=["wide", "kda"])
def test_a_head_too_large_for_one_warp_has_one_tile(heads):
    from octavo_worker.kernels.triton.chips import INTERPRETED
    from octavo_worker.kernels.triton.delta_net.launches import scan_tile

    hopper = INTERPRETED._replace(capability=90)
    assert scan_tile(1, itemsize=2, chip=hopper, **heads) == scan_tile(8192, itemsize=2, chip=hopper, **heads)


def test_a_step_or_a_state_too_large_is_refused(gpu_kernels):
    layer = Layer(gpu_kernels, Shape(1, 1, 4, 1))
    with pytest.raises(StartupError, match=r"a step of 1048576 tokens .* lower --max-num-batched-tokens"):
        layer.run(layer.request(2**20))
    layer.state = layer.state._replace(first_line=2**31 // LINE)
    with pytest.raises(StartupError, match="recurrent state takes over 8 GiB"):
        layer.run(layer.request(1))
