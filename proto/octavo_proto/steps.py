"""The link between an engine and its worker: MessagePack over ZeroMQ.

Both ends must have the same PROTOCOL_VERSION, so raise it with any change to these messages.
"""

import math
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, defstruct

from octavo_proto.sampling import PARAMETERS

if TYPE_CHECKING:  # a type checker cannot follow `defstruct`, and the source reads these fields only by name

    class _Parameters(Struct): ...

else:
    _Parameters = defstruct("_Parameters", [(each.name, each.kind, each.when_absent) for each in PARAMETERS.values()])


class ThinkingBudget(Struct):
    """Once a thought has `max_tokens` tokens, `close_tokens` are forced."""

    max_tokens: int
    open_tokens: list[int]
    close_tokens: list[int]
    starts_open: bool  # the prompt ends inside a thought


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
    routed_experts_start: int | None = None


class Image(Struct):
    """Its embeddings take the place of some runs of the prompt's tokens."""

    id: int  # of one that has been loaded
    starts: list[int]
    run_length: int
    columns: int  # of the grid that a run fills; 0 if the model has no positions on a grid


class NewRequest(Struct, omit_defaults=True):
    """A request that starts, or resumes with the output that it already has."""

    id: int
    tokens: list[int]  # the prompt, then any output
    prompt_length: int
    computed: int  # how many of `tokens` are already in `blocks`
    blocks: list[list[int]]  # by cache group
    sampling: Sampling
    max_length: int = 0  # of `tokens`; speculation must not pass it
    grammar: int = 0  # the id of one that has been loaded
    scored: int = 0  # prompt tokens that need no logprobs
    # Whose turn its masks take
    tenant: str = ""
    call: int = 0
    token_types: list[int] = []  # for a model that pools: which text of a pair each token belongs to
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
    from a host slot to the disk and `read` from there to a block. These two end in some later step's `copied`.
    """

    kind: Literal["save", "restore", "write", "read"]
    block: int = 0
    slot: int = 0  # in host memory
    key: bytes = b""  # on the disk
    id: int = 0


class Step(Struct, tag=True, omit_defaults=True):
    """What changed since the last step, in the order to apply it."""

    released: list[int] = []  # finished, aborted or preempted
    new: list[NewRequest] = []
    new_blocks: dict[int, list[list[int]]] = {}  # by request, then by cache group
    counts: dict[int, int] = {}  # tokens to compute for each request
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


class RoutedExperts(Struct):
    """Of a run of positions, as in engine.proto."""

    request_id: int
    start: int
    data: bytes


class StepResult(Struct, tag=True, omit_defaults=True):
    """tokens[i] continues request ids[i]. One inside its prompt has none, and one with accepted draft tokens more."""

    ids: list[int] = []
    tokens: list[int] = []
    logprobs: dict[int, Logprobs] = {}  # by index into `tokens`
    prompt_logprobs: list[PromptLogprobs] = []
    routed_experts: list[RoutedExperts] = []
    failed: dict[int, str] = {}  # requests that cannot go on, and why; their tokens mean nothing
    model_faults: list[int] = []  # those of `failed` that are the model's fault, and not the request's
    # Requests that were due a token and got none, since their mask was late. The last token of each counts as not
    # computed, so the next count that it is given, even in a step that is already on its way, is a new try.
    postponed: list[int] = []
    num_drafts: int = 0  # one for each request that had draft tokens
    drafted: int = 0  # tokens
    accepted: int = 0
    vectors: dict[int, bytes] = {}  # from a model that pools: float32. Each ends its request, which gets no token.
    copied: dict[int, bool] = {}  # by id: the writes and reads that have ended, and whether each succeeded


class GrammarSource(Struct, tag=True, omit_defaults=True):
    grammar: str  # in llguidance's format
    vocabulary_key: bytes
    # The vocabulary is sent only with its key's first use.
    tokenizer: bytes = b""  # a tokenizer.json, compressed with zlib
    end_tokens: list[int] = []  # allowed once the grammar is satisfied


class ImageSource(Struct, tag=True):
    data: bytes  # the file
    num_tokens: int


class AdapterSource(Struct, tag=True):
    digest: bytes  # of its content; a worker that finds other content refuses it
    source: str  # a folder or a Hub id
    revision: str  # the Hub commit; empty for a folder


Resource = GrammarSource | ImageSource | AdapterSource


class Load(Struct, tag=True):
    """Has the worker prepare what a request needs before it can run. Answered with Loaded, whenever that is done."""

    id: int  # never 0, and never used twice in one attachment
    resource: Resource
    forget: list[int] = []  # the ids of earlier resources, of any kind


class Loaded(Struct, tag=True):
    id: int
    error: str = ""
    is_model_fault: bool = False  # the error is the server's, and not the request's


class CheckAdapter(Struct, tag=True):
    """Has the worker read an adapter on every rank, and keep nothing of it."""

    adapter: AdapterSource


class StageWeights(Struct, tag=True):
    """Has the worker read and check other weights for its model, while it goes on serving with those that it has.

    They take the place of any that were staged before.
    """

    source: str  # a folder or a Hub id
    revision: str  # the Hub commit; empty for a folder


class DropWeights(Struct, tag=True):
    """Frees the staged weights, if there are any."""


class SwapWeights(Struct, tag=True):
    """Has the worker serve with the staged weights. It forgets all requests and resources, as for Attach."""


class Sleep(Struct, tag=True):
    """Has the worker give up its memory. It forgets all requests and resources, and gets no step until it is awake."""

    level: Literal[1, 2]  # 1 keeps the weights in host memory, and 2 drops them


MemoryTag = Literal["weights", "kv_cache"]


class WakeUp(Struct, tag=True):
    """Weights that were dropped are read again from where they last came, unless a SwapWeights has replaced them."""

    tags: list[MemoryTag]


class StartProfile(Struct, tag=True):
    """Has the worker record its next steps. What is None is as its --profiler-config says."""

    profile_prefix: str | None = None
    delay_iterations: int | None = None
    max_iterations: int | None = None


class StopProfile(Struct, tag=True):
    """Has each rank write what it has recorded."""


Action = CheckAdapter | StageWeights | DropWeights | SwapWeights | Sleep | WakeUp | StartProfile | StopProfile


class Command(Struct, tag=True):
    """Answered with Done, whenever that is. Commands are carried out one at a time, in their order."""

    id: int
    action: Action


class Attach(Struct, tag=True):
    """An engine's first message. The worker forgets all requests and answers with WorkerInfo, or else with Busy."""

    protocol: int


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
    groups: tuple[CacheSpec, ...] = (CacheSpec(),)
    state_blocks: int = 0  # of a request's recurrent state, which is one more group after those
    vector_size: int = 0  # if not 0, the model pools: it answers each prompt with so many numbers
    whole_prompts: bool = False  # a prompt is computed in one step, and so shares no block
    image_tokens: int = 0  # whose embeddings the worker has room to keep
    longest_run: int = 0  # if an image's tokens see each other: a run of them, of at most so many, goes in one step
    max_adapters: int = 0  # among the running requests; 0 if it takes none
    max_lora_rank: int = 0
    # Room for evicted blocks, each of one group
    host_blocks: int = 0
    disk_blocks: int = 0
    fetched_blocks: int = 0  # the most to bring back in one step, so that it stays short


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
    # engine.proto describes these three.
    build: str = ""
    logprobs_mode: str = ""
    experts_shape: tuple[int, ...] = ()
    # These two are only compared, and are empty if the worker takes no images.
    image_settings: str = ""  # how it resizes them
    image_arithmetic: str = ""  # what else decides their embeddings' bits
    on_disk: list[bytes] = []  # the keys of the disk tier, least recently written first
    asleep: list[MemoryTag] = []  # the memory that it has given up


class Done(Struct, tag=True):
    """The answer to a Command. One that failed has changed nothing."""

    id: int
    error: str = ""
    weights_hash: str = ""  # after StageWeights, of the staged weights
    worker: WorkerInfo | None = None  # after SwapWeights, Sleep and WakeUp: what an Attach would now be answered with
    trace: str = ""  # after StopProfile: rank 0's file, if it recorded anything


class Busy(Struct, tag=True):
    """The other answer to Attach."""

    reason: str


class Loading(Struct, tag=True):
    """Sent now and then by a worker that cannot answer Attach yet."""

    stage: str


class Presence(Struct, tag=True):
    """Sent to learn whether the engine is still connected. A worker that is draining exits once it is not."""

    draining: bool = False


ToWorker = Attach | Step | Load | Command
ToEngine = WorkerInfo | StepResult | Busy | Loading | Presence | Loaded | Done
