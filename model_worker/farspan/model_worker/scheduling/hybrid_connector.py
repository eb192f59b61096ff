"""The KV connector of a hybrid model. It loads a prefix up to a resume point into the pools, where it is then a hit."""

from collections import Counter
from dataclasses import astuple, dataclass, field, replace

from farspan.kv_store.block_hash import BLOCK_SIZE
from farspan.kv_store.block_pool import BlockPool
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.kv_store.tiers.stats import TierStats
from farspan.model_worker.scheduling.block_writer import BlockWriter
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.lower_tiers import Lookup, LowerTiers, Restore
from farspan.model_worker.scheduling.sequence import Sequence


@dataclass(slots=True)
class _Load:
    """What one sequence wants of one pool. Without `tiers` its pages hold nothing, and are all there for the asking."""

    pool: BlockPool
    tiers: LowerTiers | None
    hashes: list[bytes]
    lookup: Lookup
    found: bytearray | None = None  # the tiers that hold each block
    held: list[int] = field(default_factory=list)
    filling: dict[int, bytes] = field(default_factory=dict)  # by page
    restore: Restore | None = None

    @staticmethod
    def locate(pool: BlockPool, tiers: LowerTiers | None, hashes: list[bytes]) -> "_Load":
        return _Load(pool, tiers, hashes, tiers.locate(hashes) if tiers else lambda: bytearray(b"\1" * len(hashes)))

    def is_located(self) -> bool:
        if self.found is None:
            self.found = self.lookup()
        return self.found is not None

    def has(self, block: int) -> bool:
        return bool(self.found and self.found[block]) or self.pool.has(self.hashes[block])

    def fits(self, blocks: range) -> bool:
        stride = self.pool.stride
        needed = Counter(block % stride for block in blocks if not self.pool.is_referenced(self.hashes[block]))
        return max(needed.values(), default=0) * stride <= self.pool.num_free

    def seconds(self, blocks: range) -> float:
        assert self.found is not None
        below = [self.found[block] for block in blocks if not self.pool.has(self.hashes[block])]
        return self.tiers.restore_seconds(below) if self.tiers else 0.0

    def start(self, blocks: range, recompute_s: float) -> None:
        pages = {block: self.pool.acquire(self.hashes[block]) for block in blocks}
        self.held = [page for page in pages.values() if page is not None]
        missing = {block: self.hashes[block] for block, page in pages.items() if page is None}
        if self.tiers and missing:
            self.restore = self.tiers.new_restore(list(missing.values()))
        self.filling = {self.pool.allocate(block): block_hash for block, block_hash in missing.items()}
        if self.tiers and self.restore:
            self.restore.start(list(self.filling), recompute_s)
            self.tiers.touch(list(missing.values()))

    def finish(self) -> None:
        num_filled = self.restore.finish() if self.restore else len(self.filling)
        for page, block_hash in list(self.filling.items())[:num_filled]:
            self.pool.cache_block(page, block_hash)
        self.pool.release([*self.held, *self.filling])


class HybridConnector(KVConnector):
    """Each pool has tiers of its own. `tiers` is None if no layer keeps every token."""

    def __init__(
        self,
        num_pages: int,
        tiers: LowerTiers | None,
        num_bounded_pages: int,
        bounded_tiers: LowerTiers,
        spec: BoundedSpec,
        budget: StepBudget,
        stride: int = 1,
    ) -> None:
        self._full, self._bounded = (
            tiers and BlockWriter(num_pages, tiers, stride),
            BlockWriter(num_bounded_pages, bounded_tiers),
        )
        self.writers = [writer for writer in (self._full, self._bounded) if writer]
        self.pool, self.bounded_pool = self._full.pool if self._full else BlockPool(num_pages), self._bounded.pool
        self._tiers, self._spec, self._budget = tiers, spec, budget
        self._locating: dict[Sequence, tuple[_Load, _Load]] = {}
        self._loading: dict[Sequence, tuple[_Load, _Load]] = {}
        self._done: set[Sequence] = set()

    @property
    def is_busy(self) -> bool:
        return any(writer.is_busy for writer in self.writers)

    def wait(self) -> None:
        self.writers[0].tiers.wait()

    def stats(self) -> TierStats:
        each = [writer.tiers.stats() for writer in self.writers]
        total = TierStats(*map(sum, zip(*map(astuple, each), strict=True)))
        return replace(total, disk_bytes=each[0].disk_bytes, used_disk_bytes=max(it.used_disk_bytes for it in each))

    def before_step(self) -> None:
        for writer in self.writers:
            writer.store()
        for sequence, loads in list(self._loading.items()):
            if all(load.restore is None or load.restore.is_over for load in loads):
                self._finish(sequence)

    def may_prefill(self, sequence: Sequence, num_running: int) -> bool:
        if sequence in self._done:
            return sequence not in self._loading
        if sequence not in self._locating:
            hashes = sequence.block_hashes[: sequence.num_reusable_blocks]
            self._locating[sequence] = (
                _Load.locate(self.pool, self._tiers, hashes),
                _Load.locate(self.bounded_pool, self._bounded.tiers, hashes),
            )
        if not all(load.is_located() for load in self._locating[sequence]):
            return False
        self._done.add(sequence)
        return not self._start(sequence, *self._locating.pop(sequence))

    def on_cached(self, sequence: Sequence, blocks: range) -> None:
        if blocks and self._full:
            self._full.add(blocks, sequence.pages, sequence.block_hashes)

    def on_bounded_cached(self, sequence: Sequence, blocks: list[int]) -> None:
        self._bounded.add(blocks, sequence.bounded_pages, sequence.block_hashes)

    def before_free(self, sequence: Sequence) -> None:
        self._locating.pop(sequence, None)
        self._done.discard(sequence)
        self._finish(sequence)

    def on_finish(self, sequence: Sequence) -> None:
        if self._tiers:
            self._tiers.touch(sequence.block_hashes)

    def _start(self, sequence: Sequence, full: _Load, bounded: _Load) -> bool:
        """Load up to the last resume point that is stored, unless computing is quicker."""
        start, num_blocks = sequence.num_cached_blocks, len(full.hashes)
        stop = next((block for block in range(start, num_blocks) if not full.has(block)), num_blocks)
        if stop > start and self._tiers:
            sequence.note_match(stop)
        if (needed := self._spec.last_resume_point(start, stop, bounded.has)) is None:
            return False
        blocks = range(start, needed.stop)
        count, rate = len(blocks) * BLOCK_SIZE, self._budget.cost_per_second
        cost = self._budget.cost(start * BLOCK_SIZE, count) + sequence.encoder_cost(count)
        if not (full.fits(blocks) and bounded.fits(needed)):
            return False
        if (full.seconds(blocks) + bounded.seconds(needed)) * rate > cost:
            return False
        full.start(blocks, cost / rate if rate else 0.0)
        bounded.start(needed, cost / rate if rate else 0.0)
        self._loading[sequence] = full, bounded
        return True

    def _finish(self, sequence: Sequence) -> None:
        for load in self._loading.pop(sequence, ()):
            load.finish()
