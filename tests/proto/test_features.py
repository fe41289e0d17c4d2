"""Nothing reaches a link without a decision on what an older peer would make of it."""

from pathlib import Path

import msgspec
import pytest

from octavo_proto import engine_pb2 as pb
from octavo_proto import features, steps

FIRST_RELEASE = {
    line for line in Path(__file__).with_name("first_release.txt").read_text().splitlines() if not line.startswith("#")
}


def wire_names():
    """Every message, field and enum value of both links."""
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        yield f"engine.{message.name}"
        yield from (f"engine.{message.name}.{field.name}" for field in message.fields)
    for enum in pb.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"engine.{enum.name}.{value.name}" for value in enum.values)
    for name, message in vars(steps).items():
        if isinstance(message, msgspec.StructMeta) and message is not msgspec.Struct and not name.startswith("_"):
            yield f"steps.{name}"
            yield from (f"steps.{name}.{field}" for field in message.__struct_fields__)


def test_everything_new_needs_a_feature_or_is_safe_to_drop():
    declared = features.NEEDS.keys() | features.SAFE_TO_DROP.keys()
    undeclared = set(wire_names()) - FIRST_RELEASE - declared
    undeclared = {name for name in undeclared if name.rpartition(".")[0] not in declared}
    assert not undeclared, f"add {sorted(undeclared)} to NEEDS or SAFE_TO_DROP in octavo_proto/features.py"


def test_only_what_is_new_is_declared_and_only_once():
    declared = [*features.NEEDS, *features.SAFE_TO_DROP]
    assert len(declared) == len(set(declared))
    assert set(declared) <= set(wire_names()) - FIRST_RELEASE


NEW_REQUEST = steps.NewRequest(1, [5], 1, 0, [0], steps.Sampling(top_p=0.5))


@pytest.mark.parametrize(
    ("name", "uses_it", "does_not"),
    [
        ("engine.Request.grammar", pb.Request(grammar="g"), pb.Request(prompt_tokens=[1], grammar="")),
        ("engine.Sampling.logit_bias", pb.Request(sampling={"logit_bias": {1: 2}}), pb.Request(sampling={"seed": 1})),
        ("engine.Sampling.logprobs", pb.GatewayMessage(requests=[{}, {"sampling": {"logprobs": 0}}]), pb.Request()),
        ("engine.Logprobs.rank", pb.EngineMessage(logprobs={0: {"rank": 1}}), pb.EngineMessage(logprobs={0: {}})),
        ("engine.Vocabulary", pb.GatewayMessage(vocabulary={}), pb.GatewayMessage()),
        ("steps.Sampling.top_p", steps.Step(new=[NEW_REQUEST]), steps.Sampling(top_p=1.0)),
        ("steps.Step.released", steps.Step(released=[1]), steps.Step(released=[])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_needs_follow_from_the_fields_that_are_set(monkeypatch, name, uses_it, does_not):
    monkeypatch.setitem(features.NEEDS, name, "stand_in")
    assert features.needed_by(uses_it) == {"stand_in"}
    assert features.needed_by(does_not) == set()


def test_a_handshake_without_features_has_none():
    frame = msgspec.msgpack.encode({"type": "Attach", "protocol": 1})
    assert msgspec.msgpack.decode(frame, type=steps.ToWorker).features == set()
