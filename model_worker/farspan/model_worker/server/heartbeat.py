"""What a worker tells the fleet about itself: its state, its load and the blocks that it holds."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict

from farspan.common.errors import StartupError
from farspan.kv_store.index.events import BlockLedger
from farspan.model_worker.engine.thread import EngineThread
from farspan.protos.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_SERVING,
    WORKER_STATE_STALLED,
    WorkerNews,
    WorkerState,
    WorkerStats,
)
from farspan.rpc.addresses import join_address

logger = logging.getLogger(__name__)

HEARTBEAT_S = 0.4
_STALL_CHECK_S = 0.1


class Heartbeat:
    def __init__(self, thread: EngineThread, ledger: BlockLedger) -> None:
        self.is_stalled = False
        self.is_draining = False
        self._thread = thread
        self._ledger = ledger
        self._watchers: set[asyncio.Event] = set()
        self._is_closed = False

    @property
    def state(self) -> WorkerState.ValueType:
        if self.is_stalled:
            return WORKER_STATE_STALLED
        return WORKER_STATE_DRAINING if self.is_draining else WORKER_STATE_SERVING

    def stats(self) -> WorkerStats:
        return WorkerStats(**asdict(self._thread.load))

    async def report(self, write: Callable[[WorkerNews], Awaitable[None]], with_blocks: bool) -> None:
        """Send heartbeats until `close`."""
        wake = asyncio.Event()
        with ExitStack() as exits:
            self._watchers.add(wake)
            exits.callback(self._watchers.remove, wake)
            feed = exits.enter_context(self._ledger.follow(wake.set)) if with_blocks else None
            while True:
                wake.clear()
                was_closed, blocks = self._is_closed, feed.take() if feed and feed.has_updates else None
                await write(WorkerNews(state=self.state, stats=self.stats(), blocks=blocks))
                if was_closed:
                    return
                if not (feed and feed.has_updates):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(HEARTBEAT_S):
                            await wake.wait()

    async def watch_engine(self, step_timeout_s: float, set_serving: Callable[[bool], Awaitable[None]]) -> None:
        """Detect a stalled step. This counts checks and reads no clock, so a paused process has not stalled."""
        step, waited_s = None, 0.0
        while True:
            await asyncio.sleep(_STALL_CHECK_S)
            earlier, step = step, self._thread.current_step
            waited_s = waited_s + _STALL_CHECK_S if step is not None and step == earlier else 0.0
            if self.is_stalled == (waited_s >= step_timeout_s):
                continue
            self.is_stalled = not self.is_stalled
            if self.is_stalled:
                logger.error("the engine has been in one step for over %g s (--step-timeout)", step_timeout_s)
            else:
                logger.warning("the engine is stepping again")
            self._announce()
            await set_serving(self.state == WORKER_STATE_SERVING)

    def begin_draining(self) -> None:
        self.is_draining = True
        self._announce()

    def close(self) -> None:
        self._is_closed = True
        self._announce()

    def _announce(self) -> None:
        for wake in self._watchers:
            wake.set()


def reachable_address(listen_address: str, port: int) -> str:
    """Where other machines find a server that listens at `listen_address`, and was given `port`."""
    if listen_address.startswith("unix:"):
        return listen_address
    host = listen_address.rpartition(":")[0].strip("[]")
    if host in ("0.0.0.0", "::"):
        try:
            family = socket.AF_INET if host == "0.0.0.0" else socket.AF_UNSPEC
            host = str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
        except OSError:
            raise StartupError("this host's name has no address: set --advertise-address") from None
    return join_address(host, port)
