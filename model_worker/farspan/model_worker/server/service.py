"""The Worker gRPC service: one engine shared by every gateway that connects."""

import asyncio
import gc
import secrets
from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc
import torch

from farspan.common.errors import StartupError
from farspan.kv_store.index.events import BlockLedger
from farspan.kv_store.index.redis import RedisPublisher
from farspan.kv_store.index.redis_client import RedisClient
from farspan.model_worker.config.serving import ServingConfig
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.thread import EngineThread
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.model_worker.sampling.grammars.library import GrammarLibrary
from farspan.model_worker.scheduling.peer_connector import PeerConnector
from farspan.model_worker.scheduling.peers import TransferError
from farspan.model_worker.server.codec import decode_grammar
from farspan.model_worker.server.heartbeat import Heartbeat, reachable_address
from farspan.model_worker.server.peer_client import PeerClient
from farspan.model_worker.server.peer_service import PeerService
from farspan.model_worker.server.run_stream import RunCall, deliver
from farspan.model_worker.startup.build_engine import start_engine, with_default_speculation
from farspan.model_worker.startup.transfers import with_chosen_transport
from farspan.protos.v1 import worker_pb2, worker_pb2_grpc
from farspan.rpc import server as rpc_server
from farspan.rpc.addresses import is_local, require_free
from farspan.rpc.contract import CONTRACT_VERSION
from farspan.rpc.errors import invalid, report_errors
from farspan.rpc.signals import stop_on_signals

_DRAIN_CHECK_S = 0.05
_FLUSH_S = 2.0  # for the last messages to leave


class WorkerServicer(worker_pb2_grpc.WorkerServicer):
    """The `Worker` service, on the event loop. `stop` is set if the engine dies."""

    def __init__(self, engine: Engine, grammars: GrammarLibrary, stop: asyncio.Event, vocabulary_id: str = "") -> None:
        loop = asyncio.get_running_loop()

        def on_exit() -> None:
            self._engine_has_exited = True
            if not loop.is_closed():
                loop.call_soon_threadsafe(stop.set)

        described = asdict(engine.info)
        described["role"] = f"WORKER_ROLE_{engine.info.role.upper()}"
        self.info = worker_pb2.WorkerInfo(
            **described,
            incarnation=secrets.token_hex(8),
            vocabulary_id=vocabulary_id,
            contract_version=CONTRACT_VERSION,
        )
        self.ledger = BlockLedger(max_evicted=2 * engine.scheduler.cache.pool.num_pages)
        self._calls: set[RunCall] = set()
        self._engine_has_exited = False
        self._grammars = grammars
        self.thread = EngineThread(
            engine,
            lambda events: loop.call_soon_threadsafe(deliver, events),
            lambda changes: loop.call_soon_threadsafe(self.ledger.record, changes),
            on_exit,
        )
        self.heartbeat = Heartbeat(self.thread, self.ledger)
        connector = engine.scheduler.connector
        self._peers = peers = connector if isinstance(connector, PeerConnector) else None
        self._peer_service = PeerService(peers, self.info, self.heartbeat, lambda: self.thread.send([]))
        self.peer_client = PeerClient(peers, self.info, lambda: self.thread.send([])) if peers else None

    def prepare_transfers(self, listen_address: str) -> None:
        """Called before the engine's thread starts. Raises `StartupError`."""
        try:
            if self._peers:
                self._peers.transport.prepare(is_local(listen_address))
        except TransferError as error:
            raise StartupError(str(error)) from None

    @property
    def _has_work(self) -> bool:
        transfers = self.thread.load.transfers
        is_awaited = self._peer_service.num_calls or (transfers and transfers.num_leases)
        return bool(is_awaited) or any(call.has_requests for call in self._calls)

    async def drain(self, timeout_s: float, force_stop: asyncio.Event) -> None:
        """Let the requests finish, those that are on their way here too, and then end every call."""
        if not self._engine_has_exited:  # or else gateways should take it for the crash that it is
            self.heartbeat.begin_draining()
        deadline = asyncio.get_running_loop().time() + timeout_s
        while self._has_work and asyncio.get_running_loop().time() < deadline:
            if self._engine_has_exited or self.heartbeat.is_stalled or force_stop.is_set():
                break
            await asyncio.sleep(_DRAIN_CHECK_S)
        self.heartbeat.close()
        last = (grpc.StatusCode.UNAVAILABLE, "the engine has died") if self._engine_has_exited else None
        for call in self._calls:
            call.end(last)

    async def GetInfo(self, request: worker_pb2.GetWorkerInfoRequest, context: Any) -> worker_pb2.WorkerInfo:
        return self.info

    async def GetStats(self, request: worker_pb2.GetWorkerStatsRequest, context: Any) -> worker_pb2.WorkerStats:
        return self.heartbeat.stats()

    async def Watch(self, request: worker_pb2.WatchWorkerRequest, context: Any) -> None:  # type: ignore[override]
        await self.heartbeat.report(context.write, request.blocks)

    async def CompileGrammar(self, request: worker_pb2.Grammar, context: Any) -> worker_pb2.CompileGrammarResponse:
        async with report_errors(context):
            try:
                await self._grammars.get(decode_grammar(request))
            except GrammarError as error:
                raise invalid(error.source, error.problem) from None
            return worker_pb2.CompileGrammarResponse()

    async def Run(  # type: ignore[override]  # the stubs know only handlers that yield
        self, request_iterator: AsyncIterator[worker_pb2.WorkerInput], context: Any
    ) -> None:
        self._calls.add(call := RunCall(self.thread, self._grammars, self.info.incarnation, self.peer_client))
        try:
            await call.serve(request_iterator, context)
        finally:
            self._calls.remove(call)

    async def DescribeCache(
        self, request: worker_pb2.DescribeCacheRequest, context: Any
    ) -> worker_pb2.CacheDescription:
        async with report_errors(context):
            return self._peer_service.describe(request.incarnation)

    async def PullBlocks(  # type: ignore[override]
        self, request_iterator: AsyncIterator[worker_pb2.PullRequest], context: Any
    ) -> None:
        async with report_errors(context):
            await self._peer_service.serve_pull(request_iterator, context)

    async def ReleaseLease(self, request: worker_pb2.KvSource, context: Any) -> worker_pb2.ReleaseLeaseResponse:
        async with report_errors(context):
            self._peer_service.release(request)
            return worker_pb2.ReleaseLeaseResponse()


