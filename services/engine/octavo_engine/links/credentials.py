"""What guards the link to the gateways: the shared secret, and the engine's side of TLS."""

import hmac
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from octavo_engine.links import health
from octavo_proto import SECRET_METADATA_KEY
from octavo_runtime import tls
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)


async def _refuse(_: object, context: health.Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the link secret is missing or wrong")


class RequireSecret(grpc.aio.ServerInterceptor):
    """Refuses a call by its headers. A servicer would get a unary call only once its whole message had been read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        offered = next((value for key, value in details.invocation_metadata if key == SECRET_METADATA_KEY), b"")
        is_right = isinstance(offered, bytes) and hmac.compare_digest(offered, self._secret)
        if is_right or details.method.startswith(f"/{health.SERVICE}/"):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _suits_grpc(certificate: x509.Certificate) -> bool:
    key = certificate.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
    return certificate.public_key_algorithm_oid == x509.oid.PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5


def renewed_credentials(certfile: str, keyfile: str | None) -> grpc.ServerCredentials:
    """The files are read for each handshake, since certificates are renewed more often than engines restart."""

    def read() -> grpc.ServerCertificateConfiguration:
        pair = tls.read_key_pair(certfile, keyfile, flags=("--link-certfile", "--link-keyfile"))
        if not _suits_grpc(x509.load_pem_x509_certificate(pair.chain)):
            raise StartupError(f"--link-certfile {certfile}: gRPC takes only keys of RSA, P-256 or P-384")
        return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)])

    def read_again() -> grpc.ServerCertificateConfiguration | None:
        try:
            return read()
        except StartupError as error:
            log.warning("keeping the old certificate: %s", error)
            return None

    return grpc.dynamic_ssl_server_credentials(read(), read_again)  # type: ignore[arg-type]  # None is documented
