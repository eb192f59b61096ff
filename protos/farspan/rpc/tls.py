"""TLS on the public ports, for the gateway and for its clients."""

import ssl
from pathlib import Path

import grpc

from farspan.common.errors import StartupError, one_line
from farspan.rpc.channels import CHANNEL_OPTIONS


def server_tls(certfile: str, keyfile: str | None) -> tuple[ssl.SSLContext, grpc.ServerCredentials]:
    """The HTTP and gRPC servers' credentials, from PEM files."""
    chain = _read(certfile)
    key = _read(keyfile) if keyfile else chain
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # with none, OpenSSL would ask at the terminal
    except ssl.SSLError as error:
        files = f"{certfile} and {keyfile}" if keyfile else certfile
        reason = f" ({error.reason})" if error.reason else ""
        raise StartupError(f"cannot use {files}: TLS needs a PEM certificate and its unencrypted key{reason}") from None
    return context, grpc.ssl_server_credentials([(key, chain)])


def client_context(ca_certs: str | Path | None) -> ssl.SSLContext:
    """A TLS context that trusts the authorities in the PEM file `ca_certs`, or with None the system's."""
    try:
        return ssl.create_default_context(cafile=ca_certs)
    except OSError as error:
        raise StartupError(f"cannot read certificates from {ca_certs}: {error.strerror or one_line(error)}") from None


def blocking_channel(address: str, tls: bool, ca_certs: str | Path | None) -> grpc.Channel:
    if tls or ca_certs:
        return grpc.secure_channel(address, _channel_credentials(ca_certs), CHANNEL_OPTIONS)
    return grpc.insecure_channel(address, CHANNEL_OPTIONS)


def async_channel(address: str, tls: bool, ca_certs: str | Path | None) -> grpc.aio.Channel:
    if tls or ca_certs:
        return grpc.aio.secure_channel(address, _channel_credentials(ca_certs), CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


def _channel_credentials(ca_certs: str | Path | None) -> grpc.ChannelCredentials:
    if ca_certs is None:
        return grpc.ssl_channel_credentials()
    client_context(ca_certs)  # gRPC would report a bad file only as a failed connection
    return grpc.ssl_channel_credentials(_read(ca_certs))


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
