"""The leader's view of every rank's tiers. Each rank holds its own pages, and repeats the leader's calls.

The leader's blocks stand for the others'. Where a follower lacks a block, the restore stops there on every rank.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

from farspan.kernels.specs import PAGE_SIZE
from farspan.kv_store.tiers import disk as disk_tier
from farspan.kv_store.tiers.stats import DISK_TIER, HOST_TIER, TierStats
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.memory import format_bytes
from farspan.model_worker.offload.rank_tiers import RankTiers, RestoreJob
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.scheduling.lower_tiers import CacheGroup, Lookup, TransferRate

logger = logging.getLogger(__name__)

_SHORT_WAIT_S = 0.002
_MIN_RESTORE_TIMEOUT_S = 10.0
_UNTIMED_BLOCK_S = 1.0  # stands for the time to compute a block until a prefill has been timed


class TierCoordinator:
    """The connector's `LowerTiers` for one group of layers, over a worker whose tiers are open."""

    def __init__(self, config: WorkerConfig, worker: RankWorker, group: CacheGroup = "full") -> None:
        self.worker, self.group, self.own = worker, group, worker.tiers[group]
        self.is_partly_resident = config.kv_resident_share < 1
        self.has_host = self.own.host.retains
        self.has_disk = config.kv_offload_dir is not None
        self.room = 0
        self.is_busy = self.has_disk
        self.read_rate, self.copy_rate = TransferRate(), TransferRate()
        self.ended: set[int] = set()  # restores
        self._is_stale = True  # whether a poll could tell anything new
        self._numbers = count()
        self._finder = ThreadPoolExecutor(1, "kv-finder")
        self._lookup_deadline = math.inf  # of the lookup that the finder is in
        self._num_from_host = self._num_from_disk = 0
        _log_tiers(self.own, group)

    @property
    def last_disk_error(self) -> str:
        return self.own.disk.last_error if self.own.disk else ""

    def poll(self) -> None:
        if self._is_stale or self.own.jobs:
            self.own.progress.clear()
            rooms, writing, ended = zip(*self.worker.poll_tiers(self.group), strict=True)
            self.room, self.ended = min(rooms), set.intersection(*map(set, ended))
            self.is_busy = any(writing)
            self._is_stale = self.is_busy or self.room == 0

    def wait(self) -> None:
        self.own.progress.wait(_SHORT_WAIT_S)
        self.own.progress.clear()

    def store(self, blocks: Mapping[int, bytes], is_new: bool) -> None:
        self.worker.store_blocks(self.group, list(blocks), list(blocks.values()), is_new)
        self.room = max(0, self.room - len(blocks))
        self._is_stale, self.is_busy = True, self.has_disk

    def touch(self, hashes: Sequence[bytes]) -> None:
        if hashes:
            self.worker.touch_blocks(self.group, hashes)
            self._is_stale, self.is_busy = True, self.has_disk

    def locate(self, hashes: Sequence[bytes]) -> Lookup:
        in_host, disk = self.own.host.buffer_of, self.own.disk
        tiers = bytearray(HOST_TIER * (block_hash in in_host) for block_hash in hashes)
        if disk is None or all(tiers) or time.monotonic() > self._lookup_deadline:
            return lambda: tiers
        deadline = time.monotonic() + disk_tier.HUNG_AFTER_S

        def look() -> None:
            self._lookup_deadline = deadline
            for place, block_hash in enumerate(hashes):
                if time.monotonic() < deadline and not tiers[place] and disk.has(block_hash):
                    tiers[place] = DISK_TIER
            self._lookup_deadline = math.inf

        future = self.own.submit(self._finder, look)
        wait([future], _SHORT_WAIT_S)  # which most take, and then need not sit out a step
        return lambda: tiers.copy() if future.done() or time.monotonic() > deadline else None

    def restore_seconds(self, tiers: Sequence[int]) -> float:
        return len(tiers) * self.copy_rate.estimate() + tiers.count(DISK_TIER) * self.read_rate.estimate()

    def new_restore(self, hashes: Sequence[bytes]) -> "_Restore":
        self.worker.prepare_restore(self.group, number := next(self._numbers), hashes)
        self._is_stale = True
        return _Restore(self, number, self._account)

    def take_fetch_seconds(self) -> float:
        if (slots := self.own.slots) is None:
            return 0.0
        seconds, slots.fetch_seconds = slots.fetch_seconds, 0.0
        return seconds

    def tiers_of(self, block_hash: bytes) -> int:
        host, disk = self.own.host, self.own.disk
        in_host, on_disk = host.retains and block_hash in host.buffer_of, disk is not None and disk.is_known(block_hash)
        return HOST_TIER * in_host | DISK_TIER * on_disk

    def take_changes(self) -> set[bytes]:
        return self.own.host.take_changes() | (self.own.disk.take_changes() if self.own.disk else set())

    def stats(self) -> TierStats:
        host, disk, slots = self.own.host, self.own.disk, self.own.slots
        return TierStats(
            num_host_blocks=host.num_buffers if host.retains else 0,
            num_used_host_blocks=len(host.buffer_of) if host.retains else 0,
            disk_bytes=disk.folder.max_bytes if disk else 0,
            used_disk_bytes=disk.folder.used_bytes if disk else 0,
            num_restored_from_host=self._num_from_host,
            num_restored_from_disk=self._num_from_disk,
            num_written_to_disk=disk.num_written if disk else 0,
            num_disk_errors=disk.num_errors if disk else 0,
            num_resident_hits=slots.num_hits if slots else 0,
            num_resident_misses=slots.num_misses if slots else 0,
        )

    def _account(self, job: RestoreJob, overrun_s: float) -> None:
        self._is_stale = True
        self._num_from_disk += job.num_read
        self._num_from_host += job.num_done - job.num_read
        self.copy_rate.record(job.copy_s, job.num_done)
        if overrun_s:  # the read that it was stuck in counts too
            self.read_rate.record(overrun_s, job.num_read + 1)
        else:
            self.read_rate.record(job.read_s, job.num_read)


