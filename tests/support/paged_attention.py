import torch

from octavo_worker.kernels.interface import PAGE
from octavo_worker.layers.rotary import rotary_table
from octavo_worker.models.rope import PlainRope
from tests.support import reference
from tests.support.kernels import activations, assert_close, make_batch


class PagedAttention:
    """Sequences in scattered pages of a cache that is NaN wherever they have not written."""

    def __init__(self, kernels, heads, dtype, lengths, rotated=True):
        self.kernels, self.heads, self.dtype, self.norms = kernels, heads, dtype, None
        self.rotary = rotary_table(PlainRope(), heads.size, max(lengths)) if rotated else None
        self.sequences = [activations(kernels, n, (heads.query + 2 * heads.key_value) * heads.size) for n in lengths]
        self.pages = torch.randperm(len(lengths) * -(-max(lengths) // PAGE)).view(len(lengths), -1)
        self.cache = kernels.new_cache(self.pages.numel(), heads, dtype)
        for tensor in self.cache:
            tensor.fill_(torch.nan)

    def step(self, spans, attend=True):
        """Run the tokens of each (row, start, end) in one batch, and return each span's result."""
        rows, positions, tiles, size = [], [], [], self.kernels.tile_tokens(self.heads)
        for row, start, end in spans:
            tiles += [(len(rows) + first - start, min(size, end - first)) for first in range(start, end, size)]
            rows += [row] * (end - start)
            positions += range(start, end)
        batch = make_batch(self.kernels, rows, positions, pages=self.pages, tiles=tiles)
        qkv = torch.cat([self.sequences[row][start:end] for row, start, end in spans])
        rotary = None if self.rotary is None else self.kernels.place(self.rotary)
        self.kernels.rotate_and_cache(qkv, batch, self.heads, rotary, self.cache, self.norms)
        if attend:
            return self.kernels.attend(qkv, batch, self.heads, self.cache).split([e - s for _, s, e in spans])

    def check(self, result, row, start, end):
        expected = reference.attention(self.sequences[row][:end].cpu(), self.heads, self.rotary, self.dtype, start)
        # A rotated key that falls between two 16-bit values may round the other way.
        assert_close(self.kernels, result, expected, at_least=2e-3 if self.dtype.itemsize == 2 else 0)
