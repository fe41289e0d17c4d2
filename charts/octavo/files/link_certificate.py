"""Writes ca.crt, or an engine's tls.crt and tls.key, to a folder. Arguments: the folder, and for an engine its name.

The authority's key is derived from the link secret, so all pods agree on it and no manifest holds it.
The derivation may change only with the protocol, since old and new pods meet in any other upgrade.
"""

import datetime
import hashlib
import os
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

AUTHORITY = x509.Name.from_rfc4514_string("CN=octavo-link")
# scrypt, since anyone who sees a certificate can test guesses of the secret against it.
seed = hashlib.scrypt(os.environb[b"OCTAVO_LINK_SECRET"], salt=b"octavo link authority", n=1 << 14, r=8, p=1, dklen=31)
authority_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())


def certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),  # RFC 5280's date for no expiry
    )
    signed = builder.add_extension(extension, critical=True).sign(authority_key, hashes.SHA256())
    return signed.public_bytes(Encoding.PEM)


folder = Path(sys.argv[1])
if names := sys.argv[2:]:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=octavo-engine")
    hosts = x509.SubjectAlternativeName(map(x509.DNSName, names))
    (folder / "tls.crt").write_bytes(certificate(subject, key, hosts))
    (folder / "tls.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
else:
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    (folder / "ca.crt").write_bytes(certificate(AUTHORITY, authority_key, is_authority))
