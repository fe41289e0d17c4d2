import datetime
import re
import ssl
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from octavo_api.http.tls import Https
from octavo_api.settings import HttpsSettings
from octavo_engine.links.credentials import renewed_credentials
from octavo_runtime.errors import StartupError
from octavo_runtime.tls import read_certificates, read_key_pair
from tests.support.certificates import write_certificates

FLAGS = "--certificate", "--key"


@pytest.fixture
def files(tmp_path):
    return write_certificates(tmp_path, "localhost")


@pytest.mark.parametrize(
    "save",
    [
        lambda pem: pem.replace(b"\n", b"\r\n"),
        lambda pem: b"\xef\xbb\xbf" + pem,
        lambda pem: b"Bag Attributes\n    friendlyName: caf\xc3\xa9\n" + pem + b"\n\n",
        bytes.strip,
    ],
    ids=["CRLF", "BOM", "text around it", "no last newline"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(files, save):
    def read():
        return read_key_pair(files.certificate, files.key, FLAGS), read_certificates(files.ca, "--ca")

    clean = read()
    for path in map(Path, (files.certificate, files.key, files.ca)):
        path.write_bytes(save(path.read_bytes()))
    assert read() == clean


def test_one_file_may_hold_both(files, tmp_path):
    (both := tmp_path / "both.pem").write_text(Path(files.key).read_text() + Path(files.certificate).read_text())
    assert read_key_pair(str(both), None, FLAGS) == read_key_pair(files.certificate, files.key, FLAGS)


def test_each_mistake_is_named(files, tmp_path):
    old = write_certificates(tmp_path / "old", "localhost", not_after=datetime.datetime(2020, 1, 1))
    key = serialization.load_pem_private_key(Path(files.key).read_bytes(), password=None)
    encryption = serialization.BestAvailableEncryption(b"hush")
    locked = tmp_path / "locked.pem"
    locked.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
    for certfile, keyfile, words in [
        ("nowhere", files.key, "--certificate nowhere: No such file"),
        (files.certificate, str(tmp_path), "Is a directory"),
        (files.key, files.certificate, "no certificate in PEM"),
        (files.certificate, None, "with no --key: it holds no private key"),
        (files.certificate, old.key, "not that of the first certificate"),
        (files.certificate, str(locked), "encrypted"),
        (old.certificate, old.key, "to 2020-01-01"),
    ]:
        with pytest.raises(StartupError, match=re.escape(words)):
            read_key_pair(certfile, keyfile, FLAGS)


def test_the_link_refuses_a_key_that_grpc_cannot_use(tmp_path):
    key = ed25519.Ed25519PrivateKey.generate()
    name = x509.Name.from_rfc4514_string("CN=engines")
    period = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *period).sign(key, None)
    pem = serialization.Encoding.PEM
    plain = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(certificate.public_bytes(pem) + plain)
    with pytest.raises(StartupError, match=r"--link-certfile .* only keys of RSA"):
        renewed_credentials(str(tmp_path / "both.pem"), None)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [({}, ssl.CERT_REQUIRED), ({"ssl_cert_reqs": 1}, ssl.CERT_OPTIONAL), ({"ssl_cert_reqs": 0}, ssl.CERT_NONE)],
)
def test_authorities_alone_require_a_client_certificate(files, flags, mode):
    settings = HttpsSettings(ssl_certfile=files.certificate, ssl_keyfile=files.key, ssl_ca_certs=files.ca, **flags)
    assert Https(settings, files.certificate).context.verify_mode == mode
