"""`farspan serve` as a child process that only its parent can use, and that ends with it."""

import os
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import grpc

from farspan.common.errors import StartupError
from farspan.common.supervised import StatusFiles
from farspan.rpc.errors import RequestError
from farspan.services.supervisor.child import Child, Service

T = TypeVar("T")

NO_TLS = {"FARSPAN_SSL_CERTFILE": "", "FARSPAN_SSL_KEYFILE": ""}  # hides those that are meant for a public server

_HOST = "127.0.0.1"
_POLL_S = 0.1
_FULL_QUEUE_WAIT_S = 0.5
_HEALTH_TIMEOUT_S = 10.0
_RESTART_TIMEOUT_S = 1800.0  # a restarted worker loads its weights again
_STOP_TIMEOUT_S = 20.0  # longer than the supervisor gives its services
_MAX_UNAVAILABLE_TRIES = 3


class HttpReply(NamedTuple):
    status: int
    request_id: str
    body: bytes


class ServerLost(RequestError):
    """The server has stopped or stays unhealthy, so no further request can succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


class PrivateServer:
    """A server on free loopback ports, with a random API key. It is ready once constructed.

    `argv` has the arguments of `farspan serve`, and `environ` further variables. Raises `StartupError`.
    """

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self.api_key = secrets.token_hex(24)
        self._ports: dict[str, int] = {}
        own_argv = [f"--host={_HOST}", "--port=0", "--grpc-port=0", "--shutdown-timeout=0"]
        own_environ = {"FARSPAN_API_KEY": self.api_key, **NO_TLS}
        folder = Path(tempfile.mkdtemp(prefix="farspan-"))
        self._gateway = StatusFiles(StatusFiles(folder / "server").services / "gateway")
        self._child = Child(Service("server", "serve", [*own_argv, *argv], {**environ, **own_environ}), folder)
        self._owner_pid = os.getpid()
        self._stop = weakref.finalize(self, _stop, self._child, folder, self._owner_pid)  # it also runs at exit
        os.register_at_fork(after_in_child=self._child.disown)
        try:
            self._child.start()
            while not self._is_healthy():
                if not self._child.is_running:
                    raise StartupError(self._child.cause_of_exit())
                time.sleep(_POLL_S)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()

    @property
    def is_closed(self) -> bool:
        """Whether it was closed, or this process is a fork of its owner."""
        return not self._stop.alive or os.getpid() != self._owner_pid

    @property
    def grpc_address(self) -> str:
        return f"{_HOST}:{self._ports['--grpc-port']}"

    def http(self, method: str, path: str, body: bytes | None = None, timeout_s: float | None = None) -> HttpReply:
        """One HTTP exchange. A broken connection raises `RequestError`, as it does over gRPC."""
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        try:
            with closing(HTTPConnection(_HOST, self._ports["--port"], timeout_s)) as connection:
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                return HttpReply(response.status, response.getheader("X-Request-Id", ""), response.read())
        except (OSError, HTTPException) as error:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, f"the connection to the server failed: {error}") from None

    def with_retries(self, send: Callable[[], T]) -> T:
        """The result of `send`, which is called again after a full queue, or once a lost service is back."""
        num_unavailable = 0
        while True:
            self._require_running()
            try:
                return send()
            except RequestError as error:
                if error.status == grpc.StatusCode.UNAVAILABLE:
                    self._wait_for_restart()
                    if (num_unavailable := num_unavailable + 1) == _MAX_UNAVAILABLE_TRIES:
                        raise
                    time.sleep(num_unavailable)  # gRPC's channel reconnects after a back-off
                elif error.reason == "queue_full":
                    time.sleep(_FULL_QUEUE_WAIT_S)
                else:
                    raise

    def _require_running(self) -> None:
        if self.is_closed:
            raise ServerLost("the server was closed")
        if not self._child.is_running:
            raise ServerLost(self._child.cause_of_exit())

    def _wait_for_restart(self) -> None:
        deadline = time.monotonic() + _RESTART_TIMEOUT_S
        self._require_running()
        while not self._is_healthy():
            if time.monotonic() > deadline:
                raise ServerLost(f"the server has been unhealthy for {_RESTART_TIMEOUT_S:g} s; its log has the cause")
            time.sleep(_FULL_QUEUE_WAIT_S)
            self._require_running()

    def _is_healthy(self) -> bool:
        if not self._ports:  # the gateway writes them once it listens, and keeps them across restarts
            with suppress(OSError):
                flags = (flag.partition("=") for flag in self._gateway.restart_flags.read_text().split())
                self._ports = {name: int(value) for name, _, value in flags if name in ("--port", "--grpc-port")}
        try:
            return bool(self._ports) and self.http("GET", "/health", timeout_s=_HEALTH_TIMEOUT_S).status == 200
        except RequestError:
            return False


def _stop(child: Child, folder: Path, owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    try:
        child.stop_now()
        child.reap(_STOP_TIMEOUT_S)
    finally:
        child.reap(0)  # after a second Ctrl-C; the services then exit with their supervisor
        shutil.rmtree(folder, ignore_errors=True)
