"""The KV cache manager: which pages each sequence holds, and prefix caching."""

from bisect import bisect_left
from collections.abc import Iterable

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import BlockPool, blocks_for
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.sequence import Sequence


class KVCacheManager:
    """Gives sequences pages from the pool. All layers that keep every token share one block table."""

    def __init__(self, pool: BlockPool, prefix_caching: bool = True, connector: KVConnector | None = None) -> None:
        self.pool = pool
        self.connector = connector or KVConnector()
        self._prefix_caching = prefix_caching

    @property
    def fullest_pool(self) -> BlockPool:
        """The pool whose use stands for the cache's."""
        return self.pool

    def register(self, sequence: Sequence) -> None:
        """Hash a new sequence's blocks."""
        assert blocks_for(sequence.max_len) <= self.pool.num_pages
        if self._prefix_caching:
            sequence.extend_hashes()
        else:
            sequence.block_hashes = []

    def num_missing_pages(self, sequence: Sequence) -> int:
        """Those that it needs for its known tokens, beyond what it has."""
        return blocks_for(sequence.num_tokens) - len(sequence.pages)

    def num_shared_pages(self, sequence: Sequence) -> int:
        """The length of the prefix that running sequences hold. They hold no block without its predecessors."""
        blocks = range(sequence.num_reusable_blocks)
        return bisect_left(blocks, True, key=lambda block: not self.pool.is_referenced(sequence.block_hashes[block]))

    def has_room_for(self, sequences: Iterable[Sequence]) -> bool:
        """Whether they can run together, as far as anything but `pool` decides."""
        return True

    def is_computing_for(self, older: Sequence, sequence: Sequence) -> bool:
        """Whether `older` is going to cache the very block that `sequence` needs next."""
        block, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        return (
            offset == 0
            and block < sequence.num_reusable_blocks
            and older.num_cached_blocks <= block < len(older.block_hashes)
            and older.block_hashes[block] == sequence.block_hashes[block]
        )

    def take_cached_blocks(self, sequence: Sequence) -> None:
        """Skip ahead over cached blocks. Tried at every step, since another sequence may just have computed them."""
        if sequence.num_computed / BLOCK_SIZE == sequence.num_cached_blocks == len(sequence.pages):
            self._take_blocks(sequence, sequence.num_reusable_blocks)

    def _take_blocks(self, sequence: Sequence, stop: int) -> None:
        for block in range(sequence.num_cached_blocks, stop):
            page = self.pool.acquire(sequence.block_hashes[block])
            if page is None:
                return
            sequence.pages.append(page)
            sequence.skip_block()

    def allocate(self, sequence: Sequence, num_tokens: int) -> int:
        """Grow its block table towards `num_tokens`, while pages are free. Returns how many of them now fit."""
        while len(sequence.pages) < blocks_for(num_tokens) and self.pool.can_allocate(len(sequence.pages)):
            sequence.pages.append(self.pool.allocate(len(sequence.pages)))
        return min(num_tokens, len(sequence.pages) * BLOCK_SIZE)

    def allocate_lookahead(self, sequence: Sequence, end: int, count: int) -> int:
        """Slots for up to `count` draft tokens after a decode that stops at `end`. Returns how many it has."""
        return self.allocate(sequence, end + count) - end

    def cache_full_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Let other sequences find the blocks that lie within its first `num_tokens`, which have been computed."""
        if self._prefix_caching:
            sequence.extend_hashes()
            for block in (blocks := range(sequence.num_cached_blocks, num_tokens // BLOCK_SIZE)):
                self.pool.cache_block(sequence.pages[block], sequence.block_hashes[block])
            sequence.num_cached_blocks += len(blocks)
            self.connector.on_cached(sequence, blocks)

    def truncate(self, sequence: Sequence, num_tokens: int) -> None:
        """Release the pages that its first `num_tokens` do not need."""
        num_kept = blocks_for(num_tokens)
        self.pool.release(sequence.pages[num_kept:])
        del sequence.pages[num_kept:]
        sequence.num_computed, sequence.num_pages_planned = num_tokens, 0

    def free(self, sequence: Sequence) -> None:
        self.connector.before_free(sequence)
        self.truncate(sequence, 0)
        sequence.num_cached_blocks = 0
