"""What layers hand to the kernels: weights, the specs of layers, and a step's batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

# Kernels see the KV cache in pages of this many tokens. The engine's block is a whole number of pages.
PAGE = 16
SPAN = 8 * PAGE  # a window is freed in runs of this many keys: attention reads none before the run in which it begins
MAX_GROUP_SIZE = 256  # of quantized weights; a format's larger groups are cut up

Results = tuple[Tensor, ...]
Recordable = Callable[[int], Results]


class Code(IntEnum):
    """How one quantized weight is stored."""

    UINT4 = 0
    UINT8 = 1
    FLOAT8 = 2  # E4M3
    FLOAT4 = 3  # E2M1

    @property
    def bits(self) -> int:
        return 4 if self in (Code.UINT4, Code.FLOAT4) else 8


@dataclass(frozen=True)
class Coding:
    """A weight is (its code - zero) * scale. Each output has a scale and a zero for each group of columns."""

    code: Code
    group_size: int  # a multiple of 8, and the columns are whole groups
    order: Tensor | None = None  # [columns] int32: the input that each multiplies, or -1. None: the inputs in order
    has_row_scales: bool = False  # all the groups of an output have the same scale


class Quantized(NamedTuple):
    """The one layout that every quantized format is read into."""

    words: Tensor  # [outputs, columns * bits / 32] int32, with the first code in the lowest bits
    scales: Tensor  # [outputs, 2 * groups]: each group's scale, then its zero. FLOAT4 has `small_scales`.
    coding: Coding


# Some rows of a weight, on their way from the host.
Chunk = Tensor | Quantized


@dataclass(frozen=True)
class Matrix:
    """A weight of [outputs, inputs], in whatever layout the kernels that packed it like.

    In a stack of experts, all these tensors and the coding's `order` have one more dimension in front: the expert.
    """

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    scales: Tensor | None = None  # with these two, `data` holds words of codes
    coding: Coding | None = None


@dataclass(frozen=True)
class NormWeights:
    scale: Tensor
    shift: Tensor | None  # with one it is LayerNorm, and without, RMSNorm
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """Of one attention layer, on this rank."""

    query: int
    key_value: int
    size: int
    # With a latent, there is one key for all heads, and its last so many dimensions are the value too.
    # `key_value` then only says into how many groups the kernels cut the query heads.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def cached_keys(self) -> int:
        return 1 if self.latent else self.key_value


class HeadNorms(NamedTuple):
    """RMSNorm over each query head and each key head."""

    scales: Tensor  # [2, head size]: the queries', then the keys'
    epsilon: float
    on_values: bool = False  # also over each value head, with no scales


@dataclass(frozen=True)
class AttentionSpec:
    """All that sets one attention layer apart from another."""

    heads: Heads
    scale: float  # multiplies a query's product with a key
    window: int = 0  # a token sees this many keys, its own included; 0 is all
    rotary: Tensor | None = None  # [position, cosines then sines], for as many of a head's first dimensions
    query_factors: Tensor | None = None  # [position]: on the rotated queries
    norms: HeadNorms | None = None
    sinks: Tensor | None = None  # [query heads]: a score that joins the softmax, with no value
    borrows_cache: bool = False  # it reads an earlier layer's keys and values, so `qkv` holds only queries
    is_causal: bool = True  # or else a token also sees those that the batch's `lookaheads` say

    @property
    def written_keys(self) -> int:
        return 0 if self.borrows_cache else self.heads.cached_keys

    @property
    def written_values(self) -> int:
        return 0 if self.heads.latent else self.written_keys

    @property
    def qkv_heads(self) -> int:
        return self.heads.query + self.written_keys + self.written_values

    @property
    def rotary_size(self) -> int:
        return 0 if self.rotary is None else self.rotary.shape[1]


class KVCache(NamedTuple):
    """One layer's. The layout within a page is the kernels' own."""

    keys: Tensor  # [pages, `page_size`]; other layers' pages may lie between
    values: Tensor  # of the same shape and stride
    group: int = 0  # whose page table it follows
    pages_per_block: int = 1  # a block's pages are adjacent
    key_scale: float = 1.0  # a key is this times what an FP8 cache holds
    value_scale: float = 1.0


class Tiles(NamedTuple):
    """Attention's units of work: runs of one request's tokens. Sizes are 0 after the last."""

    starts: Tensor  # [tokens] int32
    sizes: Tensor  # [tokens] int32


class Run(NamedTuple):
    """One request's tokens in a step. Those after the last have no stops."""

    first_token: int
    source: int  # the row of `pages` that its state starts from; -1 for zeros
    repeats: int  # 1 if the first token is in that state already
    first_stop: int
    end_stop: int
    # The draft tokens of its last run. Those at positions before its first token were accepted, and enter the state.
    first_logged: int = 0  # an index into `slots`, which is the sum of the earlier runs' `num_logged`
    num_logged: int = 0
    # Its last tokens, which go into the log.
    first_drafted: int = 0  # an index into `slots`
    num_drafted: int = 0


