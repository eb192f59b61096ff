"""TLS credentials from PEM files: for the gateway's public ports, for its clients, and between the services."""

import ssl
from pathlib import Path

import grpc

from farspan.common.errors import StartupError, one_line
from farspan.rpc.channels import CHANNEL_OPTIONS
from farspan.rpc.service_tls import ServiceTls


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


def load_service_tls(certfile: str, keyfile: str | None, ca_certs: str, server_name: str | None) -> ServiceTls:
    """A server's certificate must have `server_name`, or with None the host that it is reached at."""
    server_tls(certfile, keyfile)  # these two refuse bad files, which gRPC would report only as failed connections
    client_context(ca_certs)
    chain, key, authorities = _read(certfile), _read(keyfile or certfile), _read(ca_certs)
    return ServiceTls(
        grpc.ssl_server_credentials([(key, chain)], authorities, require_client_auth=True),
        grpc.ssl_channel_credentials(authorities, key, chain),
        (("grpc.ssl_target_name_override", server_name),) if server_name else (),
    )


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
