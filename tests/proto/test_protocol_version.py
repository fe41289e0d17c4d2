"""A peer skips the fields that it does not know, so only the version keeps it from misreading another's messages."""

import json
from hashlib import sha256

import msgspec
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from octavo_proto import PROTOCOL_VERSION, steps
from octavo_proto import engine_pb2 as pb

MESSAGES_BY_VERSION = {2: "c86b9a1ef01b05d3", 3: "e4fd2d2a38b2b92c", 4: "e49da90fe907ab94"}


def without_docstrings(schemas):
    return {
        name: {key: value for key, value in schema.items() if key != "description"} for name, schema in schemas.items()
    }


def hash_of_messages():
    """Their names, fields, types and defaults. Neither form has comments."""
    gateway_link = FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb).SerializeToString(deterministic=True)
    unions, schemas = msgspec.json.schema_components([steps.ToWorker, steps.ToEngine])
    worker_link = json.dumps([unions, without_docstrings(schemas)], sort_keys=True)
    return sha256(gateway_link + worker_link.encode()).hexdigest()[:16]


def test_the_version_is_raised_with_any_change_to_the_messages():
    found = hash_of_messages()
    assert MESSAGES_BY_VERSION.get(PROTOCOL_VERSION) == found, (
        f"The messages of engine.proto or steps.py are not those of protocol {PROTOCOL_VERSION}. Set PROTOCOL_VERSION "
        f'in octavo_proto/__init__.py to {max(MESSAGES_BY_VERSION) + 1}, and add it with "{found}" to '
        "MESSAGES_BY_VERSION in this test."
    )
