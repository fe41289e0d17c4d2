"""One layer's attention beside flashinfer's, which reads the same pages. It has the 8B shape's heads."""

import sys

import flashinfer
import torch

from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.timing import seconds
from octavo_worker.kernels.interface import PAGE, AttentionSpec, Heads, KVCache
from tests.support.kernels import activations, assert_close, integers, make_batch, triton_kernels

_HEADS = Heads(query=32, key_value=8, size=128)
_WORKSPACE_BYTES = 256 << 20


def race(device: str, requests: int, context: int, new_tokens: int) -> float:
    """Octavo's speed over flashinfer's. Both plan outside the timing, since all layers share a step's plan."""
    kernels = triton_kernels(torch.device(device), torch.bfloat16, batch_invariant=False)
    pages = torch.randperm(requests * context // PAGE).view(requests, -1)
    shape = (pages.numel(), _HEADS.key_value, PAGE, _HEADS.size)
    keys, values = (torch.randn(shape, dtype=kernels.dtype, device=device) for _ in range(2))
    cache = KVCache(keys=keys.flatten(1), values=values.flatten(1))
    qkv = activations(kernels, requests * new_tokens, (_HEADS.query + 2 * _HEADS.key_value) * _HEADS.size)
    batch = make_batch(
        kernels,
        rows=torch.arange(requests).repeat_interleave(new_tokens),
        positions=torch.arange(context - new_tokens, context).repeat(requests),
        pages=pages,
        tile_sizes={kernels.tile_tokens(_HEADS)},
        lengths=[new_tokens] * requests,
    )
    spec = AttentionSpec(_HEADS, scale=_HEADS.size**-0.5)

    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
    wrapper.plan(
        integers(kernels, torch.arange(requests + 1) * new_tokens),
        integers(kernels, torch.arange(requests + 1) * pages.shape[1]),
        integers(kernels, pages.flatten()),
        integers(kernels, [PAGE] * requests),  # the length of each last page
        _HEADS.query,
        _HEADS.key_value,
        _HEADS.size,
        PAGE,
        causal=True,
        q_data_type=kernels.dtype,
    )
    queries = qkv.unflatten(1, (-1, _HEADS.size))[:, : _HEADS.query].contiguous()

    def ours() -> torch.Tensor:
        return kernels.attend(qkv, batch, spec, cache)

    def theirs() -> torch.Tensor:
        return wrapper.run(queries, (keys, values)).flatten(1)

    assert_close(kernels, ours(), theirs())
    return seconds(theirs, device, repeats=20) / seconds(ours, device, repeats=20)


if __name__ == "__main__":
    report(prompt_speedup=race(sys.argv[1], requests=1, context=8192, new_tokens=8192))
    report(decode_speedup=race(sys.argv[1], requests=64, context=4096, new_tokens=1))
