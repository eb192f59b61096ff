"""The disk reads that a step waits for, with a deadline."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from torch import Tensor

from farspan.kernels.platforms import Platform
from farspan.kv_store.tiers import disk as disk_tier
from farspan.model_worker.offload.pages import copy_in

_BLOCKS_AT_ONCE = 32  # under one deadline


class StepReader:
    """Reads on a thread of its own. After a read that is overdue, every block counts as missing until it returns."""

    def __init__(self, disk: disk_tier.DiskTier, platform: Platform) -> None:
        self._disk, self._platform = disk, platform
        self._thread = ThreadPoolExecutor(1, "kv-step-reader")
        self._overdue: Future[list[bool]] | None = None

    def has(self, hashes: Sequence[bytes]) -> list[bool]:
        found = []
        for first in range(0, len(hashes), _BLOCKS_AT_ONCE):
            group = hashes[first : first + _BLOCKS_AT_ONCE]
            found += self._call(partial(self._find, group)) or [False] * len(group)
        return found

    def read(self, section: int, hashes: Sequence[bytes], rows: Sequence[Sequence[Tensor]]) -> list[bool]:
        """Fill each block's `rows` with one of its sections, and tell which were found.

        The bytes pass through a buffer, since an overdue read may still land once the rows hold another block.
        """
        found = []
        for first in range(0, len(hashes), _BLOCKS_AT_ONCE):
            group, targets = hashes[first : first + _BLOCKS_AT_ONCE], rows[first : first + _BLOCKS_AT_ONCE]
            buffer = self._platform.staging_buffer((len(group), self._disk.form.section_bytes[section]))
            reads = [(block_hash, [memory]) for block_hash, memory in zip(group, buffer.numpy(), strict=True)]
            if results := self._call(partial(self._disk.read_sections, section, reads)):
                copy_in(buffer.view(-1), [row for target in targets for row in target])
            found += results or [False] * len(group)
        return found

    def _find(self, hashes: Sequence[bytes]) -> list[bool]:
        return list(map(self._disk.has, hashes))

    def _call(self, work: Callable[[], list[bool]]) -> list[bool] | None:
        if self._overdue and not self._overdue.done():
            return None
        future = self._thread.submit(work)
        if wait([future], disk_tier.HUNG_AFTER_S).done:
            return future.result()
        self._overdue = future
        self._disk.report_hang("cannot read a block, which will be computed again")
        return None
