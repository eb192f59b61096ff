"""The KV cache's pages: their reference counts, and the block that each contains."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from farspan.kv_store.block_hash import BLOCK_SIZE

NO_PAGE = -1
"""A block table's entry for a block that has no page."""

DEVICE_TIER = 1
"""The pool's bit in the bit mask of the tiers that hold a block."""


@dataclass(slots=True)
class _FreePages:
    untouched: range
    empty: list[int] = field(default_factory=list)
    evictable: OrderedDict[int, None] = field(default_factory=OrderedDict)  # next victim first

    def __len__(self) -> int:
        return len(self.untouched) + len(self.empty) + len(self.evictable)


class BlockPool:
    """Reference-counted pages. An unreferenced page keeps its cached block until the page is allocated again.

    Allocation takes an empty page that was used before, then one that never was, and only then evicts the least
    recently released block. Memory that the cache has no use for therefore stays untouched.

    With a `stride`, a sequence's block b gets a page p with `p % stride == b % stride`, so that under context
    parallelism a page's number says which ranks hold it. Pages are then reused and evicted within their residue.
    """

    def __init__(self, num_pages: int, stride: int = 1) -> None:
        assert num_pages % stride == 0
        self.num_pages, self.stride = num_pages, stride
        self._free = [_FreePages(range(residue, num_pages, stride)) for residue in range(stride)]
        self._ref_counts: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, int] | None = None

    @property
    def num_free(self) -> int:
        """The number of unreferenced pages, whether they contain a block or not.

        With a stride, each residue counts as the scarcest does, so that any run of that many blocks can be allocated.
        """
        return self.stride * min(map(len, self._free))

    def pages_to_reserve(self, num_blocks: int) -> int:
        """The most by which allocating a run of blocks lowers `num_free`."""
        return num_blocks + -num_blocks % self.stride

    def can_allocate(self, block: int) -> bool:
        return len(self._free_like(block)) > 0

    def can_allocate_all(self, blocks: range) -> bool:
        firsts = enumerate(blocks[: self.stride])
        return all(len(blocks[place :: self.stride]) <= len(self._free_like(block)) for place, block in firsts)

    def allocate(self, block: int) -> int:
        """Reference a page to write a sequence's block of that number into. One must be free."""
        free = self._free_like(block)
        if free.empty:
            page = free.empty.pop()
        elif free.untouched:
            page, free.untouched = free.untouched[0], free.untouched[1:]
        else:
            page, _ = free.evictable.popitem(last=False)
            block_hash = self._hash_of.pop(page)
            del self._page_of[block_hash]
            self._record_change(block_hash, 0)
        self._ref_counts[page] = 1
        return page

    def acquire(self, block_hash: bytes) -> int | None:
        """Reference the page that contains a block, if there is one."""
        page = self._page_of.get(block_hash)
        if page is not None:
            self._free_like(page).evictable.pop(page, None)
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
            del self._free_like(earlier).evictable[earlier], self._hash_of[earlier]
            self._free_like(earlier).empty.append(earlier)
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
                self._free_like(page).evictable[page] = None
            else:
                self._free_like(page).empty.append(page)

    def take_changes(self) -> dict[bytes, int]:
        """The tiers of each block that was stored or evicted since the last call. The first call gives every block."""
        changes = dict.fromkeys(self._page_of, DEVICE_TIER) if self._changes is None else self._changes
        self._changes = {}
        return changes

    def _free_like(self, page_or_block: int) -> _FreePages:
        return self._free[page_or_block % self.stride]

    def _record_change(self, block_hash: bytes, tiers: int) -> None:
        if self._changes is not None:
            self._changes[block_hash] = tiers


def blocks_for(num_tokens: int) -> int:
    """The pages that `num_tokens` tokens occupy."""
    return -(-num_tokens // BLOCK_SIZE)
