"""The scheduler of a worker that offloads: blocks go down to the lower tiers, and come back in place of prefill.

A block's bits depend only on its hash. So a gap in a stored prefix is computed alone, and what follows is still used.
"""

import logging
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import blocks_for
from farspan.kv_store.tiers.pool import TieredPool
from farspan.kv_store.tiers.stats import TierStats
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.lower_tiers import Lookup, LowerTiers, Restore
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Chunk, Sequence

logger = logging.getLogger(__name__)

_MAX_LOSSES = 3  # of one block by one sequence: the tiers evidently cannot keep it
_MIN_COMPUTING_SHARE = 0.25  # of a step's time, however long it fetched


@dataclass(slots=True)
class _Stored:
    """What the lower tiers have of a running sequence's blocks, from `first_block` on."""

    first_block: int
    lookup: Lookup
    tiers: bytearray | None = None  # 0 for a block that is to be computed
    restore: Restore | None = None

    def has(self, block: int) -> bool:
        place = block - self.first_block
        return self.tiers is not None and place < len(self.tiers) and self.tiers[place] > 0

    def pass_over(self, blocks: range) -> None:
        assert self.tiers is not None
        self.tiers[blocks.start - self.first_block : blocks.stop - self.first_block] = bytes(len(blocks))


class TieredScheduler(Scheduler):
    """A block goes to the disk once it is published, and to the host tier then or when it is evicted."""

    pool: TieredPool

    def __init__(self, num_pages: int, budget: StepBudget, max_num_seqs: int, tiers: LowerTiers) -> None:
        super().__init__(TieredPool(num_pages, tiers, self._before_reuse), budget, max_num_seqs)
        self.tiers = tiers
        self._unstored: dict[int, bytes] = {}  # by page, oldest first: published blocks that wait for room below
        self._stored: dict[Sequence, _Stored] = {}
        self._losses: WeakKeyDictionary[Sequence, Counter[int]] = WeakKeyDictionary()  # by block
        self._struggling: Sequence | None = None  # it has lost a block twice, so younger prefills leave it the slots

    @property
    def is_busy(self) -> bool:
        return bool(self._unstored) or self.tiers.is_busy

    def wait(self) -> None:
        self.tiers.wait()

    def tier_stats(self) -> TierStats:
        return self.tiers.stats()

    def end(self, sequence: Sequence) -> None:
        super().end(sequence)
        self.tiers.touch(sequence.block_hashes)
        if sequence is self._struggling:
            self._struggling = None

    def plan(self) -> list[Chunk]:
        self._store_published()
        for sequence, stored in self._stored.items():
            if stored.restore is not None and stored.restore.is_over:
                self._finish_restore(sequence, stored)
        return super().plan()

    def record(self, chunks: list[Chunk], duration_s: float) -> None:
        """Fetching costs about as much for a short chunk as for a long one, so it must not shorten them."""
        super().record(chunks, max(duration_s - self.tiers.take_fetch_seconds(), _MIN_COMPUTING_SHARE * duration_s))
        self._store_published()

    def retract(self, chunks: list[Chunk], lost_pages: set[int]) -> list[Sequence]:
        self.tiers.take_fetch_seconds()
        oldest = self.running[0]  # it alone is judged, since the others' turn will come
        losses = self._losses.setdefault(oldest, Counter())
        losses.update(block for block, page in enumerate(oldest.pages) if page in lost_pages)
        for page in lost_pages:
            self.pool.forget(page)
        super().retract(chunks, lost_pages)
        most = max(losses.values(), default=0)
        if most > 1:
            self._struggling = oldest
        if most < _MAX_LOSSES:
            return []
        logger.error("A request has failed: it does not fit in the device's memory, and the disk loses its blocks")
        return [oldest]

    def _may_prefill(self, sequence: Sequence) -> bool:
        if self._struggling and self._struggling.row >= 0 and self._struggling.arrival < sequence.arrival:
            return False
        if self.tiers.backs_pages and len(self._unstored) > blocks_for(self.budget.max_tokens) + len(self.running):
            return False  # the disk has fallen behind
        block, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        if (stored := self._stored.get(sequence)) is None:
            lookup = self.tiers.locate(sequence.block_hashes[block : sequence.num_reusable_blocks])
            stored = self._stored[sequence] = _Stored(block, lookup)
        if stored.tiers is None:
            stored.tiers = stored.lookup()
            if self.tiers.backs_pages and any(stored.tiers or ()):
                self.tiers.touch(sequence.block_hashes)  # so that other workers' sweeps spare them
        if stored.tiers is None or stored.restore is not None:
            return False
        if offset or not self._is_cached(sequence, block):
            return True
        # With overlap, the blocks before this one may still be on their way.
        return sequence.num_published == block and not self._start_restore(sequence, stored)

    def _chunk_end(self, sequence: Sequence, num_granted: int) -> int:
        start, end = sequence.num_computed, sequence.num_computed + num_granted
        later_blocks = range(start // BLOCK_SIZE + 1, blocks_for(end))
        return next((block * BLOCK_SIZE for block in later_blocks if self._is_cached(sequence, block)), end)

    def _is_cached(self, sequence: Sequence, block: int) -> bool:
        if block >= sequence.num_reusable_blocks:
            return False
        return self.pool.has(sequence.block_hashes[block]) or self._stored[sequence].has(block)

    def _take_cached_blocks(self, sequence: Sequence) -> None:
        if len(sequence.pages) == sequence.num_published:  # or else the next pages are being filled
            super()._take_cached_blocks(sequence)

    def _start_restore(self, sequence: Sequence, stored: _Stored) -> bool:
        """Fetch the next run of stored blocks, unless computing them is quicker."""
        assert stored.tiers is not None
        first = stop = sequence.num_published
        while stop - first < self.pool.num_free and stored.has(stop) and not self.pool.has(sequence.block_hashes[stop]):
            stop += 1
        start, count = first * BLOCK_SIZE, (stop - first) * BLOCK_SIZE
        cost, rate = self.budget.cost(start, count) + sequence.encoder_cost(count), self.budget.cost_per_second
        tiers = stored.tiers[first - stored.first_block : stop - stored.first_block]
        if not tiers or self.tiers.restore_seconds(tiers) * rate > cost:
            stored.pass_over(range(first, stop))
            return False
        stored.restore = self.tiers.new_restore(sequence.block_hashes[first:stop])
        sequence.pages += [self.pool.allocate() for _ in tiers]
        stored.restore.start(sequence.pages[first:], cost / rate if rate else 0.0)
        return True

    def _finish_restore(self, sequence: Sequence, stored: _Stored) -> None:
        assert stored.restore is not None
        restore, stored.restore = stored.restore, None
        for _ in range(restore.finish()):
            self.pool.publish(sequence.pages[sequence.num_published], sequence.block_hashes[sequence.num_published])
            sequence.skip_block()
        block = sequence.num_published
        if unfilled := sequence.pages[block:]:
            stored.pass_over(range(block, block + 1))
            self.pool.release(unfilled)
            del sequence.pages[block:]

    def _stop_running(self, sequence: Sequence) -> None:
        stored = self._stored.pop(sequence, None)
        if stored is not None and stored.restore is not None:
            self._finish_restore(sequence, stored)
        super()._stop_running(sequence)

    def _publish(self, sequence: Sequence, num_whole_blocks: int) -> None:
        first = sequence.num_published
        super()._publish(sequence, num_whole_blocks)
        if first < sequence.num_published and (self.tiers.has_disk or self.tiers.backs_pages):
            blocks = slice(first, sequence.num_published)
            self._unstored.update(zip(sequence.pages[blocks], sequence.block_hashes[blocks], strict=True))
            self._store_published()

    def _store_published(self) -> None:
        self.tiers.poll()
        if pages := list(islice(self._unstored, self.tiers.room)):
            self.tiers.store({page: self._unstored.pop(page) for page in pages}, is_new=True)

    def _before_reuse(self, page: int, evicted_hash: bytes | None) -> None:
        if page in self._unstored:
            self.tiers.store({page: self._unstored.pop(page)}, is_new=True)
        elif evicted_hash is not None and self.tiers.has_host and not self.tiers.backs_pages:
            self.tiers.store({page: evicted_hash}, is_new=False)
