"""The connection to one worker: its requests one way, and its tokens and heartbeats the other."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from farspan.kv_store.prefix_index import MemoryIndex
from farspan.protos.v1 import worker_pb2 as pb
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.services.gateway.links import Link, LinkError, LinkListener, Outbox, unavailable

_SILENCE_CHECK_S = 0.25


class WorkerLink(Link):
    """It goes down when the worker's calls end, its heartbeats stop, or it says that its engine has stalled."""

    name = "worker"

    def __init__(
        self,
        address: str,
        listener: LinkListener,
        receive: Callable[[pb.WorkerOutput], None],
        timeout_s: float,
        index: MemoryIndex | None,
    ) -> None:
        """With an `index`, the worker's blocks are kept in it."""
        super().__init__(address, listener)
        self.info = pb.WorkerInfo()
        self.stats = pb.WorkerStats()
        self.is_draining = False
        self.outbox = Outbox(pb.WorkerInput)
        self.choice_ids: set[int] = set()  # this gateway's, kept by the dispatcher
        self._num_foreign_requests = 0
        self._stub = WorkerStub(self._channel)
        self._receive = receive
        self._timeout_s = timeout_s
        self._index = index
        self._silent_s = 0.0
        self._calls: set[grpc.aio.Call] = set()

    @property
    def num_requests(self) -> int:
        """This gateway's as they are now, and those of other gateways as of the last heartbeat."""
        return len(self.choice_ids) + self._num_foreign_requests

    async def compile_grammar(self, grammar: pb.Grammar) -> None:
        call = self._stub.CompileGrammar(grammar)
        self._calls.add(call)
        try:
            await call
        except grpc.RpcError as error:
            raise self._translate(error) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise unavailable("the worker is unavailable") from None
        finally:
            self._calls.remove(call)

    async def _session(self) -> None:
        self.info = await self._stub.GetInfo(pb.GetWorkerInfoRequest())
        self.is_draining, self._silent_s = False, 0.0
        news = self._stub.Watch(pb.WatchWorkerRequest(blocks=self._index is not None))
        self._calls.add(news)
        try:
            self._note(await news.read())
            self.outbox.clear()
            self._set_up(True)
            async with asyncio.TaskGroup() as group:
                helpers = group.create_task(self._follow(news)), group.create_task(self._expect_heartbeats())
                await self.outbox.exchange(self._stub.Run(), self._receive)
                for helper in helpers:
                    helper.cancel()
        finally:
            for call in self._calls:
                call.cancel()
            self._calls.remove(news)
            self.outbox.clear()
            if self._index:
                self._index.drop(self.info.incarnation)

    async def _follow(self, news: "grpc.aio.UnaryStreamCall[Any, pb.WorkerNews]") -> None:
        while (item := await news.read()) is not grpc.aio.EOF:
            self._note(item)

    def _note(self, news: Any) -> None:
        if not isinstance(news, pb.WorkerNews):
            raise LinkError("it has stopped")
        if news.state == pb.WORKER_STATE_STALLED:
            raise LinkError("its engine has stopped stepping")
        self._silent_s, self.stats = 0.0, news.stats
        self._num_foreign_requests = max(0, news.stats.num_running + news.stats.num_waiting - len(self.choice_ids))
        if self._index and news.HasField("blocks"):
            self._index.apply(self.info.incarnation, news.blocks)
        if news.state == pb.WORKER_STATE_DRAINING and not self.is_draining:
            self.is_draining = True
            self._listener.link_changed(self)

    async def _expect_heartbeats(self) -> None:
        """It counts its own checks and reads no clock, so a pause of the gateway is not held against the worker."""
        while self._silent_s < self._timeout_s:
            await asyncio.sleep(_SILENCE_CHECK_S)
            self._silent_s += _SILENCE_CHECK_S
        raise LinkError(f"it was silent for {self._timeout_s:g} s")
