"""Mutual TLS between the services. Each has a certificate, and requires one from the same authority of its peers."""

from dataclasses import dataclass

import grpc


@dataclass(frozen=True, slots=True)
class ServiceTls:
    server: grpc.ServerCredentials
    channel: grpc.ChannelCredentials
    channel_options: tuple[tuple[str, str], ...]


_service_tls: ServiceTls | None = None


def set_service_tls(tls: ServiceTls | None) -> None:
    """Sets the credentials of this process's internal servers and of its channels."""
    global _service_tls
    _service_tls = tls


def service_tls(address: str) -> ServiceTls | None:
    """The credentials for an address. A Unix socket has none, since its traffic stays on the machine."""
    return None if address.startswith("unix:") else _service_tls
