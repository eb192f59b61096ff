"""The KV cache manager: which pages each sequence holds, and prefix caching."""

from bisect import bisect_left
from collections.abc import Iterable

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import BlockPool
from farspan.kv_store.cache_spec import CacheSpec
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.sequence import Sequence


class KVCacheManager:
    """Gives sequences pages from the pool. All layers share one block table, sized for the spec that needs most."""

    def __init__(
        self,
        pool: BlockPool,
        specs: Iterable[CacheSpec],
        prefix_caching: bool = True,
        connector: KVConnector | None = None,
    ) -> None:
        self.pool = pool
        self.connector = connector or KVConnector()
        self._specs = set(specs)
        self._prefix_caching = prefix_caching

    def pages_for(self, num_tokens: int) -> int:
        return max(spec.pages_for(num_tokens) for spec in self._specs)

    def register(self, sequence: Sequence) -> None:
        """Hash a new sequence's blocks."""
        assert self.pages_for(sequence.max_len) <= self.pool.num_pages
        if self._prefix_caching:
            sequence.extend_hashes()
        else:
            sequence.block_hashes = []

    def num_missing_pages(self, sequence: Sequence) -> int:
        """Those that it needs for its known tokens, beyond what it has."""
        return self.pages_for(sequence.num_tokens) - len(sequence.pages)

    def num_shared_pages(self, sequence: Sequence) -> int:
        """The length of the prefix that running sequences hold. They hold no block without its predecessors."""
        blocks = range(sequence.num_reusable_blocks)
        return bisect_left(blocks, True, key=lambda block: not self.pool.is_referenced(sequence.block_hashes[block]))

    def take_cached_blocks(self, sequence: Sequence) -> None:
        """Skip ahead over cached blocks. Tried at every step, since another sequence may just have computed them."""
        if not sequence.num_computed / BLOCK_SIZE == sequence.num_cached_blocks == len(sequence.pages):
            return  # its next block is under way
        for block in range(sequence.num_cached_blocks, sequence.num_reusable_blocks):
            page = self.pool.acquire(sequence.block_hashes[block])
            if page is None:
                return
            sequence.pages.append(page)
            sequence.skip_block()

    def allocate(self, sequence: Sequence, num_tokens: int) -> int:
        """Grow its block table towards `num_tokens`, while pages are free. Returns how many of them now fit."""
        while len(sequence.pages) < self.pages_for(num_tokens) and self.pool.num_free:
            sequence.pages.append(self.pool.allocate())
        return min(num_tokens, len(sequence.pages) * BLOCK_SIZE)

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
        num_kept = self.pages_for(num_tokens)
        self.pool.release(sequence.pages[num_kept:])
        del sequence.pages[num_kept:]
        sequence.num_computed, sequence.num_pages_planned = num_tokens, 0

    def free(self, sequence: Sequence) -> None:
        self.connector.before_free(sequence)
        self.truncate(sequence, 0)
        sequence.num_cached_blocks = 0
