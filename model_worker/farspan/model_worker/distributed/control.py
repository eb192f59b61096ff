"""A TCP connection between the leader and each follower, which carries messages and tells when a rank is lost.

Collectives suit neither job. One that waits for an idle leader times out or spins, and one on a GPU never learns that
a peer has died. The kernel closes a socket however its process ends, and probes a silent machine without our help, so a
rank that is only busy is never taken for dead.
"""

import contextlib
import hmac
import logging
import os
import queue
import secrets
import socket
import struct
import threading
import time
from enum import IntEnum
from typing import NoReturn

from torch.distributed import Store  # type: ignore[attr-defined]

from farspan.common.errors import StartupError
from farspan.model_worker.distributed.rank_info import RankInfo

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
JOIN_TIMEOUT_S = 1800

_HEADER = struct.Struct("<BQ")  # the kind, and the bytes that follow
_GREETING = struct.Struct("<16sI")  # the secret from the store, and the follower's rank
_GREETING_TIMEOUT_S = 10
# A machine that has not answered for 8 s is lost.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 8000}


class _Kind(IntEnum):
    MESSAGE = 0
    FAILURE = 1  # a follower's reason for exiting
    GOODBYE = 2  # the leader is stopping in good order


class Links:
    """A rank's control connections: the leader's to each follower, in order. Losing any ends the process."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets = dict(sorted(sockets.items()))
        self._inboxes: dict[int, queue.SimpleQueue[bytearray]] = {rank: queue.SimpleQueue() for rank in self._sockets}
        self._sending = threading.Lock()
        self._is_closing = False
        for rank, connection in self._sockets.items():
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            threading.Thread(target=self._watch, args=(rank,), name=f"rank-{rank}-link", daemon=True).start()

    def send(self, message: bytes) -> None:
        """Send to the other end of every link."""
        self._send(_Kind.MESSAGE, message)

    def receive(self) -> list[bytearray]:
        """The next message on every link."""
        return [inbox.get() for inbox in self._inboxes.values()]

    def report_failure(self, reason: str) -> NoReturn:
        """End a follower. The leader prints the reason, once however many ranks report it."""
        self._is_closing = True
        self._send(_Kind.FAILURE, reason.encode(errors="replace"))
        os._exit(1)

    def say_goodbye(self) -> None:
        """Tell the followers to exit with status 0."""
        self._is_closing = True
        self._send(_Kind.GOODBYE, b"")

    def _send(self, kind: _Kind, payload: bytes) -> None:
        frame = _HEADER.pack(kind, len(payload)) + payload
        with self._sending:
            for connection in self._sockets.values():
                with contextlib.suppress(OSError):  # the link's watcher sees it too
                    connection.sendall(frame)

    def _watch(self, rank: int) -> None:
        connection, reason = self._sockets[rank], f"rank {rank} has died or cannot be reached"
        with contextlib.suppress(OSError):
            while True:
                kind, size = _HEADER.unpack(_read(connection, _HEADER.size))
                payload = _read(connection, size)
                if kind == _Kind.GOODBYE:
                    os._exit(0)
                if kind == _Kind.FAILURE:
                    reason = f"rank {rank} failed: {payload.decode()}"
                    break
                self._inboxes[rank].put(payload)
        if not self._is_closing:
            end_worker(reason)


_ending = threading.Lock()


def end_worker(reason: str) -> NoReturn:
    """Exit at once, since other threads may be in a collective that can never finish. The other ranks then do too."""
    _ending.acquire()  # the first reason is the cause, and any later one an effect
    logger.error("The worker stops, because %s", reason)
    os._exit(1)


def connect(placement: RankInfo, store: Store, leader_host: str) -> Links:
    """Every rank calls this. The leader listens only until its followers have come."""
    if placement.leads:
        return Links(_accept_followers(placement, store))
    port, secret = store.get("links").decode().split()
    host = LOOPBACK if placement.on_one_machine else leader_host
    try:
        connection = socket.create_connection((host, int(port)), _GREETING_TIMEOUT_S)
        connection.sendall(_GREETING.pack(bytes.fromhex(secret), placement.rank))
    except OSError as error:
        raise StartupError(f"rank {placement.rank} cannot reach rank 0 at {host} port {port}: {error}") from None
    return Links({0: connection})


def _accept_followers(placement: RankInfo, store: Store) -> dict[int, socket.socket]:
    if placement.on_one_machine:
        listener = socket.create_server((LOOPBACK, 0))
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", 0))
    secret, deadline = secrets.token_bytes(16), time.monotonic() + JOIN_TIMEOUT_S
    sockets: dict[int, socket.socket] = {}
    with listener:
        store.set("links", f"{listener.getsockname()[1]} {secret.hex()}")
        while missing := [rank for rank in range(1, placement.size) if rank not in sockets]:
            if time.monotonic() > deadline:
                raise StartupError(f"ranks {missing} did not join within {JOIN_TIMEOUT_S} s")
            listener.settimeout(_GREETING_TIMEOUT_S)
            with contextlib.suppress(OSError):  # nothing connected, or not a rank
                connection = listener.accept()[0]
                connection.settimeout(_GREETING_TIMEOUT_S)
                offered, rank = _GREETING.unpack(_read(connection, _GREETING.size))
                if hmac.compare_digest(offered, secret) and rank in missing:
                    sockets[rank] = connection
    return sockets


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the link is closed")
        rest = rest[count:]
    return data