class _Restore:
    """A restore on every rank, which is given up once it has taken as long as computing would have."""

    def __init__(self, tiers: TierCoordinator, number: int, account: Callable[[RestoreJob, float], None]) -> None:
        self._tiers = tiers
        self._number = number
        self._account = account
        self._began = self._deadline = math.inf

    @property
    def is_over(self) -> bool:
        return self._number in self._tiers.ended or time.monotonic() > self._deadline

    def start(self, pages: Sequence[int], recompute_s: float) -> None:
        self._began = time.monotonic()
        self._deadline = self._began + max(recompute_s or _UNTIMED_BLOCK_S * len(pages), _MIN_RESTORE_TIMEOUT_S)
        self._tiers.worker.start_restore(self._tiers.group, self._number, pages)

    def finish(self) -> int:
        job, now = self._tiers.own.jobs[self._number], time.monotonic()
        num_done = self._tiers.worker.finish_restore(self._tiers.group, self._number)
        is_overdue = now > self._deadline and self._number not in self._tiers.ended
        self._account(job, now - self._began if is_overdue else 0.0)
        return num_done


def _log_tiers(tiers: RankTiers, group: CacheGroup) -> None:
    if tiers.slots is not None:
        size = format_bytes(tiers.slots.capacity * tiers.form.section_bytes[1])
        logger.info("The device holds %s of the sparse layers' keys and values", size)
    if tiers.host.retains:
        size = format_bytes(tiers.host.num_buffers // tiers.host.stride * sum(tiers.form.held_bytes))
        count = tiers.host.num_buffers
        held = f"{count * PAGE_SIZE:,} tokens" if group == "full" else f"{count:,} pages of windows or states"
        logger.info("The host tier holds %s (%s)", held, size)
    if tiers.disk is not None and group == "full":
        folder = tiers.disk.folder
        logger.info("The disk tier is %s, and holds up to %s", folder.root, format_bytes(folder.max_bytes))
