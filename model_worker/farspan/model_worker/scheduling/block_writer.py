"""Copies a pool's blocks to the tiers below it."""

from collections.abc import Iterable
from itertools import islice

from farspan.kv_store.tiers.pool import TieredPool
from farspan.model_worker.scheduling.lower_tiers import LowerTiers


class BlockWriter:
    """Writes a block to the disk once it is cached, and to the host tier then or when it is evicted."""

    def __init__(self, num_pages: int, tiers: LowerTiers, stride: int = 1) -> None:
        self.pool = TieredPool(num_pages, tiers, self._before_reuse, stride)
        self.tiers = tiers
        self.unstored: dict[int, bytes] = {}  # by page, oldest first: cached blocks that wait for room below

    @property
    def is_busy(self) -> bool:
        return bool(self.unstored) or self.tiers.is_busy

    def add(self, blocks: Iterable[int], pages: list[int], hashes: list[bytes]) -> None:
        """These blocks of a sequence have just been cached."""
        if self.tiers.has_disk or self.tiers.is_partly_resident:
            self.unstored.update((pages[block], hashes[block]) for block in blocks)
            self.store()

    def store(self) -> None:
        """Hand over as many waiting blocks as there is room for."""
        self.tiers.poll()
        if pages := list(islice(self.unstored, self.tiers.room)):
            self.tiers.store({page: self.unstored.pop(page) for page in pages}, is_new=True)

    def _before_reuse(self, page: int, evicted_hash: bytes | None) -> None:
        if page in self.unstored:
            self.tiers.store({page: self.unstored.pop(page)}, is_new=True)
        elif evicted_hash is not None and self.tiers.has_host and not self.tiers.is_partly_resident:
            self.tiers.store({page: evicted_hash}, is_new=False)