async def serve_engine(
    engine: Engine,
    grammars: GrammarLibrary,
    listen_address: str,
    stop: asyncio.Event | None = None,
    settings: ServingConfig | None = None,
) -> None:
    """Serve until `stop` is set, which by default is at a signal, and then drain. Raises what kills the engine."""
    settings = settings or ServingConfig()
    if stop is None:
        stop = asyncio.Event()
        force_stop = stop_on_signals(stop, settings.shutdown_timeout_s)
    else:
        force_stop = asyncio.Event()
    servicer = WorkerServicer(engine, grammars, stop, grammars.vocabulary_id())
    servicer.prepare_transfers(listen_address)
    register = partial(worker_pb2_grpc.add_WorkerServicer_to_server, servicer)
    server = rpc_server.Server(listen_address, "farspan.v1.Worker", register)
    is_prefill_worker = servicer.info.role == worker_pb2.WORKER_ROLE_PREFILL
    publisher = RedisPublisher(settings.redis_url, is_prefill_worker) if settings.redis_url else None
    address = publisher and (settings.advertise_address or reachable_address(listen_address, server.port))

    servicer.thread.start()
    tasks = [asyncio.create_task(servicer.heartbeat.watch_engine(settings.step_timeout_s, server.set_serving))]
    try:
        await server.start()
        if publisher and address:
            tasks.append(asyncio.create_task(publisher.run(servicer.info.incarnation, address, servicer.ledger)))
        await stop.wait()
        await server.set_serving(False)
        await servicer.drain(settings.shutdown_timeout_s, force_stop)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(server.stop(_FLUSH_S), *tasks, return_exceptions=True)
        await asyncio.to_thread(servicer.thread.stop, 0 if servicer.heartbeat.is_stalled else settings.step_timeout_s)
        if servicer.peer_client:
            await servicer.peer_client.close()


def run_worker(config: WorkerConfig, listen_address: str, settings: ServingConfig | None = None) -> None:
    """Load the model, then serve it until the process is told to stop. Raises `StartupError`."""
    require_free(listen_address)
    if settings and settings.redis_url:
        RedisClient(settings.redis_url)  # refuses a bad URL before the model is loaded
    torch.set_num_threads(1)  # the kernels have threads of their own, and torch's would spin against them
    engine = start_engine(with_default_speculation(with_chosen_transport(config)))
    gc.freeze()  # or each full collection walks all of torch's and Numba's objects in the middle of a step
    revision = config.tokenizer_revision if config.tokenizer else config.revision
    grammars = GrammarLibrary(config.tokenizer or config.model, engine.info.vocab_size, revision=revision)
    rpc_server.run(serve_engine(engine, grammars, listen_address, settings=settings))
