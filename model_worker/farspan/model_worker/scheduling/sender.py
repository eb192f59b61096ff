"""The side of a transfer that has the blocks."""

import time
from collections import deque

from farspan.kv_store.block_pool import BlockPool
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.kv_store.tiers.stats import TransferStats
from farspan.model_worker.scheduling.leases import Leases
from farspan.model_worker.scheduling.lower_tiers import CacheGroup
from farspan.model_worker.scheduling.peers import NO_SLOT, Batch, Offer, Reader, TransferError, Transport


class Sender:
    """Offers one peer a prompt's blocks as they are cached, and then a hybrid model's resume point."""

    def __init__(
        self,
        reader: Reader,
        pools: dict[CacheGroup, BlockPool],
        spec: BoundedSpec | None,
        transport: Transport,
        leases: Leases,
        stats: TransferStats,
        timeout_s: float,
    ) -> None:
        self.reader = reader
        self._pools, self._spec, self._transport, self._leases = pools, spec, transport, leases
        self._stats, self._timeout_s = stats, timeout_s
        self._unsent: dict[CacheGroup, range] = {"full": range(reader.first_block, len(reader.hashes))}
        self._is_settled = False  # whether no more blocks will be computed, so that `_unsent` is final
        self._held: deque[Batch] = deque()
        self._num_freed = 0
        self._has_sent_agents = False
        self._opened_at = self._heard_at = self._staged_at = time.monotonic()

    def advance(self, is_storing: bool) -> bool:
        """False once it is over. `is_storing` says whether cached blocks are still on their way to the disk."""
        now = time.monotonic()
        while self._held and self._num_freed < self.reader.num_read_batches:
            self._transport.free(self._held.popleft())
            self._num_freed, self._heard_at = self._num_freed + 1, now
        try:
            if self._held and now > self._heard_at + self._timeout_s:
                self._leases.expire(self.reader.lease_id)
                raise TransferError("it has waited too long for its blocks to be read")
            if not self.reader.is_closed:
                if self._unsent:
                    self._offer(is_storing)
                if self._unsent or self._held:
                    return True
        except TransferError as error:
            self.reader.send(Offer(is_last=True, error=str(error)))
        while self._held:
            self._transport.free(self._held.popleft())
        return False

    def _offer(self, is_storing: bool) -> None:
        lease_id, batches = self.reader.lease_id, list[Batch]()
        if lease := self._leases.by_id.get(lease_id):
            is_coming = not lease.is_computed
        else:
            is_expected = lease_id and not self._leases.has_ended(lease_id)
            is_coming = bool(is_expected) and time.monotonic() < self._opened_at + self._timeout_s
        if not (is_coming or self._is_settled):
            self._settle()
        for group in list(self._unsent):
            batches += self._stage(group, is_storing)
            if self._unsent[group] or not self._is_settled:
                break
            del self._unsent[group]
        if batches or not self._unsent:
            agents = self._transport.agents() if batches and not self._has_sent_agents else ()
            self._has_sent_agents = True
            num_cached_tokens = lease.sequence.num_cached_tokens if lease else 0
            self.reader.send(Offer(batches, agents, num_cached_tokens, is_last=not self._unsent))

    def _settle(self) -> None:
        """Stop at the first block that is not cached, or for a hybrid model at the last resume point before it."""
        hashes, blocks, self._is_settled = self.reader.hashes, self._unsent["full"], True
        stop = next((block for block in blocks if not self._pools["full"].has(hashes[block])), blocks.stop)
        if self._spec is not None:
            points, stop = range(stop, self.reader.num_computed_blocks, -1), 0
            for point in points:
                needed = self._spec.blocks_to_resume(point)
                if all(self._pools["bounded"].has(hashes[block]) for block in reversed(needed)):
                    stop, self._unsent["bounded"] = point, needed
                    break
        self._unsent["full"] = range(blocks.start, stop)

    def _stage(self, group: CacheGroup, is_storing: bool) -> list[Batch]:
        pool, hashes, pages, now = self._pools[group], self.reader.hashes, list[int](), time.monotonic()
        blocks = self._unsent[group][: self._transport.room(group, len(self._held))]
        for block in blocks:
            if (page := pool.acquire(hashes[block])) is None:
                break
            pages.append(page)
        if not pages:
            if blocks and self._is_settled:
                raise TransferError("it has evicted some of the blocks")
            self._staged_at = now
            return []
        try:
            batches = self._transport.stage(
                group, blocks.start, pages, hashes[blocks.start : blocks.start + len(pages)]
            )
        finally:
            pool.release(pages)
        if not batches:
            if not is_storing or now > self._staged_at + self._timeout_s:
                raise TransferError("it could not write the blocks to --kv-offload-dir")
            return []
        count, self._staged_at = batches[-1].blocks.stop - blocks.start, now
        if not self._held:
            self._heard_at = time.monotonic()
        self._held.extend(batch for batch in batches if batch.slot != NO_SLOT)
        self._unsent[group] = self._unsent[group][count:]
        self._stats.num_sent_blocks += count * (group == "full")
        return batches
