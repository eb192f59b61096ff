"""The KV cache manager of a hybrid model: one that has layers with a sliding window or a recurrent state."""

from bisect import bisect_left
from collections.abc import Iterable

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import NO_PAGE, BlockPool, blocks_for
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.resume_points import resume_points
from farspan.model_worker.scheduling.sequence import Sequence


class HybridKVCacheManager(KVCacheManager):
    """Also gives sequences pages from the bounded layers' pool, and takes back those that they have left behind.

    A prefix hit must end at a resume point: a block edge at which the bounded pages are cached too. There is one
    wherever `resume_points` says, where a sequence ended or was preempted, and where two prompts were seen to part.
    """

    def __init__(
        self,
        pool: BlockPool,
        bounded_pool: BlockPool,
        spec: BoundedSpec,
        max_step_tokens: int,
        prefix_caching: bool = True,
        connector: KVConnector | None = None,
    ) -> None:
        super().__init__(pool, prefix_caching, connector)
        self.bounded_pool, self.spec = bounded_pool, spec
        self._pages_in_flight = spec.pages_in_flight(max_step_tokens)
        assert bounded_pool.num_pages >= spec.pages_per_sequence + self._pages_in_flight

    @property
    def fullest_pool(self) -> BlockPool:
        return min(self.pool, self.bounded_pool, key=lambda pool: pool.num_free / pool.num_pages)

    def register(self, sequence: Sequence) -> None:
        super().register(sequence)
        if self._prefix_caching:
            sequence.resume_points = resume_points(sequence.num_prompt_tokens, self.spec)

    def has_room_for(self, sequences: Iterable[Sequence]) -> bool:
        num_held = sum(min(blocks_for(it.num_tokens), self.spec.pages_per_sequence) for it in sequences)
        return num_held + self._pages_in_flight <= self.bounded_pool.num_pages

    def is_computing_for(self, older: Sequence, sequence: Sequence) -> bool:
        """Whether `older` has yet to reach the end of their common prefix. It then keeps a resume point there."""
        block, offset = divmod(sequence.num_computed, BLOCK_SIZE)
        ours, theirs = sequence.block_hashes, older.block_hashes
        blocks = range(min(sequence.num_reusable_blocks, len(theirs)))
        if offset or block not in blocks or ours[block] != theirs[block]:
            return False
        num_common = bisect_left(blocks, True, lo=block, key=lambda it: ours[it] != theirs[it])
        if num_common <= older.num_cached_blocks:
            return False
        older.resume_points.add(num_common)
        return True

    def _take_blocks(self, sequence: Sequence, stop: int) -> None:
        hashes, start = sequence.block_hashes, sequence.num_cached_blocks
        stop = next((block for block in range(start, stop) if not self.pool.has(hashes[block])), stop)
        if stop <= start:
            return
        sequence.note_match(stop)
        needed = self.spec.last_resume_point(start, stop, lambda block: self.bounded_pool.has(hashes[block]))
        if needed is None:
            return
        super()._take_blocks(sequence, needed.stop)
        sequence.bounded_pages += [NO_PAGE] * (needed.start - start)
        pages = (self.bounded_pool.acquire(hashes[block]) for block in needed)
        sequence.bounded_pages += [page for page in pages if page is not None]
        self._release_before(sequence, self.spec.blocks_to_resume(needed.stop).start)

    def allocate(self, sequence: Sequence, num_tokens: int) -> int:
        num_tokens, pages = super().allocate(sequence, num_tokens), sequence.bounded_pages
        pages += [NO_PAGE] * (len(sequence.pages) - len(pages))
        for block in range(sequence.num_computed // BLOCK_SIZE, blocks_for(num_tokens)):
            if pages[block] == NO_PAGE and self._gets_page(sequence, block, num_tokens):
                if not self.bounded_pool.num_free:
                    return block * BLOCK_SIZE
                pages[block] = self.bounded_pool.allocate(block)
        return num_tokens

    def allocate_lookahead(self, sequence: Sequence, end: int, count: int) -> int:
        """A snapshot must not depend on which drafts are accepted, so none reaches its block's last token."""
        if self.spec.is_recurrent:
            count = min(count, max(0, -end % BLOCK_SIZE - 1))
        return super().allocate_lookahead(sequence, end, count)

    def cache_full_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        num_before = sequence.num_cached_blocks
        super().cache_full_blocks(sequence, num_tokens)
        for point in range(num_before + 1, sequence.num_cached_blocks + 1):
            if point in sequence.resume_points:
                self._cache_resume_point(sequence, point)
        last_point = self._last_point(sequence, num_tokens // BLOCK_SIZE)
        self._release_before(sequence, self.spec.blocks_to_resume(last_point).start)

    def free(self, sequence: Sequence) -> None:
        self._cache_resume_point(sequence, self._last_point(sequence, sequence.num_cached_blocks))
        self._release_before(sequence, len(sequence.bounded_pages))
        sequence.bounded_pages, sequence.num_released_blocks = [], 0
        super().free(sequence)

    def _gets_page(self, sequence: Sequence, block: int, end: int) -> bool:
        """A state is stored at a chunk's end and its last block edge, and at resume points while pages are to spare."""
        if not self.spec.is_recurrent or block >= end // BLOCK_SIZE - 1:
            return True
        return block + 1 in sequence.resume_points and self.bounded_pool.num_free > self._pages_in_flight

    def _last_point(self, sequence: Sequence, num_blocks: int) -> int:
        """The last edge among its first `num_blocks` blocks from which its own pages could resume it, or 0."""
        edges = range(num_blocks, sequence.num_released_blocks, -1)
        return next((edge for edge in edges if sequence.bounded_pages[edge - 1] != NO_PAGE), 0)

    def _cache_resume_point(self, sequence: Sequence, point: int) -> None:
        blocks = self.spec.blocks_to_resume(point)
        if blocks and NO_PAGE not in sequence.bounded_pages[blocks.start : blocks.stop]:
            new = [block for block in blocks if not self.bounded_pool.is_referenced(sequence.block_hashes[block])]
            for block in new:
                self.bounded_pool.cache_block(sequence.bounded_pages[block], sequence.block_hashes[block])
            self.connector.on_bounded_cached(sequence, new)

    def _release_before(self, sequence: Sequence, stop: int) -> None:
        pages, start = sequence.bounded_pages, sequence.num_released_blocks
        if start < stop:
            self.bounded_pool.release([page for page in pages[start:stop] if page != NO_PAGE])
            pages[start:stop], sequence.num_released_blocks = [NO_PAGE] * (stop - start), stop
