from dataclasses import dataclass
from functools import cached_property

from octavo_api.errors import InvalidRequestError
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.text.parsers.reasoning import Reasoning
from octavo_proto import engine_pb2 as pb

# A worker takes these only if its model and its flags allow.
IMAGES = "images"
ADAPTERS = "LoRA adapters"
EXPERTS = "requests for routed experts"


@dataclass(frozen=True)
class Limits:
    """What all the ready replicas allow, or else the last that were ready."""

    max_model_len: int
    vocab_size: int
    max_requests: int
    schedules_by_priority: bool
    vector_size: int = 0  # of a model that pools
    experts_shape: tuple[int, ...] = ()  # as in engine.proto; empty unless they all report routed experts

    def check_priority(self, priority: int) -> None:
        if priority and not self.schedules_by_priority:
            raise InvalidRequestError("priority", "it needs a server with --scheduling-policy priority")


@dataclass
class PreparedRequest:
    """One prompt, checked and ready for any replica."""

    prompt: str | None  # None if it was given as token ids, or has been truncated
    prompt_tokens: list[int]
    params: SamplingParams
    message: pb.Request  # what its choices have in common
    seeds: list[int]  # one for each choice
    hidden_tokens: frozenset[int]  # which add no text
    arrived: float  # by time.monotonic
    before_answer: Reasoning | None = None  # stop strings apply only after this
    grammar_field: str = ""  # if it has a grammar, the field to blame should a worker refuse it
    vocabulary: pb.Vocabulary | None = None  # which a grammar needs
    seed: int = 0  # as given or drawn; `seeds` follow from it
    conditions: str = ""  # all in the gateway that decides its tokens, apart from the request itself
    experts_shape: tuple[int, ...] = ()  # empty unless its choices get their routed experts

    @cached_property
    def size(self) -> int:
        """The bytes of each choice's message. Read this only once `message` is complete."""
        return max(self.message.ByteSize(), 1)

    @cached_property
    def needs(self) -> frozenset[str]:
        """What only some workers take: IMAGES, ADAPTERS or EXPERTS. Read this only once `message` is complete."""
        in_use = {IMAGES: bool(self.message.images), ADAPTERS: self.message.HasField("adapter")}
        in_use[EXPERTS] = bool(self.experts_shape)
        return frozenset(need for need, is_used in in_use.items() if is_used)
