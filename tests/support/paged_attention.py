import torch

from octavo_worker.kernels.interface import PAGE, AttentionSpec
from octavo_worker.layers.rotary import PlainRope, rotary_table
from tests.support import reference
from tests.support.kernels import activations, assert_close, is_triton, make_batch, new_cache


class PagedAttention:
    """Sequences in scattered pages of a cache that is NaN wherever they have not written."""

    def __init__(
        self, kernels, heads, dtype, lengths, rotated=True, window=0, scale=None, norms=None, sinks=None, **layout
    ):
        """`layout` has fields of the `KVCache`."""
        self.kernels = kernels
        self.dtype = dtype
        self.spec = AttentionSpec(
            heads=heads,
            scale=scale or heads.size**-0.5,
            window=window,
            rotary=kernels.place(rotary_table(PlainRope(), heads.size, max(lengths))) if rotated else None,
            norms=norms,
            sinks=sinks,
        )
        self.sequences = [activations(kernels, n, (heads.query + 2 * heads.key_value) * heads.size) for n in lengths]
        adjacent = layout.get("pages_per_block", 1)
        blocks = torch.randperm(len(lengths) * -(-max(lengths) // (adjacent * PAGE)))
        self.pages = (blocks[:, None] * adjacent + torch.arange(adjacent)).view(len(lengths), -1)
        self.cache = new_cache(kernels, self.pages.numel(), heads, dtype, **layout)
        for tensor in self.cache[:2]:
            tensor.view(torch.uint8).fill_(0xFF)

    def write_contexts(self):
        """Put all the sequences in the cache. Triton's interpreter would take minutes to do it token by token."""
        if not is_triton(self.kernels):
            self.step([(row, 0, len(sequence)) for row, sequence in enumerate(self.sequences)], attend=False)
            return
        heads = self.spec.heads
        assert self.spec.rotary is None
        for pages, sequence in zip(self.pages, self.sequences, strict=True):
            places = torch.arange(len(sequence))
            _, *parts = sequence.unflatten(1, (-1, heads.size)).split([heads.query, *[heads.key_value] * 2], dim=1)
            for tensor, part in zip(self.cache[:2], parts, strict=True):
                tensor.unflatten(1, (-1, PAGE, heads.size))[pages[places // PAGE], :, places % PAGE] = part

    def step(self, spans, write=True, attend=True):
        """Run the tokens of each (row, start, end) in one batch, and return each span's result."""
        rows = [row for row, start, end in spans for _ in range(start, end)]
        positions = [position for _, start, end in spans for position in range(start, end)]
        lengths = [end - start for _, start, end in spans]
        tile_size = self.kernels.tile_tokens(self.spec.heads)
        tile_sizes = (tile_size + 1, tile_size)  # the first is some other layer's
        batch = make_batch(self.kernels, rows, positions, pages=self.pages, tile_sizes=tile_sizes, lengths=lengths)
        self.latest_batch = batch
        qkv = torch.cat([self.sequences[row][start:end] for row, start, end in spans])
        if write:
            self.kernels.rotate_and_cache(qkv, batch, self.spec, self.cache)
        if attend:
            return self.kernels.attend(qkv, batch, self.spec, self.cache).split(lengths)

    def check(self, result, row, start, end):
        expected = reference.attention(self.sequences[row][:end].cpu(), self.spec, self.dtype, start, self.cache[-2:])
        # A rotated key that falls between two 16-bit values may round the other way.
        assert_close(self.kernels, result, expected, at_least=2e-3 if self.dtype.itemsize == 2 else 0)
