"""The kernels of several residual streams. Hyper-connections are compared with transformers' modules."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from octavo_worker.kernels.interface import NormWeights, Term, Update
from octavo_worker.kernels.streams import NgramTable
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, Stream
from octavo_worker.layers.norm import norm_with
from octavo_worker.layers.streams import HyperConnections, Widening
from octavo_worker.parallel.shard import Shard
from tests.support.kernels import activations, assert_close, make_batch

SIZE = 150  # three blocks of columns, of which the last is ragged
EPSILON = 0.01  # large enough to show where it is added


class StandInMixer:
    caches = ()

    def __call__(self, x, batch):
        return x


class TwoLayers:
    """Its attention is the identity, and its MLP doubles."""

    def __init__(self, kernels, count, rounds, learned_end):
        config = SimpleNamespace(
            hc_mult=count, hc_sinkhorn_iters=rounds, hc_eps=EPSILON, rms_norm_eps=0.1, hidden_size=SIZE
        )
        self.count = count
        self.connections = {
            f"layers.{index}.hc_{kind}": DeepseekV4HyperConnection(config)
            for index in range(2)
            for kind in ("attn", "ffn")
        }
        self.head = DeepseekV4HyperHead(config) if learned_end else None
        self.scale = torch.rand(SIZE) + 0.5
        tensors = {}
        for name, module in (self.connections | ({"hc_head": self.head} if learned_end else {})).items():
            for key, tensor in module.requires_grad_(False).named_parameters():
                tensors[f"{name}_{key.removeprefix('hc_')}"] = tensor.normal_(std=0.03 if tensor.dim() == 2 else 1)

        weights = SimpleNamespace(read=lambda name, *shape: tensors[name].view(shape))
        builder = LayerBuilder(weights, None, kernels, Shard(), hidden_size=SIZE, max_length=1)
        norm = norm_with(builder, self.scale, 0.2)
        hyper = HyperConnections(builder, count, rounds, epsilon=EPSILON, norm_epsilon=0.1)

        def doubled(x, batch):
            return Update(terms=(Term(x.clone()), Term(x)))

        blocks = [hyper.block(f"layers.{index}", norm, StandInMixer(), norm, doubled) for index in range(2)]
        end = hyper.learned_end(norm) if learned_end else hyper.mean_end(norm)
        self.model = Model(None, [Widening(kernels, count), *blocks, end], None, None)

    def __call__(self, x):
        return self.model.run_blocks(Stream(x), None)

    def reference(self, x):
        streams = x.cpu().float()[None, :, None].repeat(1, 1, self.count, 1)
        for name, connection in self.connections.items():
            post, comb, collapsed = connection(streams)
            output = torch.rms_norm(collapsed, [SIZE], self.scale, 0.2) * (2 if name.endswith("ffn") else 1)
            streams = post[..., None] * output[:, :, None] + comb.transpose(-1, -2) @ streams
        return torch.rms_norm(self.head(streams) if self.head else streams.mean(2), [SIZE], self.scale, 0.2)[0]


@pytest.mark.parametrize(("count", "rounds", "learned_end"), [(4, 20, True), (2, 1, False)])
def test_hyper_connections_match_transformers(kernels, count, rounds, learned_end):
    layers = TwoLayers(kernels, count, rounds, learned_end)
    x = activations(kernels, 3, SIZE)
    assert_close(kernels, layers(x), layers.reference(x))


def test_a_tokens_streams_do_not_depend_on_the_others(kernels):
    block = TwoLayers(kernels, count=4, rounds=2, learned_end=True).model.blocks[1]
    streams = activations(kernels, 34, 4 * SIZE)
    streams[20] *= 100
    together = block(Stream(streams), None)
    for token in (7, 33):
        alone = block(Stream(streams[token : token + 1]), None)
        assert torch.equal(alone.residual[0], together.residual[token])
        assert torch.equal(alone.others[0][0], together.others[0][token])
        assert torch.equal(alone.pending.terms[0].x[0], together.pending.terms[0].x[token])


def test_each_stream_takes_its_gated_update_and_has_its_own_norm(kernels):
    streams = activations(kernels, 5, 3 * SIZE)
    update = activations(kernels, 5, SIZE)
    gates = activations(kernels, 5, 10)[:, 7:]
    norm = NormWeights(kernels.place(torch.randn(3 * SIZE)), None, EPSILON)
    expected = streams.double().view(5, 3, SIZE) + 2 * gates.double().sigmoid()[:, :, None] * update[:, None]
    normed = kernels.streams.add_and_norm(streams, update, gates, 3, norm)
    assert_close(kernels, streams, expected.flatten(1))
    assert_close(kernels, normed, torch.rms_norm(expected, [SIZE], eps=EPSILON).flatten(1) * norm.scale)


def test_an_activation_reads_some_columns_of_a_wider_product(kernels):
    x = activations(kernels, 3, 17)[:, :13]
    assert_close(kernels, kernels.activate(x, "silu", gated=False), torch.nn.functional.silu(x.double()))


def test_the_gated_sum_of_streams(kernels):
    streams, gates = activations(kernels, 2, 5, 3 * SIZE)
    expected = (streams.double() * gates.double().sigmoid()).view(5, 3, SIZE).sum(1)
    assert_close(kernels, kernels.streams.gated_sum(streams, gates, 3), expected)


def test_a_value_is_gated_by_how_each_streams_query_and_key_match(kernels):
    queries, keys = activations(kernels, 2, 5, 3 * SIZE)
    keys[0] = 0
    value = activations(kernels, 5, SIZE)
    match = (queries.double() * keys).view(5, 3, SIZE).sum(2, keepdim=True) / SIZE**0.5
    expected = (match.sign() * match.abs().sqrt()).sigmoid() * value[:, None]
    assert_close(kernels, kernels.streams.gate_by_match(queries, keys, value), expected.flatten(1))


END = 9
HISTORY = [5, 248319, END, 7, 8, END, END, 3]
TRIGRAMS = [(5, END, END), (248319, 5, END), (END, 248319, 5), (7, END, END), (8, 7, END), (END, 8, 7)]
TRIGRAMS += [(END, END, END), (3, END, END)]
MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_ngrams_stop_at_the_end_token_and_find_rows_past_32_bits(kernels, dtype):
    """Only the rows that are looked up are ever touched. Some of each head's are another rank's."""
    size = 40
    last = 2**31 // size + 100
    hashes = [[*MULTIPLIERS[:2], 0, 53, -20], [*MULTIPLIERS, 59, last - 25]]
    rows = kernels.new_pages(last + 1, size, dtype)
    ends = {row: torch.randn(size).to(dtype) for row in (*range(40), *range(last - 40, last + 1))}
    for row, values in ends.items():
        rows.view(dtype)[row] = values
    expected = torch.zeros(len(HISTORY), 2, size)
    for position, (a, b, c) in enumerate(TRIGRAMS):
        for head, (x, y, z, modulus, first) in enumerate(hashes):
            expected[position, head] = ends.get((a * x ^ b * y ^ c * z) % modulus + first, 0)
    assert expected.any(2).any(0).all() and not expected.any(2).all(0).any()

    table = NgramTable(rows, 0.5, torch.tensor(hashes, device=kernels.device), END)
    batch = make_batch(kernels, [1] * 9, [*range(8), -1], history=[[4] * 8, HISTORY])
    assert torch.equal(kernels.streams.embed_ngrams(batch, table)[:8].cpu().float(), expected.flatten(1) / 2)
