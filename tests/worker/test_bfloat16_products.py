"""`--cpu-bfloat16`."""

import pytest
import torch

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_worker.kernels.cpu.backend import CpuKernels
from octavo_worker.kernels.cpu.simd import HAS_BFLOAT16_PRODUCTS
from octavo_worker.kernels.interface import Heads, RouterSpec
from octavo_worker.parallel.group import Group
from octavo_worker.settings import WorkerSettings
from octavo_worker.startup.devices import choose_device
from tests.support import reference
from tests.support.in_process import generate, load
from tests.support.kernels import assert_close, combine, make_batch, pack
from tests.support.paged_attention import PagedAttention

needs_the_instructions = pytest.mark.skipif(not HAS_BFLOAT16_PRODUCTS, reason="needs AVX512-BF16")


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return CpuKernels(threads=2, bfloat16_products=True)


@needs_the_instructions
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (50, 33), (257, 512)])
def test_a_linear_layer_rounds_its_input_and_nothing_else(kernels, outputs, inputs):
    x, weight = torch.randn(211, inputs), (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    packed = pack(kernels, weight)
    together = kernels.linear(x, packed)
    assert_close(kernels, together, x.bfloat16().double() @ weight.double().T)
    for rows in (*range(1, 15), 48, 49):
        assert torch.equal(kernels.linear(x[rows : 2 * rows].clone(), packed), together[rows : 2 * rows])


@needs_the_instructions
def test_an_embedding_reads_pairs_of_weights(kernels):
    tokens = torch.randn(37, 21).bfloat16()
    batch = make_batch(kernels, [0, 0, 0], [0, 1, 2], history=[[9, 16, 36]])
    assert torch.equal(kernels.embed(batch, pack(kernels, tokens), None), tokens[[9, 16, 36]].float())


@needs_the_instructions
def test_each_head_of_an_odd_size_has_its_own_pairs(kernels):
    x, weights = torch.randn(9, 3, 21), torch.randn(3, 10, 21).bfloat16()
    stack = kernels.pack_experts([[weight] for weight in weights], count=3, outputs=10, inputs=21)
    expected = torch.einsum("thi,hoi->tho", x.bfloat16().double(), weights.double())
    assert_close(kernels, kernels.linear_by_head(x.flatten(1), stack), expected.flatten(1))


@needs_the_instructions
def test_experts_round_their_input_however_many_rows_they_get(kernels):
    x, weights = torch.randn(450, 77), (torch.randn(2, 50, 77) / 9).bfloat16()
    logits = torch.tensor([[0.0, 1.0]] * 447 + [[1.0, 0.0]] * 3)
    stack = kernels.pack_experts([[weight] for weight in weights], count=2, outputs=50, inputs=77)

    def project(rows):
        batch = make_batch(kernels, [0] * 450, range(450))
        routing = kernels.route(logits[rows], batch, RouterSpec(top_k=1, renormalize=True, local_experts=range(2)))
        return combine(kernels, kernels.grouped_linear(x[rows], stack, routing, by_slot=False), routing)

    together = project(slice(None))
    assert_close(
        kernels, together, torch.einsum("ti,toi->to", x.bfloat16().double(), weights[logits.argmax(1)].double())
    )
    assert torch.equal(project(slice(445, 449)), together[445:449])


@needs_the_instructions
@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(9, 3, 64), 0), (Heads(4, 2, 128), 70), (Heads(2, 1, 24), 0)], ids=str
)
def test_attention_is_close_and_the_same_in_any_chunks(kernels, heads, window):
    paged = PagedAttention(kernels, heads, torch.bfloat16, [271], window=window)
    (whole,) = paged.step([(0, 0, 271)])
    expected = reference.attention(paged.sequences[0], paged.spec, torch.bfloat16, 0)
    assert_close(kernels, whole, expected, at_least=2e-2)
    for start, end in ((269, 270), (270, 271), (251, 262), (127, 129), (0, 1)):
        assert torch.equal(paged.step([(0, start, end)])[0], whole[start:end])


@needs_the_instructions
@pytest.mark.parametrize("heads", [Heads(4, 1, 56, latent=40), Heads(5, 5, 23)], ids=str)
def test_attention_to_a_latent_or_an_odd_head_is_close_to_that_in_float32(heads):
    results = []
    for bfloat16_products in (False, True):
        torch.manual_seed(0)
        paged = PagedAttention(CpuKernels(2, bfloat16_products), heads, torch.bfloat16, [151], rotated=False)
        results += paged.step([(0, 0, 151)])
        assert torch.equal(paged.step([(0, 148, 149)])[0], results[-1][148:149])
    assert_close(paged.kernels, *results, at_least=2e-2)


@needs_the_instructions
def test_a_worker_computes_otherwise_and_says_so(tiny_llama):
    workers = [load(tiny_llama, device="cpu", dtype="bfloat16", cpu_bfloat16=flag) for flag in (False, True)]
    plain, rounded = (generate(worker, [(range(5, 40), 1, Sampling(logprobs=1))]) for worker in workers)
    assert plain != rounded
    assert workers[0][1].dtype != workers[1][1].dtype


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("flag", [None, False])
def test_it_is_the_default_where_it_can_work(monkeypatch, dtype, has_instructions, flag):
    monkeypatch.setattr("octavo_worker.kernels.cpu.simd.HAS_BFLOAT16_PRODUCTS", has_instructions)
    settings = WorkerSettings(model="unused", device="cpu", **({} if flag is None else {"cpu_bfloat16": flag}))
    device = choose_device(settings, Group(settings), threads=1)
    is_on = flag is None and has_instructions and dtype == "bfloat16"
    assert device.kernels(getattr(torch, dtype), fp8_products=False)._bfloat16_products == is_on
    assert str(device.numerics(getattr(torch, dtype), has_integer_codes=False)) == dtype + " products" * is_on


@pytest.mark.parametrize(
    ("device", "dtype", "cause"),
    [("cpu", "float32", "--dtype bfloat16"), ("cpu", "bfloat16", "AVX512-BF16"), ("cuda", "bfloat16", "--device cpu")],
)
def test_it_is_refused_where_it_cannot_work(tiny_llama, monkeypatch, device, dtype, cause):
    monkeypatch.setattr("octavo_worker.kernels.cpu.simd.HAS_BFLOAT16_PRODUCTS", False)
    with pytest.raises(StartupError, match=cause):
        load(tiny_llama, device=device, dtype=dtype, cpu_bfloat16=True)
