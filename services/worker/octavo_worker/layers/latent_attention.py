"""Latent attention in its absorbed form, for prompts and decoding alike, so that both round the same.

A token's cache is its rotary key and then its latent. Each head's matrix for keys moves onto its query, and its matrix
for values comes after the attention.
"""

from dataclasses import replace

import torch

from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import AttentionSpec, Heads, Matrix
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import Linear, parts_by_output, rows_of
from octavo_worker.models.latent import LatentAttention

_MOST_HEADS_TOGETHER = 16  # that share one reading of the cache; their sums must fit a GPU's registers
_EPSILON = 1e-6  # of the two inner norms, whatever the config says


def latent_attention(layers: LayerBuilder, config: LatentAttention, name: str) -> Attention:
    kernels = layers.kernels
    count = config.num_attention_heads // layers.shard.size
    heads = Heads(
        query=count,
        key_value=next(
            groups for groups in range(1, count + 1) if count % groups == 0 and count // groups <= _MOST_HEADS_TOGETHER
        ),
        size=config.qk_rope_head_dim + config.kv_lora_rank,
        latent=config.kv_lora_rank,
    )
    spec = AttentionSpec(
        heads=heads, scale=config.attention_scale, rotary=layers.rotary(config.rope_parameters, config.qk_rope_head_dim)
    )
    queries = _queries(layers, config, name)
    latent, rotary_key = _latent_and_rotary_key(layers, config, name)
    for_keys, for_values = _head_matrices(layers, config, name)
    stored_out = Stored(f"{name}.o_proj", bias=config.attention_bias)
    out = layers.linears.row_parallel(stored_out, count=config.num_attention_heads, unit=config.v_head_dim)
    return Attention(
        kernels=kernels,
        spec=spec,
        qkv=lambda x: kernels.concatenate([kernels.linear_by_head(queries(x), for_keys), rotary_key(x), latent(x)]),
        out=lambda attended: out(kernels.linear_by_head(attended, for_values)),
        cache=layers.cache(spec, name),
    )


def _queries(layers: LayerBuilder, config: LatentAttention, name: str) -> Linear:
    def by_head(stored: Stored, inputs: int) -> Linear:
        size = config.qk_nope_head_dim + config.qk_rope_head_dim
        return layers.linears.of_parts(
            parts_by_output([stored], inputs, [config.num_attention_heads], size, layers.shard)
        )

    rank = config.q_lora_rank
    if rank is None:
        return by_head(Stored(f"{name}.q_proj"), inputs=config.hidden_size)
    down = layers.linears.replicated(Stored(f"{name}.q_a_proj", bias=config.attention_bias), rank, config.hidden_size)
    norm = layers.norm_with(layers.vector(f"{name}.q_a_layernorm.weight", rank), _EPSILON)
    up = by_head(Stored(f"{name}.q_b_proj"), inputs=rank)
    return lambda x: up(norm(down(x)))


def _latent_and_rotary_key(layers: LayerBuilder, config: LatentAttention, name: str) -> tuple[Linear, Linear]:
    stored = Stored(f"{name}.kv_a_proj_with_mqa", bias=config.attention_bias)
    rank = config.kv_lora_rank
    size = config.qk_rope_head_dim
    down = layers.linears.replicated(stored, outputs=rank + size, inputs=config.hidden_size, rows=slice(0, rank))
    norm = layers.norm_with(layers.vector(f"{name}.kv_a_layernorm.weight", rank), _EPSILON)
    if config.rope_interleave:  # the even dimensions and then the odd ones, which is how the kernels pair them
        halves = [replace(stored, parity=parity) for parity in range(2)]
        spans = [(rank // 2, size // 2)]
        parts = [part for half in halves for part in rows_of(half, (rank + size) // 2, config.hidden_size, spans)]
    else:
        parts = rows_of(stored, rank + size, config.hidden_size, spans=[(rank, size)])
    return lambda x: norm(down(x)), layers.linears.of_parts(parts)


def _head_matrices(layers: LayerBuilder, config: LatentAttention, name: str) -> tuple[Matrix, Matrix]:
    """The first also carries a query's rotary part to the front, in the order of the key's."""
    plain = config.qk_nope_head_dim
    turning = config.qk_rope_head_dim
    size = plain + config.v_head_dim
    (part,) = parts_by_output(
        [Stored(f"{name}.kv_b_proj")], config.kv_lora_rank, [config.num_attention_heads], unit=size, shard=layers.shard
    )
    by_head = layers.matrices.expanded(part).unflatten(0, (-1, size))
    order = [*range(0, turning, 2), *range(1, turning, 2)] if config.rope_interleave else list(range(turning))
    for_keys = by_head.new_zeros(len(by_head), turning + config.kv_lora_rank, plain + turning)
    for_keys[:, :turning, plain:] = torch.eye(turning)[order]
    for_keys[:, turning:, :plain] = by_head[:, :plain].mT
    return layers.matrices.stack(for_keys), layers.matrices.stack(by_head[:, plain:])