class StateRuns(NamedTuple):
    pages: Tensor  # [rows, pages] int32: the requests' states, and then this step's snapshots
    runs: Tensor  # [most requests, the fields of Run] int32
    stops: Tensor  # [stops, 2] int32: before this token of the batch, write the state to this row of `pages`, unless -1
    slots: Tensor  # [slots] int32: places in the layers' logs, each at most once. At most half are of logged tokens.
    slot_positions: Tensor  # [slots] int32: of the token in each place. The kernels write these.
    longest_draft: int


class ImageRows(NamedTuple):
    """What images give a batch's tokens."""

    slots: Tensor  # [tokens] int32: a token's own index if it is an image's, and else -1
    features: Tensor  # [1 + DeepStack features, tokens, hidden]: its embedding, then what each first layer adds; or 0


@dataclass(frozen=True)
class Batch:
    """Some tokens of some requests, flat. One request's tokens are adjacent and at consecutive positions."""

    rows: Tensor  # [tokens] int32: the request's row in the tables
    positions: Tensor  # [tokens] int32; -1 for padding
    history: Tensor  # [rows, max_model_len] int32: every request's token ids
    pages: Sequence[Tensor]  # for each cache group, [rows, max pages] int32
    tiles: Mapping[int, Tiles]  # for each value of `tile_tokens` among the model's layers
    states: StateRuns | None = None  # if the model has recurrent layers
    lookaheads: Tensor | None = None  # [tokens] int32: how many of the next tokens each sees; they are in the batch
    rotary_shifts: Tensor | None = None  # [tokens] int32: from each one's position to its row of a rotary table
    images: ImageRows | None = None
    token_types: Tensor | None = None  # [rows, max_model_len] int32, for an encoder: each token's segment
    # [layers, at least the tokens, top_k] int32. `route` writes its choices here, as ids among all ranks' experts.
    routed_experts: Tensor | None = None
    plans: dict[Hashable, Any] = field(default_factory=dict, init=False)  # what kernels derive once for all layers


class SigmoidScores(NamedTuple):
    """An expert's weight is the sigmoid of its logit. That plus its bias ranks it, and the two best a group."""

    biases: Tensor | None = None  # [experts]; needed unless there is a `table`
    groups: int = 1
    top_groups: int = 1  # only the experts of so many groups are taken
    is_sqrt_softplus: bool = False  # that function takes the sigmoid's place
    # [token ids, top_k]: each id's experts, for hash routing. An expert ranks by how often the row names it, and that
    # multiplies its weight. So a token's experts differ even if the row repeats one: the spare slot weighs nothing.
    table: Tensor | None = None


@dataclass(frozen=True)
class RouterSpec:
    """A token takes the `top_k` experts with the highest logits, and of equal ones the first."""

    top_k: int
    renormalize: bool  # its weights are a softmax over the chosen experts' logits, or else over all the logits
    local_experts: range  # those in this rank's stacks
    scales: Tensor | None = None  # [experts]: a factor on each one's weight
    sigmoid: SigmoidScores | None = None  # in place of the softmax; `renormalize` then makes the weights add up to 1
    layer: int = 0  # its place in a batch's `routed_experts`


@dataclass(frozen=True)
class Routing:
    """A step's choices of experts. A token has `top_k` slots, with its best expert in the first."""

    experts: Tensor  # [tokens, top_k] int32: an index into the stacks; -1 for another rank's, and for any padding
    weights: Tensor  # [tokens, top_k] float32
    plan: tuple[Tensor, ...]  # the slots grouped by expert, in the kernels' own form


class Term(NamedTuple):
    """A part of an update. What it has of these applies in this order."""

    x: Tensor
    routing: Routing | None = None  # `x` holds slots: a token takes the weighted sum of those with an expert, in order
    norm: NormWeights | None = None
    gate: Tensor | None = None  # [tokens, 1], whose sigmoid weighs the term. The first term has none.


class Update(NamedTuple):
    """What a mixer adds to the residual stream. It is handed over unevaluated, so that one kernel can do it all.

    Evaluating it may overwrite its terms.
    """

    terms: tuple[Term, ...] = ()  # added from the left
    norm: NormWeights | None = None  # of their sum
    scale: float = 1.0  # on that
    stream_scale: float = 1.0  # on the residual stream, once it is updated

    @classmethod
    def of(cls, update: "Tensor | Update | None") -> "Update":
        if isinstance(update, Tensor):
            return cls(terms=(Term(update),))
        return update or cls()


class TokenLogprobs(NamedTuple):
    logprobs: Tensor  # [rows]
    ranks: Tensor  # [rows]
    top_tokens: Tensor  # [rows, count], likeliest first
    top_logprobs: Tensor  # [rows, count]
