"""The calls that this worker makes in order to pull a peer's blocks. They run on the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from cachetools import LRUCache, TTLCache

from farspan import tracing
from farspan.common import request_context
from farspan.common.errors import one_line
from farspan.common.request_context import RequestContext
from farspan.kv_store.block_hash import BLOCK_SIZE, foreign_hashes, hash_blocks, root_hash
from farspan.model_worker.engine.request import Request
from farspan.model_worker.scheduling.leases import num_handed_blocks
from farspan.model_worker.scheduling.peer_connector import PeerConnector
from farspan.model_worker.scheduling.peers import Batch, ForeignBlocks, Offer, Peer, PullResult, TransferError
from farspan.protos.v1.worker_pb2 import DescribeCacheRequest, KvSource, PullRequest, PullResponse, WorkerInfo
from farspan.protos.v1.worker_pb2_grpc import WorkerStub
from farspan.rpc.channels import open_channel

logger = logging.getLogger(__name__)

_PEERS_KEPT = 256
_TIMEOUTS_AVOIDED = 3  # a peer that fell silent is not tried again for this many timeouts


@dataclass(frozen=True, slots=True)
class _Described:
    peer: Peer
    info: WorkerInfo
    is_foreign: bool  # whether it rounds differently


class PeerClient:
    """Turns a request's `KvSource` into the engine's `KVSource`. `wake` makes the engine step."""

    def __init__(self, connector: PeerConnector, info: WorkerInfo, wake: Callable[[], None]) -> None:
        self.timeout_s, self.wake, self.loop = connector.timeout_s, wake, asyncio.get_running_loop()
        self._connector, self._info = connector, info
        self._described: LRUCache[str, _Described] = LRUCache(_PEERS_KEPT)
        self._silent: TTLCache[str, bool] = TTLCache(_PEERS_KEPT, _TIMEOUTS_AVOIDED * self.timeout_s)
        self._tasks: set[asyncio.Task[None]] = set()

    async def connect(self, message: KvSource, request: Request, context: RequestContext) -> "_Source | None":
        """None if the prompt is to be computed here."""
        began_ns, source = time.time_ns(), None
        is_needed = request.params.num_prompt_logprobs is None or np.size(request.generated_ids)
        try:
            if is_needed and np.size(request.prompt_ids) > BLOCK_SIZE:
                described = await self._describe(message)
                if described.is_foreign and not message.lease_id:
                    raise TransferError("it rounds differently, so its cache does not stand in for this worker's")
                foreign = (
                    await asyncio.to_thread(self._rename, request, described.info) if described.is_foreign else None
                )
                source = _Source(self, message, described.peer, foreign, context)
        except Exception as error:  # whatever it is, the request goes on without its peer
            self._connector.post(self._connector.count_failed_pull)
            self.report(message, context, began_ns, PullResult(error=self.explain(message, error)))
        finally:
            if source is None and message.lease_id:
                self.spawn(self.release(message), context)
        return source

    def spawn(self, work: Coroutine[Any, Any, None], context: RequestContext) -> "asyncio.Task[None]":
        with request_context.bound(context):
            self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def release(self, message: KvSource) -> None:
        with suppress(Exception):  # the lease then expires
            async with open_channel(message.address) as channel:
                await WorkerStub(channel).ReleaseLease(message, timeout=self.timeout_s)

    def explain(self, message: KvSource, error: Exception) -> str:
        """Why a call has failed."""
        if isinstance(error, TimeoutError):
            self._silent[message.incarnation] = True
            return f"it has not answered for {self.timeout_s:g} s (--kv-lease-timeout)"
        return (isinstance(error, grpc.aio.AioRpcError) and error.details()) or one_line(error)

    def report(self, message: KvSource, context: RequestContext, began_ns: int, result: PullResult) -> None:
        attributes: dict[str, str | int] = {
            "farspan.peer.incarnation": message.incarnation,
            "farspan.kv_transport": self._info.kv_transport,
            "farspan.pulled_blocks": result.num_blocks,
            "farspan.pulled_bytes": result.num_bytes,
        }
        span = tracing.start("kv_transfer", context.traceparent, attributes, began_ns)
        if result.error:
            span.fail("UNAVAILABLE")
            with request_context.bound(context):
                logger.warning(
                    "The worker at %s supplied %d blocks, and the rest of the prompt is computed here: %s",
                    message.address,
                    result.num_blocks,
                    result.error,
                )
        span.end()

    async def _describe(self, message: KvSource) -> _Described:
        if message.incarnation in self._silent:
            raise TransferError("it has lately failed to answer")
        if described := self._described.get(message.incarnation):
            return described
        async with asyncio.timeout(self.timeout_s), open_channel(message.address) as channel:
            reply = await WorkerStub(channel).DescribeCache(DescribeCacheRequest(incarnation=message.incarnation))
        theirs, own = reply.info, self._info
        if theirs.kv_transport != own.kv_transport:
            raise TransferError(f"its --kv-transport is {theirs.kv_transport}, and this worker's {own.kv_transport}")
        is_alike = theirs.model_identity == own.model_identity
        if theirs.weights_identity != own.weights_identity or (theirs.cache_layout == own.cache_layout) != is_alike:
            raise TransferError("it has other weights, dtypes or quantization")
        is_foreign = not is_alike or theirs.arithmetic != own.arithmetic
        self._connector.transport.check_peer(reply.layout, is_foreign)
        described = self._described[message.incarnation] = _Described(
            Peer(message.incarnation, reply.layout), theirs, is_foreign
        )
        return described

    def _rename(self, request: Request, theirs: WorkerInfo) -> ForeignBlocks:
        prompt: Any = np.asarray(request.prompt_ids)
        count = num_handed_blocks(len(prompt)) * BLOCK_SIZE
        spans = [span for item in request.media for span in item.spans() if span.start + span.length <= len(prompt)]
        hashes = hash_blocks(root_hash(theirs.model_identity, request.cache_salt), prompt[:count], spans)
        return ForeignBlocks(hashes, foreign_hashes(self._info.model_identity, theirs.arithmetic, hashes))


class _Source:
    """The `KVSource` of one request. The engine's thread calls its methods."""

    def __init__(
        self, client: PeerClient, message: KvSource, peer: Peer, foreign: ForeignBlocks | None, context: RequestContext
    ) -> None:
        self.peer, self.foreign, self.lease_id = peer, foreign, message.lease_id
        self.has_failed, self.opened_ns = False, 0
        self._client, self._address, self._context = client, message.address, context

    def open(self, hashes: list[bytes], first_block: int, num_computed_blocks: int) -> "_Link":
        self.opened_ns = self.opened_ns or time.time_ns()
        opening = PullRequest(
            source=self._message(),
            block_hashes=b"".join(hashes),
            first_block=first_block,
            num_computed_blocks=num_computed_blocks,
            timeout_s=self._client.timeout_s,
        )
        return _Link(self._client, opening, self._context)

    def release(self) -> None:
        if self.lease_id:
            client, message, self.lease_id = self._client, self._message(), ""
            client.loop.call_soon_threadsafe(lambda: client.spawn(client.release(message), self._context))

    def _message(self) -> KvSource:
        return KvSource(address=self._address, incarnation=self.peer.incarnation, lease_id=self.lease_id)


