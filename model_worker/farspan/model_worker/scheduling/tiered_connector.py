"""The KV connector of a worker that offloads: blocks go down to the lower tiers, and come back in place of prefill.

A block's bits depend only on its hash. So a gap in a stored prefix is computed alone, and what follows is still used.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from weakref import WeakKeyDictionary

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import blocks_for
from farspan.kv_store.tiers.stats import TierStats
from farspan.model_worker.scheduling.block_writer import BlockWriter
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.lower_tiers import Lookup, LowerTiers, Restore
from farspan.model_worker.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

_MAX_LOSSES = 3  # of one block by one sequence: the tiers evidently cannot keep it
_MIN_COMPUTING_FRACTION = 0.25  # of a step's time, however long it fetched


@dataclass(slots=True)
class _Stored:
    """What the lower tiers have of a running sequence's blocks, from `first_block` on."""

    first_block: int
    lookup: Lookup
    tiers: bytearray | None = None  # 0 for a block that is to be computed
    restore: Restore | None = None
    restoring: list[int] = field(default_factory=list)  # its blocks

    def has(self, block: int) -> bool:
        place = block - self.first_block
        return self.tiers is not None and place < len(self.tiers) and self.tiers[place] > 0

    def pass_over(self, blocks: range) -> None:
        assert self.tiers is not None
        self.tiers[blocks.start - self.first_block : blocks.stop - self.first_block] = bytes(len(blocks))


class TieredConnector(KVConnector):
    """The connector of a model whose layers all keep every token."""

    def __init__(self, num_pages: int, budget: StepBudget, tiers: LowerTiers, stride: int = 1) -> None:
        self.writer = BlockWriter(num_pages, tiers, stride)
        self.pool = self.writer.pool
        self.budget = budget
        self.tiers = tiers
        self._stored: dict[Sequence, _Stored] = {}
        self._losses: WeakKeyDictionary[Sequence, Counter[int]] = WeakKeyDictionary()  # by block
        self._thrashing: Sequence | None = None  # it has lost a block twice, so younger prefills leave it the slots

    @property
    def is_busy(self) -> bool:
        return self.writer.is_busy

    def wait(self) -> None:
        self.tiers.wait()

    def stats(self) -> TierStats:
        return self.tiers.stats()

    def on_finish(self, sequence: Sequence) -> None:
        self.tiers.touch(sequence.block_hashes)
        if sequence is self._thrashing:
            self._thrashing = None

    def before_step(self) -> None:
        self.writer.store()
        for sequence, stored in self._stored.items():
            if stored.restore is not None and stored.restore.is_over:
                self._finish_restore(sequence, stored)

    def after_step(self, duration_s: float) -> float:
        """Fetching costs about as much for a short chunk as for a long one, so it must not shorten them."""
        self.writer.store()
        return max(duration_s - self.tiers.take_fetch_seconds(), _MIN_COMPUTING_FRACTION * duration_s)

    def on_load_error(self, oldest: Sequence, lost_pages: set[int]) -> list[Sequence]:
        """Only the oldest sequence's losses are counted, since the others' turn will come."""
        self.tiers.take_fetch_seconds()
        losses = self._losses.setdefault(oldest, Counter())
        losses.update(block for block, page in enumerate(oldest.pages) if page in lost_pages)
        for page in lost_pages:
            self.pool.forget(page)
        most = max(losses.values(), default=0)
        if most > 1:
            self._thrashing = oldest
        if most < _MAX_LOSSES:
            return []
        cause = self.tiers.last_disk_error or "its blocks keep being lost"
        self.load_failure = f"the request does not fit on the worker's device, and its disk tier is failing: {cause}"
        logger.error("A request has failed: %s", self.load_failure)
        return [oldest]

    def may_prefill(self, sequence: Sequence, num_running: int) -> bool:
        if self._thrashing and self._thrashing.row >= 0 and self._thrashing.order < sequence.order:
            return False
        max_unstored = blocks_for(self.budget.max_tokens) + num_running
        if self.tiers.is_partly_resident and len(self.writer.unstored) > max_unstored:
            return False  # the disk has fallen behind
        block, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        if (stored := self._stored.get(sequence)) is None:
            lookup = self.tiers.locate(sequence.block_hashes[block : sequence.num_reusable_blocks])
            stored = self._stored[sequence] = _Stored(block, lookup)
        if stored.tiers is None:
            stored.tiers = stored.lookup()
            if self.tiers.is_partly_resident and any(stored.tiers or ()):
                self.tiers.touch(sequence.block_hashes)  # so that other workers' sweeps spare them
        if stored.tiers is None or stored.restore is not None:
            return False
        if offset or not self._is_cached(sequence, block):
            return True
        # With overlap, the blocks before this one may still be on their way.
        return sequence.num_cached_blocks == block and not self._start_restore(sequence, stored)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        later_blocks = range(sequence.num_computed // BLOCK_SIZE + 1, blocks_for(end))
        return next((block * BLOCK_SIZE for block in later_blocks if self._is_cached(sequence, block)), end)

    def on_cached(self, sequence: Sequence, blocks: range) -> None:
        if blocks:
            self.writer.add(blocks, sequence.pages, sequence.block_hashes)

    def before_free(self, sequence: Sequence) -> None:
        stored = self._stored.pop(sequence, None)
        if stored is not None and stored.restore is not None:
            self._finish_restore(sequence, stored)

    def _is_cached(self, sequence: Sequence, block: int) -> bool:
        if block >= sequence.num_reusable_blocks:
            return False
        return self.pool.has(sequence.block_hashes[block]) or self._stored[sequence].has(block)

    def _start_restore(self, sequence: Sequence, stored: _Stored) -> bool:
        """Fetch the next run of stored blocks, unless computing them is quicker.

        The run goes on past blocks that the pool has. One with a stride evicts by residue, and so leaves many gaps.
        """
        assert stored.tiers is not None
        first, hashes = sequence.num_cached_blocks, sequence.block_hashes
        run = takewhile(partial(self._is_cached, sequence), range(first, first + self.pool.num_free))
        if not (missing := [block for block in run if not self.pool.has(hashes[block])]):
            return False
        blocks, count = range(first, missing[-1] + 1), len(missing) * BLOCK_SIZE
        cost = self.budget.cost(first * BLOCK_SIZE, count) + sequence.encoder_cost(count)
        tiers, rate = [stored.tiers[block - stored.first_block] for block in missing], self.budget.cost_per_second
        if self.tiers.restore_seconds(tiers) * rate > cost:
            stored.pass_over(blocks)
            return False
        stored.restore, stored.restoring = self.tiers.new_restore([hashes[block] for block in missing]), missing
        held = {block: self.pool.acquire(hashes[block]) for block in blocks}
        sequence.pages += [self.pool.allocate(block) if page is None else page for block, page in held.items()]
        stored.restore.start([sequence.pages[block] for block in missing], cost / rate if rate else 0.0)
        return True

    def _finish_restore(self, sequence: Sequence, stored: _Stored) -> None:
        assert stored.restore is not None
        restore, stored.restore = stored.restore, None
        for block in stored.restoring[: restore.finish()]:
            self.pool.cache_block(sequence.pages[block], sequence.block_hashes[block])
            while sequence.num_cached_blocks <= block:
                sequence.skip_block()
        block = sequence.num_cached_blocks
        if unfilled := sequence.pages[block:]:
            failed = next(it for it in stored.restoring if it >= block)
            stored.pass_over(range(failed, failed + 1))
            self.pool.release(unfilled)
            del sequence.pages[block:]
