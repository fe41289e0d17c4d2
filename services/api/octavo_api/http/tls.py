"""HTTPS. The files are watched, since certificates are renewed more often than gateways restart."""

import asyncio
import contextlib
import logging
import os
import ssl
import tempfile
from typing import NoReturn

from octavo_api.settings import HttpsSettings
from octavo_runtime import tls
from octavo_runtime.errors import StartupError

log = logging.getLogger(__name__)

_WATCH_SECONDS = 2


def _verify_mode(settings: HttpsSettings) -> ssl.VerifyMode:
    if settings.ssl_cert_reqs is not None:
        return ssl.VerifyMode(settings.ssl_cert_reqs)
    return ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE


class Https:
    def __init__(self, settings: HttpsSettings, certfile: str) -> None:
        self._settings = settings
        self._certfile = certfile
        self._loaded = self._times()
        self.context = self._new_context()
        self._newest = self.context
        self.context.sni_callback = self._use_newest  # which is called for every handshake

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if (times := self._times()) == self._loaded:
                continue
            self._loaded = times
            try:
                self._newest = self._new_context()  # an old one would keep its certificate for another kind of key
                log.info("using the new certificate in %s", self._certfile)
            except StartupError as error:  # perhaps only one of the two files has changed so far
                log.warning("keeping the old certificate: %s", error)

    def _use_newest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._newest

    def _times(self) -> list[int]:
        paths = (self._certfile, self._settings.ssl_keyfile, self._settings.ssl_ca_certs)
        with contextlib.suppress(OSError):
            return [os.stat(os.path.expanduser(path)).st_mtime_ns for path in paths if path]
        return []

    def _new_context(self) -> ssl.SSLContext:
        settings = self._settings
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = _verify_mode(settings)
        if settings.ssl_ca_certs:
            authorities = tls.read_certificates(settings.ssl_ca_certs, "--ssl-ca-certs")
            context.load_verify_locations(cadata=authorities.decode())
        if settings.ssl_ciphers:
            try:
                context.set_ciphers(settings.ssl_ciphers)
            except ssl.SSLError:
                raise StartupError(f"--ssl-ciphers {settings.ssl_ciphers}: it selects no cipher") from None
        pair = tls.read_key_pair(self._certfile, settings.ssl_keyfile, flags=("--ssl-certfile", "--ssl-keyfile"))
        # `ssl` reads only files, and the user's may change between the check and the reading.
        with tempfile.NamedTemporaryFile() as file:
            file.write(pair.key + pair.chain)
            file.flush()
            try:
                context.load_cert_chain(file.name)
            except ssl.SSLError as error:
                raise StartupError(f"--ssl-certfile {self._certfile}: OpenSSL refuses it ({error.reason})") from None
        return context
