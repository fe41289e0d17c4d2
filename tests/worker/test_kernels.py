"""Each kernel against its reference, and each row's bits against the same row among others."""

import pytest
import torch

from octavo_worker.kernels.activations import ClampedSwiglu
from octavo_worker.kernels.interface import PAGE, HeadNorms, Heads, NormWeights, Term, Update
from octavo_worker.layers.norm import Norm
from tests.support import reference
from tests.support.kernels import activations, assert_close, integers, is_triton, make_batch, new_cache, pack
from tests.support.paged_attention import PagedAttention


def stored_types(kernels):
    """A GPU converts weights and cache to the activations' type. A CPU keeps any."""
    return [kernels.dtype] if is_triton(kernels) else [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (50, 33), (112, 64), (257, 512)])
def test_linear(kernels, outputs, inputs):
    for dtype in stored_types(kernels):
        weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
        x, packed = activations(kernels, 211, inputs), pack(kernels, weight, bias)
        assert packed.data.dtype == dtype
        together, expected = kernels.linear(x, packed), x.cpu().double() @ weight.double().T
        assert_close(kernels, together, expected + bias)
        assert_close(kernels, kernels.linear(x[:99], pack(kernels, weight)), expected[:99])
        for rows in (1, 3, 14) if is_triton(kernels) else range(1, 15):
            assert torch.equal(kernels.linear(x[rows : 2 * rows].clone(), packed), together[rows : 2 * rows])


def test_embed(kernels):
    batch = make_batch(kernels, [1, 1, 0], [1, 2, 0], history=[[36, 0, 0], [0, 9, 16]])
    for dtype in stored_types(kernels):
        tokens, places = torch.randn(37, 21).to(dtype), torch.randn(5, 21).to(dtype)
        table, expected = pack(kernels, tokens), tokens[[9, 16, 36]].float()
        assert torch.equal(kernels.embed(batch, table, None).cpu().float(), expected)
        assert_close(kernels, kernels.embed(batch, table, pack(kernels, places)), expected + places[[1, 2, 0]])
        shard = kernels.embed(batch, pack(kernels, tokens[10:36]), None, first_token=10)
        assert torch.equal(shard.cpu().float(), expected * torch.tensor([[0], [1], [0]]))


@pytest.mark.parametrize("width", [7, 100, 4096])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(kernels, width, centred):
    residual, update = activations(kernels, 19, width) + 3, activations(kernels, 19, width)
    scale, shift, summed = torch.randn(width), torch.randn(width) if centred else None, residual + update
    weights = NormWeights(kernels.place(scale), kernels.place(shift) if centred else None, 1e-2)
    normed = Norm(kernels, weights)(residual, update)
    assert torch.equal(residual, summed)
    assert_close(kernels, normed, reference.norm(summed.cpu(), scale, shift, 1e-2))
    assert torch.equal(Norm(kernels, weights)(summed[4:5].clone(), torch.zeros_like(update[:1])), normed[4:5])
    assert_close(kernels, Norm(kernels, weights)(summed), normed)


def test_norm_scales_the_update(kernels):
    residual = activations(kernels, 5, 100)
    update = activations(kernels, 5, 100)
    scale = torch.randn(100)
    summed = residual.double() + 0.22 * update.double()
    normed = Norm(kernels, NormWeights(kernels.place(scale), None, 1e-2))(
        residual, Update.of(update)._replace(scale=0.22)
    )
    assert_close(kernels, residual, summed)
    assert_close(kernels, normed, reference.norm(summed.cpu(), scale, None, 1e-2))


