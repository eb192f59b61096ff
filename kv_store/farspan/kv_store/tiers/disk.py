"""The disk tier: one file for each block. Any error counts as a cache miss, and is logged at a limited rate."""

import errno
import logging
import math
import os
import threading
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from farspan.kv_store.block_hash import HASH_BYTES
from farspan.kv_store.tiers.block_file import VERSION, BlockFormat, Bytes
from farspan.kv_store.tiers.capped_folder import CappedFolder

logger = logging.getLogger(__name__)

Read = tuple[bytes, Sequence[Bytes]]
"""A block's hash, and the memory that one of its sections is to fill."""

HUNG_AFTER_S = 5.0  # without an answer, after which callers stop waiting for the disk

_LOG_EVERY_S = 60.0
_OPEN_AT_ONCE = 32
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # they say nothing about the file


class DiskTier:
    """Blocks as files, by hash. Methods block and are thread-safe. Only the constructor raises `OSError`.

    This worker's sweeps spare the blocks in `needed`.
    """

    def __init__(self, parent: Path, max_bytes: int, form: BlockFormat, needed: Container[bytes] = ()) -> None:
        self.form = form
        self.num_written = self.num_errors = 0
        self.last_error = ""  # its cause, with no path
        self.folder = CappedFolder(parent, max_bytes, lambda path: self._hash_at(path) in needed, self._recount)
        self.folder.prepare()
        self._prefix = f"{self.folder.root}/v{VERSION}-{form.layout.hex()[:32]}/"
        self._user = os.geteuid()
        self._lock = threading.Lock()
        self._known: set[bytes] = set()
        self._changed: set[bytes] | None = None
        self._logged_at = self._answered_at = -math.inf

    @property
    def progressed_at(self) -> float:
        """When a write, a touch or a sweep last got further, in `time.monotonic()`."""
        return max(self._answered_at, self.folder.progressed_at)

    def report_hang(self, what: str) -> None:
        self._report(what, TimeoutError(errno.ETIMEDOUT, f"the disk has not answered for {HUNG_AFTER_S:g} s"))

    def path(self, block_hash: bytes) -> str:
        name = block_hash.hex()
        return f"{self._prefix}{name[:2]}/{name}"

    def files(self) -> list[Path]:
        """The files of this format's blocks. Each is named by its block's hash."""
        return [path for path in Path(self._prefix).glob("*/*") if self._hash_at(str(path))]

    def is_known(self, block_hash: bytes) -> bool:
        """Whether the block was there when last seen. This does not wait."""
        return block_hash in self._known

    def take_changes(self) -> set[bytes]:
        """The blocks for which `is_known` has changed since the last call. The first call gives all that are known."""
        with self._lock:
            changed, self._changed = set(self._known) if self._changed is None else self._changed, set()
        return changed

    def survey(self) -> None:
        """List the folder, to learn which blocks it holds."""
        try:
            self.folder.count()
        except OSError as error:
            self._report("cannot list its folder", error)

    def has(self, block_hash: bytes) -> bool:
        """Whether the block has a file of the right size, whichever worker wrote it."""
        try:
            is_there = self._is_plausible(os.lstat(self.path(block_hash)))
        except OSError:
            is_there = False
        self._record_change(block_hash, is_there)
        return is_there

    def write(self, block_hash: bytes, block: Bytes) -> None:
        if self.has(block_hash):
            self._answered_at = time.monotonic()
        else:
            try:
                pieces = self.form.encode(block_hash, block)
                self.folder.write(self.path(block_hash), pieces, self.form.file_size(len(block)))
            except OSError as error:
                self._report("cannot store a block", error)
                return
            self.num_written += 1
            self._record_change(block_hash, True)
        if len(self._known) * self.form.file_bytes > 2 * self.folder.max_bytes:
            self.survey()  # other workers have done the sweeping

    def touch(self, hashes: Iterable[bytes]) -> None:
        """Mark a sequence's blocks as used. Its tail counts as older, since a prefix is of use to more prompts."""
        now_ns = time.time_ns()
        for place, block_hash in enumerate(hashes):
            with suppress(OSError):
                os.utime(self.path(block_hash), ns=(now_ns, now_ns - 1000 * place))
            self._answered_at = time.monotonic()

    def read(self, block_hash: bytes, block: Bytes, num_sections: int) -> bool:
        """Fill the leading sections of `block`."""
        offset, length = self.form.span(num_sections - 1)
        if (descriptor := self._open(block_hash, 0, offset + length)) is None:
            return False
        try:
            sections = ((number, [self.form.section(block, number)]) for number in range(num_sections))
            return all(self._read(descriptor, block_hash, *section) for section in sections)
        finally:
            os.close(descriptor)

    def read_sections(self, number: int, reads: Sequence[Read]) -> list[bool]:
        """Read one section of many blocks. Several reads are announced ahead, so that the disk overlaps them."""
        results, span = [], self.form.span(number)
        for first in range(0, len(reads), _OPEN_AT_ONCE):
            group = reads[first : first + _OPEN_AT_ONCE]
            descriptors = [self._open(block_hash, *span) for block_hash, _ in group]
            for descriptor, (block_hash, targets) in zip(descriptors, group, strict=True):
                results.append(descriptor is not None and self._read(descriptor, block_hash, number, targets))
                if descriptor is not None:
                    os.close(descriptor)
        return results

    def _open(self, block_hash: bytes, offset: int, length: int) -> int | None:
        descriptor = None
        try:
            descriptor = os.open(self.path(block_hash), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            if self._is_plausible(os.fstat(descriptor)):
                os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
                return descriptor
            self._discard(block_hash, OSError(errno.EINVAL, "it has the wrong size or owner"))
        except FileNotFoundError:
            self._record_change(block_hash, False)
        except OSError as error:
            self._discard(block_hash, error)
        if descriptor is not None:
            os.close(descriptor)
        return None

    def _read(self, descriptor: int, block_hash: bytes, number: int, targets: Sequence[Bytes]) -> bool:
        try:
            if self.form.read_section(descriptor, block_hash, number, targets):
                return True
            self._discard(block_hash, OSError(errno.EBADMSG, "it is damaged, or is not the block that its name says"))
        except OSError as error:
            self._discard(block_hash, error)
        return False

    def _is_plausible(self, status: os.stat_result) -> bool:
        return status.st_size in map(self.form.file_size, self.form.held_bytes) and status.st_uid == self._user

    def _discard(self, block_hash: bytes, error: OSError) -> None:
        """Remove an unreadable block's file, so that it can be written again."""
        self._report("cannot read a block, which will be computed again", error)
        self._record_change(block_hash, False)
        if error.errno not in _TRANSIENT_ERRORS:
            with suppress(OSError):
                os.unlink(self.path(block_hash))

    def _report(self, what: str, error: OSError) -> None:
        with self._lock:
            self.num_errors += 1
            self.last_error = reason = error.strerror or str(error)
            if (now := time.monotonic()) < self._logged_at + _LOG_EVERY_S:
                return
            self._logged_at = now
        logger.warning("The disk tier in %s %s: %s (error %d)", self.folder.root, what, reason, self.num_errors)

    def _record_change(self, block_hash: bytes, is_there: bool) -> None:
        if is_there != (block_hash in self._known):
            with self._lock:
                (self._known.add if is_there else self._known.discard)(block_hash)
                if self._changed is not None:
                    self._changed.add(block_hash)

    def _recount(self, paths: list[str]) -> None:
        found = {block_hash for path in paths if (block_hash := self._hash_at(path))}
        with self._lock:
            if self._changed is not None:
                self._changed |= found ^ self._known
            self._known = found

    def _hash_at(self, path: str) -> bytes:
        """The hash of the block at `path`, or empty for a file that is not one of this layout's blocks."""
        with suppress(ValueError):
            if self.path(block_hash := bytes.fromhex(path[-2 * HASH_BYTES :])) == path:
                return block_hash
        return b""
