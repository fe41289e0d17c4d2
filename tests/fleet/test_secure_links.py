"""The three commands apart, over IPv6 where the machine has it, and with TLS on both sides of the gateway."""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest
import requests
import trustme

from tests.support.certificates import write_certificates
from tests.support.servers import Server
from tests.support.services import Service, assert_one_line_error, free_port, run_octavo, wait_until

BODY = {"prompt": "a", "seed": 4}


def loopback():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return "[::1]"
    return "127.0.0.1"


HOST = loopback()


def is_listening(port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST.strip("[]"), port)):
        return True


@pytest.fixture(scope="module")
def replica(tiny_llama, tmp_path_factory):
    """It listens as the chart's pods do."""
    folder = tmp_path_factory.mktemp("link")
    files = write_certificates(folder, "engines")
    plain, secure, worker = free_port(), free_port(), free_port()
    env = os.environ | {"OCTAVO_MODEL": tiny_llama, "OCTAVO_LINK_SECRET": "open sesame", "OCTAVO_DUAL_STACK": "true"}
    flags = ["--engine-address", f"0.0.0.0:{plain}", "--engine-tls-address", f"0.0.0.0:{secure}", "--require-link-tls"]
    flags += ["--link-certfile", files.certificate, "--link-keyfile", files.key]
    with (
        Service("worker", "--worker-address", f"0.0.0.0:{worker}", env=env),
        Service("engine", "--worker-address", f"{HOST}:{worker}", *flags, env=env),
    ):
        wait_until(lambda: is_listening(secure), 120)
        files = write_certificates(folder, "engines")  # a renewal, by another authority
        yield SimpleNamespace(env=env, ca=files.ca, plain=f"{HOST}:{plain}", secure=f"{HOST}:{secure}")


def test_https_with_client_certificates_and_a_renewal(replica, tiny, tmp_path):
    def post(files, **options):
        return requests.post(f"https://{HOST}:{port}/v1/completions", json=BODY, verify=files.ca, timeout=99, **options)

    ours = write_certificates(tmp_path / "server", HOST.strip("[]"))
    client = write_certificates(tmp_path / "client", "client")
    stranger = write_certificates(tmp_path / "stranger", "client")
    port = free_port()
    flags = ["--host", "0.0.0.0", "--port", port, "--ssl-certfile", ours.certificate, "--ssl-keyfile", ours.key]
    flags += ["--ssl-ca-certs", client.ca]
    flags += ["--engine-address", replica.secure, "--link-ca-certs", replica.ca, "--link-server-name", "engines"]
    with Service("api", *flags, env=replica.env) as api:
        wait_until(lambda: "serving " in api.log(), 240)
        pair = client.certificate, client.key
        assert post(ours, cert=pair).json()["choices"] == tiny.complete(**BODY)["choices"]
        for refused in (None, (stranger.certificate, stranger.key)):
            with pytest.raises(requests.ConnectionError):
                post(ours, cert=refused)

        renewed = write_certificates(tmp_path / "server", HOST.strip("[]"), key_type=trustme.KeyType.RSA)
        wait_until(lambda: "using the new certificate" in api.log())
        assert post(renewed, cert=pair).status_code == 200  # which trusts only the new authority
        for refused in (None, (stranger.certificate, stranger.key)):
            with pytest.raises(requests.ConnectionError):
                post(renewed, cert=refused)
    assert "Traceback" not in api.log()


def test_a_gateway_says_why_it_cannot_use_the_link(replica, tmp_path):
    other = write_certificates(tmp_path, "engines")
    cases = {
        "requires TLS": [replica.plain],
        "CERTIFICATE_VERIFY_FAILED": [replica.secure, "--link-ca-certs", other.ca, "--link-server-name", "engines"],
    }
    for words, flags in cases.items():
        with Server("api", "--engine-address", *flags, env=replica.env, wait=False) as api:
            wait_until(lambda api=api, words=words: words in api.log(), 120)
            assert api.status() == 503


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["api", "unused", "--port", 0, "--ssl-certfile", "nowhere"], "--ssl-certfile nowhere: No such file"),
        (["serve", "unused", "--ssl-keyfile", "key"], "need --ssl-certfile"),
        (["api", "unused", "--scale-to-zero", "--no-failover"], "which --no-failover forbids"),
        (["engine", "--require-link-tls"], "needs both --engine-tls-address and --link-certfile"),
    ],
)
def test_a_mistake_is_one_line(arguments, words):
    assert_one_line_error(run_octavo(*arguments), words)
