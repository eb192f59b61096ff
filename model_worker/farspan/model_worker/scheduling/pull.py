"""The side of a transfer that lacks the blocks."""

import time
from collections import abc, deque
from dataclasses import dataclass

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import NO_PAGE, BlockPool
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.leases import num_handed_blocks
from farspan.model_worker.scheduling.lower_tiers import CacheGroup, Restore
from farspan.model_worker.scheduling.peers import NO_SLOT, Batch, KVSource, PullResult, TransferError, Transport
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Sequence


@dataclass(slots=True)
class _Read:
    restore: Restore
    batches: list[Batch]
    pages: dict[int, int]  # by block
    began: float


class Pull:
    """Loads a running sequence's next blocks from a peer into the prefix cache, where they are then a hit.

    A hybrid model's blocks are of no use without the resume point that follows them, so they are cached only with it.
    `below` is told of blocks that did not come from its own tiers.
    """

    def __init__(
        self,
        sequence: Sequence,
        source: KVSource,
        scheduler: Scheduler,
        pools: dict[CacheGroup, BlockPool],
        transport: Transport,
        below: KVConnector,
        deadline: float,
    ) -> None:
        self.source, self.result = source, PullResult()
        self._sequence, self._scheduler, self._pools = sequence, scheduler, pools
        self._transport, self._below, self._deadline = transport, below, deadline
        self._hashes = sequence.block_hashes[: num_handed_blocks(sequence.num_prompt_tokens)]
        self._peer_hashes = source.foreign.peer_hashes if source.foreign else self._hashes
        self._held: list[int] = []  # cached blocks beyond a hybrid model's last resume point
        for block in range(sequence.num_cached_blocks, len(self._hashes)):
            if (page := pools["full"].acquire(self._hashes[block])) is None:
                break
            self._held.append(page)
        self._filled: dict[CacheGroup, dict[int, int]] = {group: {} for group in pools}  # pages by block
        self._offered: deque[Batch] = deque()
        self._agents: abc.Sequence[bytes] = ()
        self._read: _Read | None = None
        self._num_read_batches = self._num_peer_cached_tokens = 0
        self._has_lease, self._has_all_offers, self._is_stored = bool(source.lease_id), False, False
        first = sequence.num_cached_blocks
        self._link = source.open(self._peer_hashes, first + len(self._held), first)

    @property
    def is_reading(self) -> bool:
        return self._read is not None

    def advance(self) -> bool:
        """False once it is over, and is to be closed."""
        try:
            if self._read and self._read.restore.is_over:
                self._finish_read()
                if "bounded" not in self._pools:
                    self._take_blocks()
            self._take_offers()
            if time.monotonic() > self._deadline:
                raise TransferError("computing the blocks is quicker")
            if self._offered and not self._read:
                self._start_read()
        except TransferError as error:
            self.result.error = str(error)
        is_pending = self._read or self._offered or not self._has_all_offers
        if is_pending and not self.result.error and not self._is_complete:
            return True
        self._stop_read()
        self._take_blocks()
        if self._has_lease and not (self._is_complete or self.result.error):
            self.result.error = "the prefill has ended early, or its blocks are gone"
        return False

    def close(self) -> None:
        """Give up every page that the sequence has not taken. Those that are filled stay cached."""
        self._stop_read()
        self._cache_blocks()
        self._release()
        self._link.close(self.result)

    @property
    def _is_complete(self) -> bool:
        return self._sequence.num_cached_blocks >= len(self._hashes)

    def _take_offers(self) -> None:
        while self._link.offers:
            offer = self._link.offers.popleft()
            if offer.error:
                raise TransferError(offer.error)
            if any(it.group not in self._pools or it.blocks.stop > len(self._hashes) for it in offer.batches):
                raise TransferError("it has offered blocks that were not asked for")
            self._offered += offer.batches
            self._agents, self._has_all_offers = self._agents or offer.agents, offer.is_last
            self._num_peer_cached_tokens = max(self._num_peer_cached_tokens, offer.num_cached_tokens)

    def _start_read(self) -> None:
        """As many batches as have pages. Without any it preempts, or if it is the last in line, waits for others."""
        offered, batches = self._offered, list[Batch]()
        group, start, stop = offered[0].group, offered[0].blocks.start, offered[0].blocks.start
        pool = self._pools[group]
        while not pool.can_allocate_all(offered[0].blocks):
            if len(self._scheduler.running) == 1:
                raise TransferError("the KV cache has no room for its blocks")
            if not self._scheduler.preempt_for(self._sequence):
                return
        while offered and (offered[0].group, offered[0].blocks.start) == (group, stop):
            if not pool.can_allocate_all(range(start, offered[0].blocks.stop)):
                break
            batches.append(offered.popleft())
            stop = batches[-1].blocks.stop
        if any(block in self._filled[group] for block in range(start, stop)):
            raise TransferError("it has offered a block twice")
        restore = self._transport.new_restore(self.source.peer, self._agents, batches, self._peer_hashes[start:stop])
        pages = {block: pool.allocate(block) for block in range(start, stop)}
        self._read, self._is_stored = _Read(restore, batches, pages, time.monotonic()), batches[0].slot == NO_SLOT
        restore.start(list(pages.values()), 0.0)

    def _finish_read(self) -> None:
        assert self._read is not None
        self._num_read_batches += len(self._read.batches)
        if not self._stop_read():
            raise TransferError(self._transport.last_error)
        self._link.acknowledge(self._num_read_batches)

    def _stop_read(self) -> bool:
        """Whether all of its pages have been filled."""
        read, self._read = self._read, None
        if read is None:
            return True
        group, pages, count = read.batches[0].group, list(read.pages.items()), read.restore.finish()
        self._filled[group].update(pages[:count])
        self._pools[group].release([page for _, page in pages[count:]])
        self.result.num_blocks += count * (group == "full")
        self.result.num_bytes += count * self._transport.block_bytes(group)
        self.result.seconds += time.monotonic() - read.began
        return count == len(pages)

    def _take_blocks(self) -> None:
        sequence = self._sequence
        first, num_cached_tokens = sequence.num_cached_blocks, sequence.num_cached_tokens
        self._cache_blocks()
        self._scheduler.cache.take_cached_blocks(sequence)
        stop = sequence.num_cached_blocks
        if self._has_lease:  # what the prefill has computed for this very request is no cache hit
            num_hits = max(0, self._num_peer_cached_tokens - first * BLOCK_SIZE, len(self._held) * BLOCK_SIZE)
            sequence.num_cached_tokens = min(sequence.num_cached_tokens, num_cached_tokens + num_hits)
            sequence.num_matched_tokens = 0
        if stop > first and not self._is_stored:
            self._below.on_cached(sequence, range(first, stop))
            bounded = [it for it in self._filled.get("bounded", ()) if it < stop]
            if bounded := [it for it in bounded if sequence.bounded_pages[it] != NO_PAGE]:
                self._below.on_bounded_cached(sequence, bounded)
        self._release()

    def _cache_blocks(self) -> None:
        for group, pages in self._filled.items():
            for block, page in pages.items():
                self._pools[group].cache_block(page, self._hashes[block])

    def _release(self) -> None:
        for group, pages in self._filled.items():
            self._pools[group].release(list(pages.values()))
            pages.clear()
        self._pools["full"].release(self._held)
        self._held = []
