"""Named features, so that a peer never silently drops a field that changes results.

Both links skip fields that the reader does not know. So each handshake lists the features that its sender has, and
nobody uses a field that needs a feature unless the peer listed it. docs/reliability.md has the rules.

Whatever is added to either link goes into one of the two tables here, and a test fails until it does. It is named as
`engine.Message.field` for `engine.proto` and as `steps.Message.field` for `steps.py`; a whole message as
`engine.Message` or `steps.Message`. Its entry covers its fields. What protocol 1 had from its start needs none.

`needed_by` is applied to each prepared `engine.Request` and to `steps.WorkerInfo`. That also covers whatever a link
carries only on behalf of such a request or model. Code that sends anything else must itself check the peer's features.
"""

from collections.abc import Iterable, Iterator, Mapping

from google.protobuf.message import Message
from msgspec import Struct
from msgspec.structs import fields

# The features that a sender checks for itself.
POSTPONING = "postponing"
BLAME = "blame"
CACHE_GROUPS = "cache_groups"
# A worker has these only if its model and its flags allow.
IMAGES = "images"
ADAPTERS = "adapters"

# The features in which a worker takes no part.
ENGINE_ONLY = frozenset({BLAME})

# The feature that a peer must have before it is sent the field with any value but its default.
NEEDS: dict[str, str] = {
    "engine.Sampling.bad_words": "bad_words",
    "engine.Tokens": "bad_words",
    "steps.Sampling.bad_words": "bad_words",
    "engine.Sampling.thinking": "thinking_budget",
    "engine.ThinkingBudget": "thinking_budget",
    "steps.Sampling.thinking": "thinking_budget",
    "steps.ThinkingBudget": "thinking_budget",
    "steps.StepResult.postponed": POSTPONING,
    "engine.Request.is_suspect": BLAME,
    "engine.Request.trial": BLAME,
    "engine.GatewayMessage.confirmed_ids": BLAME,
    "engine.GatewayMessage.tried_ids": BLAME,
    "steps.Capacity.groups": CACHE_GROUPS,
    "steps.CacheSpec": CACHE_GROUPS,
    "steps.NewRequest.more_blocks": CACHE_GROUPS,
    "steps.Step.more_blocks": CACHE_GROUPS,
    "steps.Capacity.state_blocks": "recurrent_state",
    "steps.Snapshot": "recurrent_state",
    "steps.Step.restores": "recurrent_state",
    "steps.Step.snapshots": "recurrent_state",
    "engine.Request.token_types": "pooling",
    "engine.EngineMessage.vectors": "pooling",
    "engine.Replica.vector_size": "pooling",
    "steps.NewRequest.token_types": "pooling",
    "steps.StepResult.vectors": "pooling",
    "steps.Capacity.vector_size": "pooling",
    "steps.Capacity.whole_prompts": "pooling",
    "engine.Request.images": IMAGES,
    "engine.Image": IMAGES,
    "steps.NewRequest.images": IMAGES,
    "steps.Image": IMAGES,
    "steps.LoadImage": IMAGES,
    "engine.Request.adapter": ADAPTERS,
    "engine.Adapter": ADAPTERS,
    "steps.NewRequest.adapter": ADAPTERS,
    "steps.LoadAdapter": ADAPTERS,
    "steps.Step.copies": "offloading",
    "steps.Copy": "offloading",
    "steps.StepResult.copied": "offloading",
}

# Fields that a peer may skip, and why that is harmless.
SAFE_TO_DROP: dict[str, str] = {
    "engine.EngineMessage.model_faults": "the request still fails with the cause, though as a 400",
    "steps.StepResult.model_faults": "the request still fails with the cause, though as a 400",
    "steps.Loaded.is_model_fault": "the request still fails with the cause, though as a 400",
    "engine.Request.tenant": "an engine that skips it serves in the order of arrival",
    "engine.Request.call": "an engine that skips it serves in the order of arrival",
    "engine.EngineMessage.started_ids": "a gateway that skips it suspects every request of a crash",
    "engine.Status.waiting_ids": "a gateway that skips it suspects every request of a crash",
    "engine.Status.other_siblings": "a gateway that skips it counts each choice against the queue",
    "engine.Replica.max_running": "a gateway that skips it submits a call whole",
    "engine.Replica.resumes_at_forks": "a gateway that skips it overrates what the cache saves",
    "engine.Replica.features": "a gateway that skips it uses none",
    "steps.NewRequest.tenant": "a worker that skips it gives grammars turns at their masks",
    "steps.NewRequest.call": "a worker that skips it gives grammars turns at their masks",
    "engine.Replica.image_settings": "a gateway that skips it sends no images",
    "engine.Replica.image_arithmetic": "a gateway that skips it sends no images",
    "steps.WorkerInfo.image_settings": "an engine that skips it takes no images",
    "steps.WorkerInfo.image_arithmetic": "an engine that skips it takes no images",
    "steps.Capacity.image_tokens": "an engine that skips it takes no images",
    "steps.Capacity.longest_run": "an engine that skips it takes no images",
    "steps.Capacity.max_adapters": "an engine that skips it takes no adapters",
    "steps.Capacity.host_blocks": "an engine that skips it offloads nothing",
    "steps.Capacity.disk_blocks": "an engine that skips it offloads nothing",
    "steps.Capacity.fetched_blocks": "an engine that skips it offloads nothing",
    "steps.WorkerInfo.on_disk": "an engine that skips it offloads nothing",
    "engine.GatewayMessage.report_timings": "an engine that skips it reports none",
    "engine.EngineMessage.prompt_seconds": "only a gateway that asked for it gets it",
    "steps.Loaded": "it only answers a load",
    "steps.Attach.features": "a worker that skips it needs none",
    "steps.WorkerInfo.features": "an engine that skips it advertises none",
}


def supported() -> frozenset[str]:
    """The features of this release."""
    return frozenset(NEEDS.values())


def needed_by(message: Message | Struct) -> frozenset[str]:
    """The features that a peer must have to read all of this message, from either link."""
    return frozenset(NEEDS[name] for name in _names_in_use(message) if name in NEEDS)


def describe(features: Iterable[str]) -> str:
    """For an error message: "the feature 'a'", or "the features 'a', 'b'"."""
    names = sorted(map(repr, features))
    noun = "feature" if len(names) == 1 else "features"
    return f"the {noun} {', '.join(names)}"


def _names_in_use(message: Message | Struct) -> Iterator[str]:
    """The message's own name, those of its fields that are set, and the same for the messages within them."""
    if isinstance(message, Struct):
        name = f"steps.{type(message).__name__}"
        values = _changed_fields(message)
    else:
        name = f"engine.{message.DESCRIPTOR.name}"
        values = {field.name: value for field, value in message.ListFields()}
    yield name
    for field_name, value in values.items():
        yield f"{name}.{field_name}"
        for inner in _messages_within(value):
            yield from _names_in_use(inner)


def _changed_fields(message: Struct) -> dict[str, object]:
    changed = {}
    for field in fields(message):
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(message, field.name)
        if value != default:
            changed[field.name] = value
    return changed


def _messages_within(value: object) -> Iterator[Message | Struct]:
    """A field may hold one message, or a list or a map of them."""
    if isinstance(value, Message | Struct):
        yield value
    elif isinstance(value, Iterable):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, Message | Struct):
                return  # all its items have one type, so a prompt's tokens need not be walked
            yield item
