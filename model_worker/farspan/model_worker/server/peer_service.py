"""The calls that other workers make in order to pull this one's blocks."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from farspan.kv_store.block_hash import split_hashes
from farspan.model_worker.scheduling.leases import MAX_LEASE_ID_CHARS
from farspan.model_worker.scheduling.peer_connector import PeerConnector
from farspan.model_worker.scheduling.peers import Offer, Reader
from farspan.model_worker.server.heartbeat import Heartbeat
from farspan.protos.v1.worker_pb2 import BlockBatch, CacheDescription, KvSource, PullRequest, PullResponse, WorkerInfo
from farspan.rpc.errors import RequestError, invalid

_HEARTBEATS_PER_TIMEOUT = 4
_MIN_HEARTBEAT_S = 0.05


class PeerService:
    """It lives on the event loop, and its methods raise `RequestError`. `wake` makes the engine step."""

    def __init__(
        self, connector: PeerConnector | None, info: WorkerInfo, heartbeat: Heartbeat, wake: Callable[[], None]
    ) -> None:
        self.num_calls = 0
        self._connector, self._info, self._heartbeat, self._wake = connector, info, heartbeat, wake

    def describe(self, incarnation: str) -> CacheDescription:
        connector = self._checked(KvSource(incarnation=incarnation))
        return CacheDescription(info=self._info, layout=connector.transport.layout)

    def release(self, source: KvSource) -> None:
        connector = self._checked(source)
        connector.post(partial(connector.leases.end, source.lease_id))
        self._wake()

    async def serve_pull(self, requests: AsyncIterator[PullRequest], context: Any) -> None:
        opening = await anext(requests := aiter(requests), PullRequest())
        connector, loop = self._checked(opening.source), asyncio.get_running_loop()
        offers: asyncio.Queue[Offer | None] = asyncio.Queue()
        reader = _decode_reader(opening, lambda offer: loop.call_soon_threadsafe(offers.put_nowait, offer))
        pause_s = max(_MIN_HEARTBEAT_S, opening.timeout_s / _HEARTBEATS_PER_TIMEOUT)
        listener = asyncio.create_task(self._listen(requests, reader))
        listener.add_done_callback(lambda _: offers.put_nowait(None))
        connector.post(partial(connector.add_reader, reader))
        self._wake()
        self.num_calls += 1
        try:
            while offer := await _next_offer(offers, pause_s):
                if self._heartbeat.is_stalled:
                    raise RequestError(grpc.StatusCode.UNAVAILABLE, "its engine has stalled")
                await context.write(_encode_offer(offer))
        finally:
            self.num_calls -= 1
            listener.cancel()
            reader.is_closed = True
            self._wake()

    async def _listen(self, requests: AsyncIterator[PullRequest], reader: Reader) -> None:
        with suppress(Exception):  # whatever cannot be read ends the call
            async for request in requests:
                reader.num_read_batches = request.num_read_batches
                self._wake()

    def _checked(self, source: KvSource) -> PeerConnector:
        if source.incarnation != self._info.incarnation:
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, "another worker now has that address")
        if self._connector is None:
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, "its --kv-transport is off")
        if len(source.lease_id) > MAX_LEASE_ID_CHARS:
            raise invalid("lease_id", f"has more than {MAX_LEASE_ID_CHARS} characters")
        return self._connector


async def _next_offer(offers: asyncio.Queue[Offer | None], pause_s: float) -> Offer | None:
    """An empty one after a pause, which shows the peer that this worker is alive."""
    with suppress(TimeoutError):
        async with asyncio.timeout(pause_s):
            return await offers.get()
    return Offer()


def _decode_reader(opening: PullRequest, send: Callable[[Offer], object]) -> Reader:
    try:
        hashes = split_hashes(opening.block_hashes)
    except ValueError as error:
        raise invalid("block_hashes", f"cannot be read: {error}") from None
    if not opening.num_computed_blocks <= opening.first_block <= len(hashes):
        raise invalid("first_block", "must be from num_computed_blocks to the number of block_hashes")
    return Reader(opening.source.lease_id, hashes, opening.first_block, opening.num_computed_blocks, send)


def _encode_offer(offer: Offer) -> PullResponse:
    batches = [
        BlockBatch(
            is_bounded=it.group == "bounded", first_block=it.blocks.start, num_blocks=len(it.blocks), slot=it.slot
        )
        for it in offer.batches
    ]
    return PullResponse(
        batches=batches,
        agents=offer.agents,
        num_cached_tokens=offer.num_cached_tokens,
        is_last=offer.is_last,
        error=offer.error,
    )
