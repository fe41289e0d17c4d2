"""The Python API, the commands, engine.proto and the chart keep all that the release had."""

import json
from collections.abc import Iterator

import yaml
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from checks.compat.facts import assert_all_remain, schema_facts
from checks.compat.trees import Tree


def test_python_api():
    assert_all_remain(
        lambda tree: tree.ask("list_python_api.py"), such_as="octavo.LLM.generate takes prompts at position 1"
    )


def test_commands_and_flags():
    assert_all_remain(
        lambda tree: tree.ask("list_commands.py"),
        such_as="worker reads OCTAVO_BLOCK_SIZE",
        changed=[
            *(f"{command} --block-size is 16 by default" for command in ("serve", "worker", "run-batch")),
            *(f"{command} --ssl-cert-reqs is 0 by default" for command in ("serve", "api")),
        ],
    )


def enum_facts(scope: str, enums) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} is {value.number}" for value in enum.value)


def message_facts(scope: str, messages) -> Iterator[str]:
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            yield f"{name}.{field.name} is {field.number}"
            yield f"{name}.{field.name} has the type {field.label, field.type, field.type_name, field.proto3_optional}"
        yield from message_facts(name, message.nested_type)
        yield from enum_facts(name, message.enum_type)


def test_engine_proto(tmp_path):
    def facts(tree: Tree) -> Iterator[str]:
        compiled = tmp_path / tree.name
        tree.run("-m", "grpc_tools.protoc", f"-I{tree.root / 'proto'}", f"-o{compiled}", "engine.proto")
        (file,) = FileDescriptorSet.FromString(compiled.read_bytes()).file
        yield f"the package is {file.package}"
        yield from message_facts("", file.message_type)
        yield from enum_facts("", file.enum_type)
        for service in file.service:
            for method in service.method:
                yield f"{service.name}.{method.name} takes {method.input_type, method.client_streaming}"
                yield f"{service.name}.{method.name} gives {method.output_type, method.server_streaming}"

    assert_all_remain(facts, such_as=".GatewayMessage.requests is 1")


def default_facts(place: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield f"{place} is a mapping"
        for key, inner in value.items():
            yield from default_facts(f"{place}.{key}", inner)
    else:
        yield f"{place} is {value!r} by default"


def test_chart_values():
    def facts(tree: Tree) -> Iterator[str]:
        chart = tree.root / "charts" / "octavo"
        schema = json.loads((chart / "values.schema.json").read_text())
        yield from schema_facts("values", schema, document=schema)
        yield from default_facts("values", yaml.safe_load((chart / "values.yaml").read_text()))

    changed = ["values.tls.link.mode is 'disabled' by default"]
    assert_all_remain(facts, such_as="values.device may be 'cpu'", changed=changed)
