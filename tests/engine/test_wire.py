import pytest
from msgspec.structs import replace

from octavo_engine.links import wire
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Capacity, WorkerInfo

WORKER = WorkerInfo(PROTOCOL_VERSION, "m", "", "", "float32", 50_000, Capacity(9, 16, 9000, 9, 9))


def message(seed=0, allowed=range(30_000), **fields):
    sampling = {"seed": seed, "allowed_tokens": allowed}
    return pb.Request(**{"prompt_tokens": range(1000, 2000), "max_tokens": 9, "sampling": sampling} | fields)


def test_siblings_share_their_long_lists_and_nothing_that_is_their_own():
    reader = wire.RequestReader(WORKER)
    first = reader.read(message(seed=1, id=1), request_id=0)
    second = reader.read(message(seed=2, id=2, output_tokens=[7]), request_id=1)
    other = reader.read(message(allowed=range(1, 30_000)), request_id=2)
    assert first.sampling.allowed_tokens is second.sampling.allowed_tokens
    assert (first.sampling.seed, second.sampling.seed, other.sampling.allowed_tokens[0]) == (1, 2, 1)
    assert (first.tokens, second.tokens) == ([*range(1000, 2000)], [*range(1000, 2000), 7])


def test_what_is_shared_goes_with_the_last_sibling():
    reader = wire.RequestReader(WORKER)
    request = reader.read(message(), request_id=0)
    assert len(reader._shared) == 1
    del request
    assert len(reader._shared) == 0


@pytest.mark.parametrize(
    ("name", "fields"), [("tokens", {"output_tokens": [50_000]}), ("max_tokens", {"max_tokens": 8001})]
)
def test_a_sibling_is_still_checked(name, fields):
    reader = wire.RequestReader(WORKER)
    first = reader.read(message(), request_id=0)
    with pytest.raises(wire.MalformedError, match=f"invalid {name}"):
        reader.read(message(**fields), request_id=first.id + 1)


@pytest.mark.parametrize(
    ("fields", "able_worker"),
    [
        ({"images": [{"digest": bytes(32), "starts": [0], "run_length": 4}]}, replace(WORKER, image_settings="any")),
        ({"adapter": {"digest": bytes(32)}}, replace(WORKER, capacity=replace(WORKER.capacity, max_adapters=1))),
    ],
    ids=["images", "adapter"],
)
def test_what_the_worker_does_not_take_is_refused(fields, able_worker):
    assert wire.RequestReader(able_worker).read(message(**fields), request_id=0).marks
    with pytest.raises(wire.MalformedError, match="the worker takes none"):
        wire.RequestReader(WORKER).read(message(**fields), request_id=0)
