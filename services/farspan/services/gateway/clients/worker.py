"""The connection to one worker: its requests one way, and its tokens and heartbeats the other."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from farspan.kv_store.index.memory import MemoryIndex
from farspan.protos.v1 import worker_pb2 as pb
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.services.gateway.clients.base import STOPPED, Link, LinkError, Outbox


class WorkerLink(Link):
    """A worker's client. It is down once the calls end, the heartbeats stop, or the engine reports a stall."""

    name = "worker"

    def __init__(
        self,
        address: str,
        timeout_s: float,
        on_change: Callable[["WorkerLink"], None],
        receive: Callable[["WorkerLink", pb.WorkerOutput], None],
        index: MemoryIndex | None,
    ) -> None:
        """If there is an `index`, the worker's cached blocks are recorded in it."""
        super().__init__(address, timeout_s, on_change)
        self.info = pb.WorkerInfo()
        self.stats = pb.WorkerStats()
        self.is_draining = False
        self.outbox = Outbox(pb.WorkerInput)
        self.choice_ids: set[int] = set()  # this gateway's choices and prefills there, kept by the dispatcher
        self._num_foreign_requests = 0
        self._receive = receive
        self._index = index

    @property
    def num_requests(self) -> int:
        """The worker's load: this gateway's current requests, plus other gateways' as of the last heartbeat."""
        return len(self.choice_ids) + self._num_foreign_requests

    async def compile_grammar(self, grammar: pb.Grammar) -> None:
        await self._await_call(self._stub.CompileGrammar(grammar))

    async def _session(self, tasks: asyncio.TaskGroup) -> None:
        self._stub = WorkerStub(self._channel)
        self.info = await self._stub.GetInfo(pb.GetWorkerInfoRequest())
        self._require_contract(self.info.contract_version)
        self.is_draining = False
        heartbeats = self._stub.Watch(pb.WatchWorkerRequest(blocks=self._index is not None))
        try:
            self._on_heartbeat(await heartbeats.read())
            tasks.create_task(self._read_heartbeats(heartbeats))
            self.outbox.clear()
            self._set_up(True)
            await self.outbox.exchange(self._stub.Run(), partial(self._receive, self))
        finally:
            heartbeats.cancel()
            self.outbox.clear()
            if self._index:
                self._index.drop(self.info.incarnation)

    async def _read_heartbeats(self, heartbeats: "grpc.aio.UnaryStreamCall[Any, pb.WorkerNews]") -> None:
        while (heartbeat := await heartbeats.read()) is not grpc.aio.EOF:
            self._on_heartbeat(heartbeat)

    def _on_heartbeat(self, heartbeat: Any) -> None:
        if not isinstance(heartbeat, pb.WorkerNews):
            raise LinkError(STOPPED)
        if heartbeat.state == pb.WORKER_STATE_STALLED:
            raise LinkError("its engine is stuck in a step")
        self._silent_s, self.stats = 0.0, heartbeat.stats
        self._num_foreign_requests = max(0, self.stats.num_running + self.stats.num_waiting - len(self.choice_ids))
        if self._index and heartbeat.HasField("blocks"):
            self._index.apply(self.info.incarnation, heartbeat.blocks)
        if heartbeat.state == pb.WORKER_STATE_DRAINING and not self.is_draining:
            self.is_draining = True
            self._on_change(self)
