"""The link's certificates, which the pods derive."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509

from octavo_runtime import tls
from tests.chart.rendering import command_line, pod, render, template


def first_steps(objects, service):
    return {step["name"]: step for step in pod(objects, service).get("initContainers", ())}


def derive(service, secret, folder):
    """Runs the pod's init container, with `folder` for its volume."""
    step = first_steps(render(), service)["link-certificate"]
    assert step["args"][0] == step["volumeMounts"][0]["mountPath"]
    folder.mkdir()
    command = [sys.executable, *step["command"][1:], folder, *step["args"][1:]]
    subprocess.run(command, env=os.environ | {step["env"][0]["name"]: secret}, check=True)
    return folder


def test_a_gateway_trusts_only_engines_that_have_its_link_secret(tmp_path):
    def call(gateway):
        credentials = grpc.ssl_channel_credentials(tls.read_certificates(gateway / "ca.crt", "ca"))
        options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
            with pytest.raises(grpc.RpcError) as error:
                channel.unary_unary("/any/method")(b"", timeout=30)
            return error.value.code()

    name = dict(word.split("=") for word in command_line(render(), "api") if "=" in word)["--link-server-name"]
    engine, ours = derive("engine", "open sesame", tmp_path / "engine"), derive("api", "open sesame", tmp_path / "ours")
    pair = tls.read_key_pair(engine / "tls.crt", engine / "tls.key", ("certificate", "key"))
    server = grpc.server(ThreadPoolExecutor(1))  # a stand-in for the engine, with no method
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        assert call(ours) is grpc.StatusCode.UNIMPLEMENTED
        assert call(derive("api", "another", tmp_path / "theirs")) is grpc.StatusCode.UNAVAILABLE
    finally:
        server.stop(0)
    assert os.listdir(ours) == ["ca.crt"]


def test_the_authority_stays_the_same_through_an_upgrade(tmp_path):
    authority = x509.load_pem_x509_certificate((derive("api", "open sesame", tmp_path / "api") / "ca.crt").read_bytes())
    assert authority.subject.rfc4514_string() == "CN=octavo-link"
    assert (
        x509.SubjectKeyIdentifier.from_public_key(authority.public_key()).digest.hex()
        == "8bc2dd8ddbb9f8827ce42518218646327db71fba"
    )


def test_with_a_link_secret_of_ones_own_every_rendering_is_the_same():
    arguments = ["--set", "model.name=m,secrets.link.name=mine"]
    first, second = template(*arguments).stdout, template(*arguments, "--include-crds").stdout  # not from the cache
    assert first == second
    assert "--link-ca-certs" in first and "kind: Secret" not in first


def test_with_a_certificate_of_ones_own_nothing_is_derived():
    objects = render(tls={"link": {"secretName": "mine"}})
    assert [list(first_steps(objects, service)) for service in ("api", "engine")] == [[], []]
    for service, keys in (("api", ["ca.crt"]), ("engine", ["tls.crt", "tls.key"])):
        (secret,) = (volume["secret"] for volume in pod(objects, service)["volumes"] if "secret" in volume)
        assert (secret["secretName"], [item["key"] for item in secret["items"]]) == ("mine", keys)
