"""The link between an engine and its worker: MessagePack over ZeroMQ.

Adjacent releases must interoperate. Unknown fields are skipped, so add fields with defaults, and declare each in
features.py.
"""

import math
from typing import TYPE_CHECKING, Literal, Self

from msgspec import Struct, defstruct
from msgspec.structs import replace

from octavo_proto.sampling import PARAMETERS

if TYPE_CHECKING:  # a type checker cannot follow `defstruct`, and the source reads these fields only by name

    class _Parameters(Struct): ...

else:
    _Parameters = defstruct("_Parameters", [(each.name, each.kind, each.when_absent) for each in PARAMETERS.values()])


class ThinkingBudget(Struct):
    """As in engine.proto."""

    max_tokens: int
    open_tokens: list[int]
    close_tokens: list[int]
    starts_open: bool


class Sampling(_Parameters, Struct, omit_defaults=True):
    """Field for field, `Sampling` in engine.proto: one for each of PARAMETERS, and these."""

    seed: int = 0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_tokens: list[int] = []
    logprobs: int | None = None
    vocab_limit: int = 0
    allowed_tokens: list[int] = []
    prompt_logprobs: int | None = None
    bad_words: list[list[int]] = []
    thinking: ThinkingBudget | None = None


class Image(Struct):
    """As in engine.proto."""

    id: int  # of one that has been loaded
    starts: list[int]
    run_length: int
    columns: int


class NewRequest(Struct, omit_defaults=True):
    """A request that starts, or resumes with the output that it already has."""

    id: int
    tokens: list[int]  # the prompt, then any output
    prompt_length: int
    computed: int  # how many of `tokens` are already in `blocks`
    blocks: list[int]  # of the first cache group
    sampling: Sampling
    max_length: int = 0  # of `tokens`; speculation must not pass it
    grammar: int = 0  # the id of one that has been compiled
    scored: int = 0  # prompt tokens that need no logprobs
    # Whose turn its masks take
    tenant: str = ""
    call: int = 0
    # The other groups' blocks. An engine that knows of no groups sends none: its blocks span all layers.
    more_blocks: list[list[int]] = []
    token_types: list[int] = []  # as in engine.proto
    images: list[Image] = []
    adapter: int = 0  # the id of one that has been loaded


class Snapshot(Struct):
    """A request's recurrent state after `position` tokens."""

    request_id: int
    position: int
    blocks: list[int]


class Copy(Struct, omit_defaults=True):
    """Moves one block's content between tiers, before the step computes anything.

    `save` is from a block to a slot in host memory and `restore` is back; both are done with their step. `write` is
    from a slot to the disk and `read` from there to a block. These two end in some later step's `copied`.
    """

    kind: Literal["save", "restore", "write", "read"]
    block: int = 0
    slot: int = 0
    key: bytes = b""  # on the disk
    id: int = 0


class Step(Struct, tag=True, omit_defaults=True):
    """What changed since the last step, in the order to apply it."""

    released: list[int] = []  # finished, aborted or preempted
    new: list[NewRequest] = []
    new_blocks: dict[int, list[int]] = {}
    counts: dict[int, int] = {}  # tokens to compute for each request
    more_blocks: dict[int, list[list[int]]] = {}  # as `new_blocks`, for the cache groups after the first
    restores: list[Snapshot] = []  # the states that new requests start from
    snapshots: list[Snapshot] = []  # to take among this step's tokens; at most `max_num_seqs`
    copies: list[Copy] = []  # in order


class Logprobs(Struct):
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class PromptLogprobs(Struct):
    request_id: int
    start: int  # the position of the first
    tokens: list[Logprobs]


class StepResult(Struct, tag=True, omit_defaults=True):
    """tokens[i] continues request ids[i]. A request inside its prompt has none, and one that guessed right several."""

    ids: list[int] = []
    tokens: list[int] = []
    logprobs: dict[int, Logprobs] = {}  # by index into `tokens`
    prompt_logprobs: list[PromptLogprobs] = []
    failed: dict[int, str] = {}  # requests that cannot go on, and why; their tokens mean nothing
    model_faults: list[int] = []  # those of `failed` that are the model's fault, and not the request's
    # Requests that were due a token and got none, since their mask was late. The last token of each counts as not
    # computed, so the next count that it is given, even in a step that is already on its way, is a new try.
    postponed: list[int] = []
    drafted: int = 0
    accepted: int = 0
    vectors: dict[int, bytes] = {}  # as in engine.proto
    copied: dict[int, bool] = {}  # by id: the writes and reads that have ended, and whether each succeeded


