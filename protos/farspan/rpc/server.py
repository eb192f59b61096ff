"""The server end: a gRPC server with health and reflection, run until the process is told to stop."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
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

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two servers share a port unnoticed
    # Let clients ping as they like; by default they are cut off for it.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


@dataclass(frozen=True, slots=True)
class PublicAccess:
    """The API key and TLS credentials of a public port, which does not use the service secret."""

    api_key: str | None = field(default=None, repr=False)
    tls: grpc.ServerCredentials | None = None


class Server:
    """One service at one address. `register` adds the servicer; `name` is its full name, as `farspan.v1.Worker`."""

    def __init__(
        self, address: str, name: str, register: Callable[[grpc.aio.Server], None], public: PublicAccess | None = None
    ) -> None:
        require_free(address)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_disconnect)
        token, what = (public.api_key, "API key") if public else (auth.service_secret(address), "service secret")
        self._name = name
        self._is_gateway = public is not None
        self._is_serving = False
        self._heartbeat: asyncio.Task[None] | None = None
        self._health = health.aio.HealthServicer()
        guards: list[grpc.aio.ServerInterceptor] = [auth.RequireToken(token, what)] if token else []
        if name in request_guard.PUBLIC_SERVICES:
            guards.append(request_guard.DecodeRequests())
        largest = limits.GRPC_MESSAGE if name in request_guard.PUBLIC_SERVICES else limits.INNER_MESSAGE
        options = (*_SERVER_OPTIONS, ("grpc.max_receive_message_length", largest.maximum))
        self._server = grpc.aio.server(options=options, interceptors=guards)
        register(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection((name, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server)
        try:
            if public and public.tls:
                self.port = self._server.add_secure_port(address, public.tls)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}") from None

    async def start(self, serving: bool = True) -> None:
        await self.set_serving(serving)
        await self._server.start()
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
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_s)
        if self._heartbeat:
            self._heartbeat.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(supervised.HEARTBEAT_INTERVAL_S)
            if self._is_serving or self._is_gateway:  # a gateway's health reflects the other services
                supervised.beat()


def _is_not_a_disconnect(record: logging.LogRecord) -> bool:
    """A log filter. gRPC logs a traceback when a send fails just before it learns that the caller has gone."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def stop_on_signals() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set. Call it on the main thread's loop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def force_stop_on_signals(stop: asyncio.Event) -> asyncio.Event:
    """An event that ends a graceful shutdown early: SIGINT or a second SIGTERM sets it. Either signal sets `stop`."""
    force_stop = asyncio.Event()

    def handle(number: int) -> None:
        if stop.is_set() or number == signal.SIGINT:
            force_stop.set()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handle, number)
    return force_stop


async def serve(
    address: str, name: str, register: Callable[[grpc.aio.Server], None], stop: asyncio.Event | None = None
) -> None:
    """Serve until `stop` is set, which by default is at SIGINT or SIGTERM."""
    stop = stop or stop_on_signals()
    server = Server(address, name, register)
    await server.start()
    logger.debug("%s is listening on %s", name, address)
    try:
        await stop.wait()
    finally:
        await server.stop()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run a process's one event loop."""
    return uvloop.run(main)
