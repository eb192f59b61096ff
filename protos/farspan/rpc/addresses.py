"""Listening addresses: `HOST:PORT` or `unix:PATH`."""

import ipaddress
import socket

from farspan.common.errors import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bracket_ipv6(address: str) -> str:
    """`address`, with brackets around an IPv6 host that lacks them, as the host of `$(POD_IP):50052` does."""
    host, _, port = address.rpartition(":")
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return address
    return f"[{host}]:{port}"


def is_local(address: str) -> bool:
    """Whether only this machine can reach a server that listens at `address`."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return address.startswith("unix:") or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def require_free(address: str) -> None:
    """Raise StartupError unless a server could listen at `address`.

    gRPC reports a taken port only in its own log, and takes over a Unix socket that another server is using.
    """
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(address.removeprefix("unix:"))
            except (FileNotFoundError, ConnectionRefusedError):
                return
            except OSError as error:
                raise StartupError(f"cannot listen on {address}: {error.strerror or error}") from None
        raise StartupError(f"cannot listen on {address}: Address already in use")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"cannot listen on {address!r}: an address is HOST:PORT or unix:PATH")
    try:
        family, kind, _, _, where = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except OSError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from None
