"""The operations of sparse attention, and of caches that compress tokens.

Such a cache holds entries: one row of numbers for each `ratio` tokens, written when the last of them is computed. An
entry's place follows from its position alone. So a cached prefix, an offloaded block and a rejected draft token need
nothing beyond what they need for keys and values.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from octavo_worker.kernels.interface import PAGE, AttentionSpec, Batch, NormWeights

_ALIGNMENT = 16  # numbers


def entry_page_size(width: int, ratio: int) -> int:
    """A page has some whole entries. With a ratio above its tokens, it has one piece of an entry."""
    unit = _ALIGNMENT * max(ratio // PAGE, 1)
    return (width + -width % unit) * PAGE // ratio


class Entries(NamedTuple):
    pages: Tensor  # [pages, `entry_page_size`]; other layers' pages may lie between
    group: int  # whose page table it follows
    width: int
    ratio: int  # a power of two, which divides the engine's block
    window: int  # it keeps only so many tokens; 0 is all


class Rotation(NamedTuple):
    size: int  # of a head
    first: int = 0  # of the dimensions that turn
    interleaved: bool = False  # neighbours turn together, and not the dimensions that are half of them apart
    inverse: bool = False
    norm: NormWeights | None = None  # RMSNorm of each head, before it turns


class PoolSpec(NamedTuple):
    """A weighted sum, column by column, over the entries of a token and of those before it."""

    weights: Tensor  # [taps, size], oldest first. Taps before the first token are left out.
    ratio: int = 1  # only the last of each so many tokens gets a sum, and the others zeros
    dilation: int = 1  # the tokens from one tap to the next
    is_gated: bool = False  # an entry's second half is gates, and the weights are a softmax of those plus `weights`
    series: int = 1  # an entry has so many rows of values, and as many of gates. The oldest taps read the first.


class Selection(NamedTuple):
    """The entries that an indexer chose for each token. Each stands for `ratio` tokens."""

    indices: Tensor  # [tokens, 1 + top k], in the kernels' own type: ascending, and then the unfinished entry
    ratio: int


class SparseKernels(Protocol):
    """Any activation may be some columns of a wider one."""

    def angles(self, batch: Batch, rotary: Tensor, back: int = 0) -> Tensor:
        """[tokens, cosines then sines] float32: each token's row of a table, or the row so far before it."""

    def rotate(self, x: Tensor, angles: Tensor, spec: Rotation) -> None:
        """Each head, in place."""

    def store(self, x: Tensor, batch: Batch, cache: Entries) -> None:
        """The rows of the tokens that finish an entry."""

    def pool(self, batch: Batch, cache: Entries, spec: PoolSpec) -> Tensor:
        """[tokens, size], of the type of `cache`, which has an entry for each token."""

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, keys: Entries, top_k: int) -> Selection:
        """The finished entries with the highest sum over the heads of weight * relu(query . key).

        Of equal ones the earliest are taken.
        """

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        spec: AttentionSpec,
        cache: Entries | None,
        selected: Selection | None = None,
        recent: Entries | None = None,
    ) -> Tensor:
        """One softmax over the window of `recent`, and then over the finished entries of `cache` or those selected.

        An entry is a latent, or all the heads' keys and then their values. If `cache` has an entry for each token and
        the selection does not, it stands for their tokens, and for those of the unfinished entry too.
        """
