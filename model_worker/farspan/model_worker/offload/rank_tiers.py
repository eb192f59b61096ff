"""One rank's host buffers and files, and the threads that move its pages to and from them.

Only the step loop's thread touches the bookkeeping of the host tier and of the slots.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from pathlib import Path

from torch import Tensor

from farspan.kernels.platforms import Platform
from farspan.kernels.transfer import fence
from farspan.kv_store.tiers import disk as disk_tier
from farspan.kv_store.tiers.block_file import BlockFormat
from farspan.kv_store.tiers.disk import DiskTier
from farspan.kv_store.tiers.host import HostTier
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.layers.sharding import ALL_BLOCKS, BlockSplit
from farspan.model_worker.offload.pages import copy_in, copy_out, host_buffers, rows_of
from farspan.model_worker.offload.resident_pool import ResidentPool
from farspan.model_worker.offload.split_pages import SplitRows
from farspan.model_worker.offload.step_reader import StepReader

_RESTORES_AT_ONCE = 2
_MAX_QUEUED_TOUCHES = 64


@dataclass(slots=True)
class RestoreJob:
    hashes: Sequence[bytes]
    buffers: list[int | None]  # pinned, for the blocks that the host tier has
    pages: Sequence[int] = ()
    num_done: int = 0
    num_read: int = 0  # of those, from the disk
    read_s: float = 0.0
    copy_s: float = 0.0
    is_stopped: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)  # held while a page is written
    future: Future[None] | None = None


class RankTiers:
    """One rank's host and disk tiers. `sections` come from `sections_of`; with `slots`, pages hold only the first.

    Under context parallelism, `splits` has the blocks that each tensor holds.
    At most `max_writes` blocks wait for the disk. The constructor raises `OSError` if the folder cannot be used.
    """

    def __init__(
        self,
        config: WorkerConfig,
        platform: Platform,
        form: BlockFormat,
        sections: list[list[Tensor]],
        slots: ResidentPool | None,
        max_writes: int,
        host_bytes: int,
        splits: Sequence[BlockSplit] = (),
    ) -> None:
        self.form, self.slots = form, slots
        self._platform, self.device = platform, platform.device
        self.jobs: dict[int, RestoreJob] = {}
        self.progress = threading.Event()  # set whenever background work ends
        in_pages = sections[:1] if slots else sections
        self._num_sections = len(in_pages)
        rows = (rows_of(tensor) for section in in_pages for tensor in section)
        self._tensors = list(map(SplitRows, rows, splits or repeat(ALL_BLOCKS)))
        self._page_bytes = sum(self.form.section_bytes[: len(in_pages)])
        self._written_back: Counter[bytes] = Counter()
        self._kept: set[bytes] = set()  # those of them that are pinned in the host tier
        self.disk = None
        if config.kv_offload_dir is not None:
            self.disk = DiskTier(Path(config.kv_offload_dir), config.disk_tier_bytes, self.form, self._written_back)
        sizes = form.held_bytes
        num_retained = host_bytes // sum(sizes)
        num_each = max(num_retained, max_writes if self.disk else 0)
        self.host = HostTier(num_each * len(sizes), retains=num_retained > 0, stride=len(sizes))
        self._buffers = [
            it for row in host_buffers(num_each, sum(sizes), platform) for it in row.split_with_sizes(sizes)
        ]
        self._max_writes = max_writes
        self._writes: deque[tuple[Future[None], bytes]] = deque()
        self._chores: deque[Future[None]] = deque()
        self._writing_since = 0.0  # when the writer last left rest
        self._is_writer_hung = False
        self._step_reader = StepReader(self.disk, platform) if self.disk and slots else None
        self._writer = ThreadPoolExecutor(1, "kv-writer")
        self._readers = ThreadPoolExecutor(_RESTORES_AT_ONCE, "kv-reader")
        if slots:
            slots.source, slots.on_clear = self._fetch, self._release_block
        if self.disk:
            self._chores.append(self._queue(self.disk.survey))

    def submit(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> Future[None]:
        future = threads.submit(work)
        future.add_done_callback(lambda _: self.progress.set())
        return future

    def poll(self) -> tuple[int, bool, list[int]]:
        """The blocks that `store` can take, whether the writer has work, and the restores that have ended.

        A hung disk is treated as a full one: `store` takes blocks and does not write them, so nothing waits for it.
        """
        self._collect_writes()
        ended = [number for number, job in self.jobs.items() if job.future and job.future.done()]
        if self._check_for_hang():
            return self._max_writes, False, ended
        room = (
            min(self.host.num_unpinned, self._max_writes - len(self._writes)) if self.disk else self.host.num_unpinned
        )
        return room, bool(self._writes or self._chores), ended

    def _queue(self, work: Callable[[], None]) -> Future[None]:
        if not (self._writes or self._chores):
            self._writing_since = time.monotonic()
        return self.submit(self._writer, work)

    def _collect_writes(self) -> None:
        while self._writes and self._writes[0][0].done():
            future, block_hash = self._writes.popleft()
            future.result()
            self.host.unpin(block_hash)
        while self._chores and self._chores[0].done():
            self._chores.popleft().result()

    def _check_for_hang(self) -> bool:
        was_hung, self._is_writer_hung = self._is_writer_hung, False
        if self.disk and (self._writes or self._chores):
            waited_s = time.monotonic() - max(self._writing_since, self.disk.progressed_at)
            self._is_writer_hung = waited_s > disk_tier.HUNG_AFTER_S
            if self._is_writer_hung and not was_hung:
                self.disk.report_hang("cannot store a block")
        return self._is_writer_hung

    def store(self, pages: Sequence[int], hashes: Sequence[bytes], is_new: bool) -> None:
        """A block that there is no room for is dropped."""
        self._collect_writes()
        for page, block_hash in zip(pages, hashes, strict=True):
            buffer = self.host.pin(block_hash)
            if buffer is None and (buffer := self.host.add(block_hash, page)) is not None:
                rows = [tensor[page] for tensor in self._tensors]
                copy_out(rows + self.slots.rows(page) if self.slots else rows, self._buffers[buffer])
            self._mark_written_back(page, block_hash)
            if buffer is None:
                continue
            if self.disk and is_new and len(self._writes) < self._max_writes:
                write = partial(_write, self.disk, block_hash, self._buffers[buffer], fence(self.device))
                self._writes.append((self._queue(write), block_hash))
            else:
                self.host.unpin(block_hash)

    def touch(self, hashes: Sequence[bytes]) -> None:
        self.host.touch(hashes)
        if self.disk and len(self._chores) < _MAX_QUEUED_TOUCHES:
            self._chores.append(self._queue(partial(self.disk.touch, hashes)))

    def hold(self, number: int, hashes: Sequence[bytes]) -> None:
        """Open a restore. Finding its pages may evict blocks, which must not push its own out of the host tier."""
        self.jobs[number] = RestoreJob(hashes, [self.host.pin(block_hash) for block_hash in hashes])

    def start(self, number: int, pages: Sequence[int]) -> None:
        job = self.jobs[number]
        job.pages = pages
        if self.slots:
            for page in pages:
                self.slots.clear(page)
        job.future = self.submit(self._readers, partial(self._restore, job, fence(self.device)))

    def finish(self, number: int) -> int:
        job = self.jobs.pop(number)
        with job.lock:
            job.is_stopped = True
        if job.future and job.future.done():
            job.future.result()
        for page, block_hash in zip(job.pages[: job.num_done], job.hashes, strict=False):
            self._mark_written_back(page, block_hash)
        for block_hash, buffer in reversed(list(zip(job.hashes, job.buffers, strict=True))):
            if buffer is not None:
                self.host.unpin(block_hash)
        return job.num_done

    def take_lost(self) -> list[int]:
        """The pages that the last step missed and, if there are any, the others that are gone too."""
        slots = self.slots
        if slots is None or not slots.lost:
            return []
        lost, slots.lost = slots.lost, set()
        below = {
            page: block_hash
            for page, block_hash in slots.written_back.items()
            if not (slots.is_whole(page) or block_hash in self.host.buffer_of)
        }
        on_disk = self._step_reader.has(list(below.values())) if self._step_reader else [False] * len(below)
        lost.update(page for page, is_there in zip(below, on_disk, strict=True) if not is_there)
        for page in lost:
            slots.clear(page)
        return sorted(lost)

    def _mark_written_back(self, page: int, block_hash: bytes) -> None:
        """The last tier keeps the block for as long as the page needs it."""
        if self.slots:
            self.slots.mark_written_back(page, block_hash)
            self._written_back[block_hash] += 1
            if self.disk is None and block_hash not in self._kept and self.host.pin(block_hash) is not None:
                self._kept.add(block_hash)

    def _release_block(self, block_hash: bytes) -> None:
        self._written_back[block_hash] -= 1
        if self._written_back[block_hash] == 0:
            del self._written_back[block_hash]
            if block_hash in self._kept:
                self._kept.remove(block_hash)
                self.host.unpin(block_hash)

    def _restore(self, job: RestoreJob, wait_for_steps: Callable[[], None]) -> None:
        wait_for_steps()  # they may still be using the pages
        with self._platform.copy_stream():
            whole, sizes = self._platform.staging_buffer((self._page_bytes,)), self.form.held_bytes
            for page, block_hash, buffer in zip(job.pages, job.hashes, job.buffers, strict=True):
                began, staging = time.monotonic(), whole[: sizes[page % len(sizes)]]
                if buffer is None and not (
                    self.disk and self.disk.read(block_hash, staging.numpy(), self._num_sections)
                ):
                    return
                read = time.monotonic()
                with job.lock:
                    if job.is_stopped:
                        return
                    source = staging if buffer is None else self._buffers[buffer][: self._page_bytes]
                    copy_in(source, [tensor[page] for tensor in self._tensors])
                    fence(self.device)()
                    job.num_done += 1
                    job.num_read += buffer is None
                    job.read_s += read - began
                    job.copy_s += time.monotonic() - read

    def _fetch(self, layer: int, hashes: Sequence[bytes], targets: Sequence[int]) -> list[bool]:
        """The slots' `Source`. The step cannot go on without these, so it waits for them."""
        assert self.slots is not None
        keys, values, number = self.slots.keys, self.slots.values, 1 + layer
        size = self.form.section_bytes[number]
        start, found, absent = self._page_bytes + layer * size, [], []
        for place, block_hash in enumerate(hashes):
            buffer = self.host.buffer_of.get(block_hash)
            found.append(buffer is not None)
            if buffer is None:
                absent.append(place)
            else:
                copy_in(self._buffers[buffer][start : start + size], [keys[targets[place]], values[targets[place]]])
        if self._step_reader:
            rows = [(keys[targets[place]], values[targets[place]]) for place in absent]
            on_disk = self._step_reader.read(number, [hashes[place] for place in absent], rows)
            for place, is_found in zip(absent, on_disk, strict=True):
                found[place] = is_found
        return found


def _write(disk: DiskTier, block_hash: bytes, buffer: Tensor, wait_for_copy: Callable[[], None]) -> None:
    wait_for_copy()
    disk.write(block_hash, buffer.numpy())
