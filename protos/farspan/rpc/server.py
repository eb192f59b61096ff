"""The server end: a gRPC server with health and reflection, run until the process is told to stop."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from farspan.common import limits, supervised
from farspan.common.errors import StartupError
from farspan.rpc import auth, request_guard
from farspan.rpc.addresses import require_free
from farspan.rpc.errors import OnError
from farspan.rpc.service_tls import service_tls
from farspan.rpc.signals import stop_on_signals

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Calls that have arrived and that the event loop has yet to take. Past 1,000, gRPC's default cancels some at random,
# before the service's own limits could queue them or refuse them by name.
_MAX_PENDING_CALLS = 65_536
_HANDSHAKE_S = 5.0

_SERVER_OPTIONS = (
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.max_receive_message_length", limits.GRPC_MESSAGE.maximum),
    ("grpc.so_reuseport", 0),  # or two servers share a port unnoticed
    # Let clients ping as they like; by default they are cut off for it.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


@dataclass(frozen=True, slots=True)
class PublicAccess:
    """The API keys, TLS credentials and limits of a public port, which does not use the service secret."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    tls: grpc.ServerCredentials | None = None
    max_connections: int = 16_384
    client_timeout_s: float = 60.0
    on_refusal: OnError = field(default=lambda method, error: None, repr=False)  # of a call that reaches no servicer

    @property
    def options(self) -> list[tuple[str, int]]:
        return [
            ("grpc.max_allowed_incoming_connections", self.max_connections),
            ("grpc.server_handshake_timeout_ms", round(1000 * min(_HANDSHAKE_S, self.client_timeout_s))),
            ("grpc.max_connection_idle_ms", round(1000 * self.client_timeout_s)),  # a client reconnects unnoticed
        ]


class Server:
    """One service at one address. `register` adds the servicer; `name` is its full name, as `farspan.v1.Worker`."""

    def __init__(
        self, address: str, name: str, register: Callable[[grpc.aio.Server], None], public: PublicAccess | None = None
    ) -> None:
        require_free(address)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_disconnect)
        secret = auth.service_secret(address)
        tokens, what = (public.api_keys, "API key") if public else ((secret,) if secret else (), "service secret")
        inner_tls = service_tls(address)
        self._address, self._name, self._register = address, name, register
        self._credentials = public.tls if public else inner_tls.server if inner_tls else None
        self._options = (*_SERVER_OPTIONS, *(public.options if public else ()))
        self._is_gateway = public is not None
        self._is_serving = self._is_stopping = False
        self._heartbeat: asyncio.Task[None] | None = None
        self._health = health.aio.HealthServicer()
        access = public or PublicAccess()
        self._guards: list[grpc.aio.ServerInterceptor] = (
            [auth.RequireToken(tokens, what, access.on_refusal)] if tokens else []
        )
        if name in request_guard.PUBLIC_SERVICES:
            self._guards.append(request_guard.DecodeRequests(access.client_timeout_s, access.on_refusal))
        self._servers: list[grpc.aio.Server] = []  # the last one listens; earlier ones keep their connections
        self.port = self._listen()

    def _listen(self) -> int:
        server = grpc.aio.server(options=self._options, interceptors=self._guards)
        self._register(server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection((self._name, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        try:
            if self._credentials:
                port = server.add_secure_port(self._address, self._credentials)
            else:
                port = server.add_insecure_port(self._address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {self._address}") from None
        self._servers.append(server)
        return port

    async def start(self, serving: bool = True) -> None:
        await self.set_serving(serving)
        await self._servers[-1].start()
        is_unix = self._address.startswith("unix:")
        self._announce(
            "listening on " + (self._address if is_unix else f"{self._address.rpartition(':')[0]}:{self.port}")
        )
        if supervised.own_name():
            supervised.beat()
            self._heartbeat = asyncio.create_task(self._beat())

    async def set_serving(self, serving: bool) -> None:
        self._is_serving = serving
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", self._name):
            await self._health.set(name, status)

    async def stop(self, grace_s: float | None = None) -> None:
        """Turn NOT_SERVING, then cancel the calls that are still open after `grace_s`."""
        self._is_stopping = True
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(*(server.stop(grace_s) for server in self._servers))
        if self._heartbeat:
            self._heartbeat.cancel()
        self._announce("stopped")

    def _announce(self, event: str) -> None:
        """The gateway speaks for itself, and for the services behind it when one supervisor runs them all."""
        if not self._is_gateway:
            logger.log(logging.DEBUG if supervised.own_name() else logging.INFO, "%s", event)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(supervised.HEARTBEAT_INTERVAL_S)
            with suppress(StartupError):  # the next heartbeat tries again
                await self._replace_removed_socket()
            if self._is_serving or self._is_gateway:  # a gateway's health reflects the other services
                supervised.beat()

    async def _replace_removed_socket(self) -> None:
        """A cleaner of temporary files may remove the socket. gRPC cannot add one to a server that has started."""
        path = self._address.removeprefix("unix:")
        if path != self._address and not self._is_stopping and not os.path.exists(path) and supervised.has_folder():
            self._listen()
            await self._servers[-1].start()
            logger.warning("%s was removed; listening there again", path)


def _is_not_a_disconnect(record: logging.LogRecord) -> bool:
    """A log filter. gRPC logs a traceback when a send fails just before it learns that the caller has gone."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


async def serve(
    address: str, name: str, register: Callable[[grpc.aio.Server], None], stop: asyncio.Event | None = None
) -> None:
    """Serve until `stop` is set, which by default is at SIGINT or SIGTERM."""
    if stop is None:
        stop_on_signals(stop := asyncio.Event())
    server = Server(address, name, register)
    await server.start()
    try:
        await stop.wait()
    finally:
        await server.stop()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run a process's one event loop."""
    return uvloop.run(main)