class Compile(Struct, tag=True, omit_defaults=True):
    """Answered with Compiled, whenever that is done."""

    id: int
    grammar: str
    vocabulary_key: bytes
    tokenizer: bytes = b""  # with `end_tokens`, as in engine.proto; sent only with a key's first use
    end_tokens: list[int] = []
    forget: list[int] = []  # earlier grammars


class Compiled(Struct, tag=True):
    id: int
    error: str = ""


class LoadImage(Struct, tag=True):
    """Answered with Loaded, whenever that is done."""

    id: int
    data: bytes
    num_tokens: int
    forget: list[int] = []  # earlier images and adapters


class LoadAdapter(Struct, tag=True):
    """As LoadImage. The other fields are as in engine.proto."""

    id: int
    digest: bytes
    source: str
    revision: str
    forget: list[int] = []


Load = LoadImage | LoadAdapter


class Loaded(Struct, tag=True):
    id: int
    error: str = ""
    is_model_fault: bool = False  # the error is the server's, and not the request's


class Attach(Struct, tag=True):
    """An engine's first message. The worker forgets all requests and answers with WorkerInfo."""

    protocol: int
    features: frozenset[str] = frozenset()  # the engine's


class CacheSpec(Struct, frozen=True):
    """A cache group: some layers that share a block table. All groups' blocks are of one size."""

    window: int = 0  # a token sees this many keys, its own included; 0 is all
    span: int = 1  # the kernels start to read a window at a multiple of this

    def most_blocks(self, length: int, block_size: int) -> int:
        """That a request of `length` tokens needs at once: a window from its span's start, and one span ahead."""
        whole = math.ceil(length / block_size)
        return min(whole, math.ceil((self.window + 2 * self.span) / block_size) + 1) if self.window else whole


class Capacity(Struct, frozen=True):
    num_blocks: int  # the pool has this many for each group, and any group may take any of them
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_draft_tokens: int = 0
    groups: tuple[CacheSpec, ...] = ()  # none is one group, with no window
    state_blocks: int = 0  # of a request's recurrent state, which is one more group after those
    vector_size: int = 0  # as in engine.proto
    whole_prompts: bool = False  # a prompt is computed in one step, and so shares no block
    image_tokens: int = 0  # whose embeddings the worker has room to keep
    longest_run: int = 0  # if an image's tokens see each other: a run of them, of at most so many, goes in one step
    max_adapters: int = 0  # among the running requests
    host_blocks: int = 0  # room for evicted blocks, each of one group
    disk_blocks: int = 0  # likewise
    fetched_blocks: int = 0  # the most to bring back in one step, so that it stays short

    def without_groups(self) -> Self:
        """For an engine that knows of none. Its windows free nothing, so a shorter context may be all that fits."""
        return replace(self, groups=(), max_model_len=min(self.max_model_len, self.num_blocks * self.block_size))


class WorkerInfo(Struct, tag=True):
    protocol: int
    model: str
    revision: str
    tokenizer_hash: str
    dtype: str
    vocab_size: int
    capacity: Capacity
    config_hash: str = ""
    weights_hash: str = ""
    quantization: str = ""
    features: frozenset[str] = frozenset()  # the worker's
    image_settings: str = ""  # these two as in engine.proto
    image_arithmetic: str = ""
    on_disk: list[bytes] = []  # the keys of the disk tier, least recently written first


class Busy(Struct, tag=True):
    """The other answer to Attach."""

    reason: str


class Presence(Struct, tag=True):
    """Sent to learn whether the engine is still connected. A worker that is draining exits once it is not."""

    draining: bool = False


ToWorker = Attach | Step | Compile | LoadImage | LoadAdapter
ToEngine = WorkerInfo | StepResult | Busy | Presence | Compiled | Loaded
