"""Certificates, read again when they are rotated."""

import contextlib
import ssl
from pathlib import Path
from typing import Any

import grpc

from heartbeat.core.errors import UsageError
from heartbeat.system.files import open_regular
from heartbeat.system.slow_disk import Followed, bounded

_LARGEST = 1024 * 1024

Material = tuple[bytes | None, bytes | None, bytes | None]


class Certificates:
    """Authorities, a chain and its key. A rotation that is half done leaves the last good set in use."""

    context: ssl.SSLContext  # That set as OpenSSL has loaded it, for a server.

    def __init__(self, ca: Path | None, cert: Path | None, key: Path | None) -> None:
        if (cert is None) != (key is None):
            raise UsageError("--tls-cert and --tls-key go together; give both")
        self._paths = ca, cert, key
        first = bounded(self._read_checked, " or ".join(str(path) for path in self._paths if path))
        self._followed = Followed(first, self._reread, "certificates")

    def current(self) -> Material:
        return self._followed.current()

    def _read_checked(self) -> Material:
        material = self._read()
        self.context = self._check()
        return material

    def _reread(self, old: Material) -> Material:
        if (material := self._read()) == old:
            return old
        context = self._check()
        if material != self._read():  # It changed while it was checked.
            return old
        self.context = context
        return material

    def _read(self) -> Material:
        ca, cert, key = (None if path is None else _read(path) for path in self._paths)
        return ca, cert, key

    def _check(self) -> ssl.SSLContext:
        """gRPC would only log a bad file and refuse every connection; OpenSSL says what is wrong at once."""
        ca, cert, key = self._paths
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if ca is not None:
                context.load_verify_locations(ca)
        except OSError:
            raise UsageError(f"{ca} holds no certificate; give a PEM file") from None
        try:
            if cert is not None:
                context.load_cert_chain(cert, key, password=b"")
        except OSError:
            raise UsageError(f"{cert} and {key} are not a PEM certificate and its unencrypted key") from None
        return context


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb", opener=open_regular) as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST:
        raise UsageError(f"{path} is over the limit of 1 MiB for a PEM file")
    return data


def channel_credentials(certificates: Certificates) -> grpc.ChannelCredentials:
    ca, cert, key = certificates.current()
    return grpc.ssl_channel_credentials(ca, key, cert)


class ServerTls:
    def __init__(self, cert: Path | None, key: Path | None, client_ca: Path | None) -> None:
        if cert is None and key is None:
            raise UsageError("--tls-client-ca needs a certificate of our own; add --tls-cert and --tls-key")
        self.mutual = client_ca is not None
        self._certificates = Certificates(client_ca, cert, key)
        self._served = self._certificates.current()

    def credentials(self) -> grpc.ServerCredentials:
        rotated: Any = self._rotated  # The type stubs do not know that None keeps the certificates.
        return grpc.dynamic_ssl_server_credentials(self._configuration(), rotated, self.mutual)

    def for_http(self) -> ssl.SSLContext:
        """It asks for no client certificate, since probes and browsers have none."""

        def use_the_latest(connection: Any, name: str | None, first: ssl.SSLContext) -> None:
            self._certificates.current()
            connection.context = self._certificates.context

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Called in each handshake, also where the caller gives no name.
        context.sni_callback = use_the_latest
        return context

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        ca, cert, key = self._served
        return grpc.ssl_server_certificate_configuration([(key or b"", cert or b"")], ca)

    def _rotated(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake."""
        with contextlib.suppress(Exception):
            if (material := self._certificates.current()) is not self._served:
                self._served = material
                return self._configuration()
        return None
