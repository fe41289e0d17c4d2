"""Hyper-connections, against transformers' modules."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from octavo_worker.kernels.interface import Term, Update
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, Stream
from octavo_worker.layers.norm import norm_with
from octavo_worker.layers.streams import HyperConnections, Widening
from octavo_worker.parallel.shard import Shard
from tests.support.kernels import activations, assert_close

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
