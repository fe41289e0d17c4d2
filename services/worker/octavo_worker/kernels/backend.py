"""What layers ask of a device. `cpu/` and `triton/` each implement `Kernels`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from octavo_worker.kernels.activations import Activation
from octavo_worker.kernels.interface import (
    AttentionSpec,
    Batch,
    Chunk,
    Heads,
    KVCache,
    Matrix,
    NormWeights,
    Recordable,
    RouterSpec,
    Routing,
    TokenLogprobs,
    Update,
)
from octavo_worker.kernels.memory import Memory
from octavo_worker.kernels.recurrence import RecurrentKernels
from octavo_worker.kernels.sampling_tables import SamplingTables
from octavo_worker.kernels.sparse import SparseKernels
from octavo_worker.kernels.streams import StreamKernels


class Kernels(Protocol):
    """Activations are [tokens, width]. No row of any result may depend on which other rows are present."""

    device: torch.device
    dtype: torch.dtype  # of the activations
    memory: Memory  # of its matrices and pages
    recurrent: RecurrentKernels
    sparse: SparseKernels
    streams: StreamKernels

    def on_host(self) -> "Kernels":
        """Kernels that pack and place weights exactly as these do, but in host memory. They must compute nothing."""

    def pack(self, chunks: Iterable[Chunk], outputs: int, inputs: int, bias: Tensor | None) -> Matrix:
        """Take a weight from the host, some rows at a time and all of one kind. Rows after the last chunk are zeros."""

    def pack_float32_router(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """For `route` alone, which then rounds neither these nor the logits to the model's type."""

    def pack_experts(self, experts: Iterable[Iterable[Chunk]], count: int, outputs: int, inputs: int) -> Matrix:
        """Take a stack of `count` weights from the host. Quantized chunks all carry the whole stack's coding."""

    def replace_expert(self, stack: Matrix, index: int, weight: Tensor) -> None:
        """Take new values from the host for one matrix of a dense stack, after the work that is under way."""

    def place(self, values: Tensor) -> Tensor:
        """Take a small table, such as a norm's scale, from the host."""

    def page_size(self, heads: Heads) -> int:
        """The numbers in a page of one layer's keys, and as many in one of its values."""

    def new_pages(self, count: int, size: int, dtype: torch.dtype) -> Tensor:
        """[count, size], for the KV cache. They may hold anything."""

    def tile_tokens(self, heads: Heads) -> int:
        """The most tokens in one of attention's tiles."""

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, first_token: int = 0) -> Tensor:
        """`tokens` holds the ids from `first_token` on. Any other id embeds as zeros."""

    def linear(self, x: Tensor, weight: Matrix, activation: Activation | None = None, gated: bool = False) -> Tensor:
        """With an activation, the result is that of `activate` after the product, to the bit."""

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """Each head of `x` times its own matrix of a dense stack."""

    def evaluate(self, update: Update) -> Tensor:
        """For an update that is needed before the next norm, and has no scales."""

    def add_and_norm(self, stream: Tensor, update: Update, norms: Sequence[NormWeights]) -> list[Tensor]:
        """Add the update to `stream` in place, and return the sum under each of the norms."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If gated, the activation of the first half of each row times the second half."""

    def scale(self, x: Tensor, factor: float) -> None:
        """x *= factor"""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap). What is not finite becomes NaN."""

    def gate(self, x: Tensor, gates: Tensor) -> None:
        """x *= sigmoid(gates)"""

    def sum_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        """[tokens, 2] float32: over all the query heads, and over all the key heads."""

    def norm_across_heads(self, qkv: Tensor, heads: Heads, squares: Tensor, ranks: int, weights: NormWeights) -> None:
        """RMSNorm of the queries and of the keys in place, given the `sum_squares` of so many ranks together."""

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        """Side by side."""

    def rotate_and_cache(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> None:
        """Normalize and rotate the queries in place, and the keys on their way to the cache with the values."""

    def attend(self, qkv: Tensor, batch: Batch, spec: AttentionSpec, cache: KVCache) -> Tensor:
        """Attention of the queries at the front of `qkv` over the cache."""

    def route(self, x: Tensor, batch: Batch, spec: RouterSpec, router: Matrix | None = None) -> Routing:
        """From a logit for each of the model's experts: `x`, or with a `router` their product.

        Whatever the logits are, NaN too, a token's experts all differ. Those for sigmoids are made in float32.
        """

    def grouped_linear(
        self,
        x: Tensor,
        stack: Matrix,
        routing: Routing,
        by_slot: bool,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Tensor:
        """The product of each slot's input and its expert. It reads no expert that has no slot.

        The result has a row for each slot, `top_k` times as many as tokens, in an order of the kernels' own. The rows
        of slots with no expert hold anything. `x` has such rows too if `by_slot`, and else one for each token.
        A stack's bias is what `place` made.
        """

    def scatter(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        """out[slots[i]] = x[i], where the slot is not negative."""

    def sample(self, logits: Tensor, batch: Batch, tables: SamplingTables) -> Tensor:
        """Choose the token after each of `batch`'s, and write it to the history. `logits` is unchanged.

        The result is [tokens, 2] int32: the token, and 1 if a logit was NaN or +inf. The token then means nothing,
        but is still one of the vocabulary.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> TokenLogprobs: ...

    def exchange(self, x: Tensor, width: int, communicate: Callable[[Tensor, Tensor], None]) -> Tensor:
        """Have `communicate(x, out)` fill an `out` of `width` from other ranks. `out` may be `x` itself."""

    def add_in_order(self, parts: Tensor, out: Tensor) -> None:
        """out = parts[0] + parts[1] + ..., from the left and in float32. For `communicate` to call."""

    def progress(self) -> int | None:
        """A number that changes as a step advances, for another thread to watch. None if only its end shows."""

    def record(self, function: Recordable, max_rows: int) -> Recordable:
        """Make a faster `function`, which must call only kernels, on the first n rows of buffers that never move.

        It may run on more than n rows, so those after them must be padding. The first n rows of its results are valid
        until the next call.
        """
