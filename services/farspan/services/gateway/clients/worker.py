"""The connection to one worker: its requests one way, and its tokens and heartbeats the other."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from farspan.kv_store.index.memory import MemoryIndex
from farspan.protos.v1 import worker_pb2 as pb
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.services.gateway.clients.base import STOPPED, Link, LinkError, Outbox


class WorkerLink(Link):
    """It goes down when the worker's calls end, its heartbeats stop, or it says that its engine has stalled."""

    name = "worker"

    def __init__(
        self,
        address: str,
        timeout_s: float,
        on_change: Callable[["WorkerLink"], None],
        receive: Callable[[pb.WorkerOutput], None],
        index: MemoryIndex | None,
    ) -> None:
        """With an `index`, the worker's blocks are kept in it."""
        super().__init__(address, timeout_s, on_change)
        self.info = pb.WorkerInfo()
        self.stats = pb.WorkerStats()
        self.is_draining = False
        self.outbox = Outbox(pb.WorkerInput)
        self.choice_ids: set[int] = set()  # this gateway's, kept by the dispatcher
        self._num_foreign_requests = 0
        self._receive = receive
        self._index = index

    @property
    def num_requests(self) -> int:
        """This gateway's as they are now, and those of other gateways as of the last heartbeat."""
        return len(self.choice_ids) + self._num_foreign_requests

    async def compile_grammar(self, grammar: pb.Grammar) -> None:
        await self._answer(self._stub.CompileGrammar(grammar))

    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        self._stub = WorkerStub(self._channel)
        self.info = await self._stub.GetInfo(pb.GetWorkerInfoRequest())
        self.is_draining = False
        news = self._stub.Watch(pb.WatchWorkerRequest(blocks=self._index is not None))
        try:
            self._note(await news.read())
            tasks.create_task(self._follow(news))
            self.outbox.clear()
            self._set_up(True)
            await self.outbox.exchange(self._stub.Run(), self._receive)
        finally:
            news.cancel()
            self.outbox.clear()
            if self._index:
                self._index.drop(self.info.incarnation)

    async def _follow(self, news: "grpc.aio.UnaryStreamCall[Any, pb.WorkerNews]") -> None:
        while (item := await news.read()) is not grpc.aio.EOF:
            self._note(item)

    def _note(self, news: Any) -> None:
        if not isinstance(news, pb.WorkerNews):
            raise LinkError(STOPPED)
        if news.state == pb.WORKER_STATE_STALLED:
            raise LinkError("its engine has stopped stepping")
        self._silent_s, self.stats = 0.0, news.stats
        self._num_foreign_requests = max(0, news.stats.num_running + news.stats.num_waiting - len(self.choice_ids))
        if self._index and news.HasField("blocks"):
            self._index.apply(self.info.incarnation, news.blocks)
        if news.state == pb.WORKER_STATE_DRAINING and not self.is_draining:
            self.is_draining = True
            self._on_change(self)
