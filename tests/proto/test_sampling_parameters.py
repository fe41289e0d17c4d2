"""The table of sampling parameters, against the places that cannot derive from it and the checks that do."""

import math

import pydantic
import pytest
from google.protobuf.descriptor import FieldDescriptor

from octavo_api.requests.sampling_params import SamplingFields, SamplingParams
from octavo_engine.links import wire
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.sampling import PARAMETERS
from octavo_proto.steps import Capacity, Sampling, WorkerInfo

VOCAB = 100
WORKER = WorkerInfo(PROTOCOL_VERSION, "m", "", "", "float32", VOCAB, Capacity(9, 16, 64, 1, 64))

each_parameter = pytest.mark.parametrize("parameter", PARAMETERS.values(), ids=PARAMETERS)


def read(**sampling):
    message = pb.Request(prompt_tokens=[1], max_tokens=1, sampling=sampling)
    return wire.RequestReader(WORKER).read(message, request_id=0).sampling


def values_outside(parameter):
    if parameter.kind is float:
        yield from (math.nan, math.inf)
    if parameter.at_least is not None:
        yield parameter.at_least - 1
    if parameter.above is not None:
        yield parameter.above
    if parameter.at_most is not None:
        yield parameter.at_most + 1


def test_the_two_sampling_messages_have_the_same_fields():
    assert set(Sampling.__struct_fields__) == set(pb.Sampling.DESCRIPTOR.fields_by_name)


def test_every_real_number_in_engine_proto_is_in_the_table():
    fields = pb.Sampling.DESCRIPTOR.fields
    doubles = {field.name for field in fields if field.type == FieldDescriptor.TYPE_DOUBLE}
    assert doubles == {name for name, parameter in PARAMETERS.items() if parameter.kind is float}


@each_parameter
def test_engine_proto_can_tell_a_value_from_its_absence(parameter):
    field = pb.Sampling.DESCRIPTOR.fields_by_name[parameter.name]
    assert field.type == {float: FieldDescriptor.TYPE_DOUBLE, int: FieldDescriptor.TYPE_UINT32}[parameter.kind]
    assert field.has_presence or parameter.when_absent == 0, "declare it `optional`"
    assert getattr(read(), parameter.name) == parameter.when_absent
    assert getattr(read(**{parameter.name: 1}), parameter.name) == 1


@each_parameter
def test_callers_can_give_it(parameter):
    field = SamplingFields.model_fields[parameter.name]
    assert (field.annotation, field.default) == (parameter.kind, parameter.default)


@each_parameter
def test_the_gateway_refuses_a_value_outside_its_range(parameter):
    for value in values_outside(parameter):
        with pytest.raises(pydantic.ValidationError, match=parameter.name):
            SamplingParams(**{parameter.name: value})


@each_parameter
def test_the_engine_refuses_a_value_outside_its_range(parameter):
    for value in values_outside(parameter) if parameter.kind is float else [VOCAB + 1]:
        with pytest.raises(wire.MalformedError, match=f"invalid {parameter.name}"):
            read(**{parameter.name: value})