class _Link:
    """A `PullBlocks` call. The engine's thread makes it, and calls its public methods."""

    def __init__(self, client: PeerClient, opening: PullRequest, context: RequestContext) -> None:
        self.offers: deque[Offer] = deque()
        self._client, self._source, self._context, self._began_ns = client, opening.source, context, time.time_ns()
        self._requests: asyncio.Queue[PullRequest | None] = asyncio.Queue()
        self._requests.put_nowait(opening)
        client.loop.call_soon_threadsafe(self._start)

    def acknowledge(self, num_batches: int) -> None:
        self._client.loop.call_soon_threadsafe(self._requests.put_nowait, PullRequest(num_read_batches=num_batches))

    def close(self, result: PullResult) -> None:
        self._client.loop.call_soon_threadsafe(self._close, result)

    def _start(self) -> None:
        self._task = self._client.spawn(self._run(), self._context)

    def _close(self, result: PullResult) -> None:
        self._task.cancel()
        self._client.report(self._source, self._context, self._began_ns, result)

    async def _run(self) -> None:
        error = "it has ended the call"
        try:
            async with open_channel(self._source.address) as channel:
                call = WorkerStub(channel).PullBlocks(self._each_request())
                while isinstance(response := await self._read(call), PullResponse):
                    if response.batches or response.is_last:
                        self._deliver(_decode_offer(response))
        except Exception as failure:  # whatever it is, the pull must end
            error = self._client.explain(self._source, failure)
        finally:
            self._requests.put_nowait(None)
        self._deliver(Offer(is_last=True, error=error))

    async def _read(self, call: Any) -> object:
        async with asyncio.timeout(self._client.timeout_s):
            return await call.read()

    async def _each_request(self) -> AsyncIterator[PullRequest]:
        while (request := await self._requests.get()) is not None:
            yield request

    def _deliver(self, offer: Offer) -> None:
        self.offers.append(offer)
        self._client.wake()


def _decode_offer(response: PullResponse) -> Offer:
    batches = [
        Batch("bounded" if it.is_bounded else "full", range(it.first_block, it.first_block + it.num_blocks), it.slot)
        for it in response.batches
        if it.num_blocks
    ]
    return Offer(batches, list(response.agents), response.num_cached_tokens, response.is_last, response.error)
