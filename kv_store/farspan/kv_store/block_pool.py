"""The KV cache's pages: their reference counts, and the block that each contains."""

from collections import OrderedDict
from collections.abc import Sequence

from farspan.kv_store.block_hash import BLOCK_SIZE

NO_PAGE = -1
"""A block table's entry for a block that has no page."""

DEVICE_TIER = 1
"""The pool's bit in the bit mask of the tiers that hold a block."""


class BlockPool:
    """Reference-counted pages. An unreferenced page keeps its cached block until the page is allocated again.

    Allocation takes an empty page that was used before, then one that never was, and only then evicts the least
    recently released block. Memory that the cache has no use for therefore stays untouched.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_touched = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # next victim first
        self._ref_counts: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, int] | None = None

    @property
    def num_free(self) -> int:
        """The number of unreferenced pages, whether they contain a block or not."""
        return self.num_pages - len(self._ref_counts)

    def allocate(self) -> int:
        """Reference a page to write into. One must be free."""
        if self._empty:
            page = self._empty.pop()
        elif self._num_touched < self.num_pages:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            block_hash = self._hash_of.pop(page)
            del self._page_of[block_hash]
            self._record_change(block_hash, 0)
        self._ref_counts[page] = 1
        return page

    def acquire(self, block_hash: bytes) -> int | None:
        """Reference the page that contains a block, if there is one."""
        page = self._page_of.get(block_hash)
        if page is not None:
            self._evictable.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return page

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._page_of

    def is_referenced(self, block_hash: bytes) -> bool:
        """Whether acquiring the block would succeed without using up a free page."""
        return self._page_of.get(block_hash) in self._ref_counts

    def cache_block(self, page: int, block_hash: bytes) -> None:
        """Record that a referenced page contains a whole block. It must not be written again."""
        earlier = self._page_of.get(block_hash)
        if earlier in self._ref_counts:
            return
        if earlier is not None:  # Keep the copy that is in use, so that the block stays as long as its successors.
            del self._evictable[earlier], self._hash_of[earlier]
            self._empty.append(earlier)
        self._page_of[block_hash] = page
        self._hash_of[page] = block_hash
        self._record_change(block_hash, DEVICE_TIER)

    def release(self, pages: Sequence[int]) -> None:
        """Drop one sequence's references. Its tail is evicted first, since a block is useless without its prefix."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            del self._ref_counts[page]
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def take_changes(self) -> dict[bytes, int]:
        """The tiers of each block that was stored or evicted since the last call. The first call gives every block."""
        changes = dict.fromkeys(self._page_of, DEVICE_TIER) if self._changes is None else self._changes
        self._changes = {}
        return changes

    def _record_change(self, block_hash: bytes, tiers: int) -> None:
        if self._changes is not None:
            self._changes[block_hash] = tiers


def blocks_for(num_tokens: int) -> int:
    """The pages that `num_tokens` tokens occupy."""
    return -(-num_tokens // BLOCK_SIZE)