@pytest.mark.parametrize("num_norms", [0, 3])
def test_an_update_of_normalized_terms_and_several_norms_of_the_stream(kernels, num_norms):
    stream, first, second = (activations(kernels, 3, 1100) for _ in range(3))
    scales = torch.rand(6, 1100) + 0.5
    norms = [NormWeights(kernels.place(scale), None, 1e-2) for scale in scales]

    def normed(x, index):
        return reference.norm(x.cpu(), scales[index], None, 1e-2)

    expected = (stream.cpu() + 0.3 * normed(normed(first, 0) + normed(second, 1), 2)) * 0.7
    terms = Term(first, norm=norms[0]), Term(second, norm=norms[1])
    update = Update(terms=terms, norm=norms[2], scale=0.3, stream_scale=0.7)
    found = kernels.add_and_norm(stream, update, norms[3 : 3 + num_norms])
    assert_close(kernels, stream, expected)
    assert len(found) == num_norms
    for index, each in enumerate(found, start=3):
        assert_close(kernels, each, normed(expected, index))


def test_scale(kernels):
    x = activations(kernels, 3, 1030)
    expected = (x.float() * 0.3).to(kernels.dtype)
    kernels.scale(x, 0.3)
    assert torch.equal(x, expected)


def test_a_gated_term(kernels):
    before = activations(kernels, 5, 1030)
    x = activations(kernels, 5, 1030)
    gate = torch.tensor([[-1000.0], [-2.0], [0.0], [0.7], [1000.0]]).to(kernels.device, kernels.dtype)
    out = kernels.evaluate(Update(terms=(Term(before.clone()), Term(x, gate=gate))))
    assert_close(kernels, out, before.double() + gate.double().sigmoid() * x.double())
    alone = kernels.evaluate(Update(terms=(Term(before[3:4].clone()), Term(x[3:4].clone(), gate=gate[3:4].clone()))))
    assert torch.equal(alone, out[3:4])


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", False)])
def test_activation(kernels, activation, gated):
    x = activations(kernels, 9, 2090) * torch.logspace(-3, 1.6, 9)[:, None].to(kernels.device, kernels.dtype)
    assert_close(kernels, kernels.activate(x, activation, gated), reference.activate(x, activation, gated))
    assert len(kernels.activate(torch.full_like(x, 0.7), activation, gated).float().unique()) == 1


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        ("silu", True),
        ("gelu_tanh", True),
        ("gelu", False),
        ("relu2", False),
        (ClampedSwiglu(alpha=1.702, limit=1.5), True),
        (ClampedSwiglu(alpha=1, limit=1.5, offset=0), True),
    ],
    ids=str,
)
def test_a_product_with_an_activation_gives_the_bits_of_the_two_apart(kernels, activation, gated):
    weight = (torch.randn(2 * 37, 48) / 7).to(kernels.dtype)
    bias = torch.randn(2 * 37).to(kernels.dtype)
    packed = pack(kernels, weight, bias)
    for rows in (3, 70):
        x = activations(kernels, rows, 48)
        product = kernels.linear(x, packed)
        fused = kernels.linear(x, packed, activation, gated)
        assert_close(kernels, fused, reference.activate(product, activation, gated))
        assert torch.equal(fused, kernels.activate(product, activation, gated))


def test_a_table_is_looked_up_by_computed_ids(kernels):
    """As many for each token as a kernel has written. An id outside the table, such as another rank's, gives zeros."""
    table = torch.randn(50, 24).to(kernels.dtype)
    ids = torch.tensor([[10, 59, 31], [-1, 9, 60]])
    batch = make_batch(kernels, rows=range(6), positions=[0] * 6, history=ids.view(-1, 1))
    found = kernels.embed(batch, pack(kernels, table), None, first_token=10)
    assert_close(kernels, found, torch.cat([table[[0, 49, 21]], torch.zeros(3, 24)]))


def test_relu2_keeps_a_nan(kernels):
    x = torch.tensor([[torch.nan, -3, 0, 3]]).to(kernels.device, kernels.dtype)
    assert kernels.activate(x, "relu2", gated=False).nan_to_num(7).tolist() == [[7, 0, 0, 9]]


