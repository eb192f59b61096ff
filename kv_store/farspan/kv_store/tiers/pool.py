"""A block pool with tiers below it."""

from collections.abc import Callable
from typing import Protocol

from farspan.kv_store.block_pool import DEVICE_TIER, BlockPool


class Holdings(Protocol):
    def tiers_of(self, block_hash: bytes) -> int:
        """The bits of the lower tiers that are thought to hold a block."""

    def take_changes(self) -> set[bytes]:
        """The blocks for which that may have changed since the last call."""


class TieredPool(BlockPool):
    """A block pool that reports evictions to the lower tiers.

    `on_reuse` gets each allocated page, before it is overwritten, and the hash of the block that this evicts.
    """

    def __init__(
        self, num_pages: int, below: Holdings, on_reuse: Callable[[int, bytes | None], None], stride: int = 1
    ) -> None:
        super().__init__(num_pages, stride)
        self._below = below
        self._on_reuse = on_reuse

    def allocate(self, block: int) -> int:
        victim = next(iter(self._free_like(block).evictable), None)
        victims_hash = None if victim is None else self._hash_of[victim]
        page = super().allocate(block)
        self._on_reuse(page, victims_hash if page == victim else None)
        return page

    def forget(self, page: int) -> None:
        """Record that a page's contents are not a valid block."""
        if (block_hash := self._hash_of.pop(page, None)) is None:
            return
        del self._page_of[block_hash]
        self._record_change(block_hash, 0)
        if page in (free := self._free_like(page)).evictable:
            del free.evictable[page]
            free.empty.append(page)

    def take_changes(self) -> dict[bytes, int]:
        changed = super().take_changes().keys() | self._below.take_changes()
        return {it: DEVICE_TIER * self.has(it) | self._below.tiers_of(it) for it in changed}
