"""Accepts HTTP connections, up to a limit. At the limit, the one that has been idle longest makes room."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from ssl import SSLContext
from typing import Any

from aiohttp import web
from aiohttp.web_protocol import RequestHandler

logger = logging.getLogger(__name__)

_BACKLOG = 1024
_RETRY_S = 0.1
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)  # localhost has an IPv6 address even where IPv6 is off


class Connection(RequestHandler):
    """aiohttp's handler of one connection. It reports the requests that aiohttp cannot parse, and refuses by itself."""

    __slots__ = ("_on_malformed",)

    def __init__(self, listener: web.Server, on_malformed: Callable[[], None]) -> None:
        super().__init__(listener, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._on_malformed = on_malformed

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, *args: Any, **kwargs: Any
    ) -> web.StreamResponse:
        if status == 400:
            self._on_malformed()
        return super().handle_error(request, status, *args, **kwargs)


class Listener(web.Server):
    """aiohttp's server with an accept loop of its own, so that a connection counts before its TLS handshake."""

    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        max_connections: int,
        timeout_s: float,
        ssl: SSLContext | None,
        on_malformed: Callable[[], None] = lambda: None,
    ) -> None:
        """`timeout_s` is for a connection's first request to begin."""
        super().__init__(self._serve, handler_cancellation=True)  # a disconnect stops the generation
        self._handle, self._max_connections, self._timeout_s, self._ssl = handle, max_connections, timeout_s, ssl
        self._on_malformed = on_malformed
        self._sockets: dict[RequestHandler, socket.socket] = {}
        self._idle: dict[RequestHandler, asyncio.TimerHandle | None] = {}  # longest first
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.port = 0

    def listen(self, host: str, port: int) -> None:
        """Listen on each of the host's addresses. Raises `OSError`."""
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        addresses = list(dict.fromkeys((it[0], it[4]) for it in found))
        for family, (ip, _, *scope) in addresses:
            try:
                listener = socket.create_server((ip, self.port or port, *scope), family=family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno in _NO_SUCH_FAMILY and family == socket.AF_INET6 and len(addresses) > 1:
                    continue
                raise
            listener.setblocking(False)
            self.port = listener.getsockname()[1]
            self._listeners.append(listener)
            self._spawn(self._accept(listener))

    async def stop(self, grace_s: float) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()
        self.pre_shutdown()
        await self.shutdown(grace_s)

    def connection_lost(self, handler: RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    async def _serve(self, http: web.BaseRequest) -> web.StreamResponse:
        connection = http.protocol
        self._end_idling(connection)
        try:
            return await self._handle(http)
        finally:
            if connection in self._sockets:
                self._idle[connection] = None

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError as error:
                logger.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(_RETRY_S)
                continue
            if len(self._sockets) >= self._max_connections and self._idle:
                self._close(next(iter(self._idle)))
            connection = Connection(self, self._on_malformed)
            self._sockets[connection] = accepted
            self._idle[connection] = loop.call_later(self._timeout_s, self._close, connection)
            self._spawn(self._connect(connection, accepted))
            await asyncio.sleep(0)  # lets a closed connection's descriptor go

    async def _connect(self, connection: RequestHandler, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, ssl=self._ssl)
        except OSError:  # the handshake failed
            self._forget(connection)

    def _close(self, connection: RequestHandler) -> None:
        if connection.transport:
            connection.transport.abort()
        else:
            with suppress(OSError):
                self._sockets[connection].shutdown(socket.SHUT_RDWR)  # which fails its handshake
        self._forget(connection)

    def _forget(self, connection: RequestHandler) -> None:
        self._sockets.pop(connection, None)
        self._end_idling(connection)

    def _end_idling(self, connection: RequestHandler) -> None:
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