def test_scatter(kernels):
    x, out = activations(kernels, 4, 1030), activations(kernels, 3, 1030)
    expected = torch.stack([x[3], out[1], x[1]])
    kernels.scatter(x, integers(kernels, [-1, 2, -1, 0]), out)
    assert torch.equal(out, expected)


def test_parts_are_added_from_the_left(kernels):
    parts, out = activations(kernels, 5, 3, 1030), activations(kernels, 3, 1030)
    kernels.add_in_order(parts, out)
    assert torch.equal(out, sum(parts.float()).to(kernels.dtype))


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(9, 3, 64), {}),
        (Heads(2, 2, 80), {"rotated": False}),
        (Heads(7, 1, 96), {}),
        (Heads(4, 2, 128), {"window": 70}),
        (Heads(6, 1, 256), {}),
        (Heads(2, 1, 24), {}),
    ],
    ids=str,
)
def test_attention_on_a_ragged_batch_and_again_in_other_chunks(kernels, heads, options):
    for dtype in stored_types(kernels):
        paged = PagedAttention(kernels, heads, dtype, [1, 17, 270], **options)
        spans = [(0, 0, 1), (1, 0, 17), (2, 0, 270)]
        whole = paged.step(spans)
        for result, span in zip(whole, spans, strict=True):
            paged.check(result, *span)
        for spans in ([(2, 269, 270)], [(1, 16, 17), (2, 251, 262), (0, 0, 1)], [(2, 127, 129)]):
            for result, (row, start, end) in zip(paged.step(spans), spans, strict=True):
                assert torch.equal(result, whole[row][start:end])


@pytest.mark.parametrize("scale", [1 / 64, 0.3])
def test_attention_with_a_scale_of_its_own(kernels, scale):
    paged = PagedAttention(kernels, Heads(4, 2, 64), kernels.dtype, [40], scale=scale)
    (result,) = paged.step([(0, 0, 40)])
    paged.check(result, 0, 0, 40)
    assert torch.equal(paged.step([(0, 39, 40)])[0], result[39:])


def test_attention_with_a_norm_on_each_head(kernels):
    heads, scales = Heads(6, 2, 24), torch.randn(2, 24)
    paged = PagedAttention(kernels, heads, kernels.dtype, [9], norms=HeadNorms(kernels.place(scales), 1e-2))
    (result,) = paged.step([(0, 0, 9)])
    assert torch.equal(paged.step([(0, 8, 9)])[0], result[8:])
    *normed, values = paged.sequences[0].cpu().view(9, 10, 24).split([6, 2, 2], dim=1)
    normed = [reference.norm(x.flatten(0, 1), s, None, 1e-2).view_as(x) for x, s in zip(normed, scales, strict=True)]
    paged.sequences[0] = torch.cat([*normed, values], dim=1).flatten(1)
    paged.check(result, 0, 0, 9)


def test_cache_offsets_past_32_bits(kernels):
    heads = Heads(2, 1, 128)
    paged = PagedAttention(kernels, heads, kernels.dtype, [20])
    paged.pages += 2**31 // (PAGE * heads.size)
    paged.cache = new_cache(kernels, int(paged.pages.max()) + 1, heads, kernels.dtype)  # on a CPU, never touched
    paged.check(paged.step([(0, 0, 20)])[0], 0, 0, 20)


def test_a_recording_gives_the_same_bits_for_any_number_of_rows(kernels):
    x, weights = activations(kernels, 20, 48), [pack(kernels, torch.randn(48, 48) / 5) for _ in range(3)]

    def layers(rows):
        hidden = x[:rows]
        for weight in weights:
            hidden = kernels.activate(kernels.linear(hidden, weight), "gelu_tanh", gated=False)
            hidden = kernels.exchange(hidden, 48, lambda source, out: out.copy_(source.flip(1)))
        return (hidden,)

    replay = kernels.record(layers, 20)
    for rows in (20, 1, 13):
        x.normal_()
        assert torch.equal(replay(rows)[0][:rows], layers(rows)[0])
