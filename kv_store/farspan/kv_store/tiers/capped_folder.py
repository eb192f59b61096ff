"""A folder that is private to its user, and that several processes fill without passing a cap.

The file `usage` holds a running total, and is the lock. A writer claims its room before it writes, so the total is
never too low. It may be too high after a crash or a deletion, until it reaches the cap and the files are counted anew.
"""

import errno
import fcntl
import math
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FILL = 0.9  # of the cap: what a sweep leaves, so that sweeps are rare

_USAGE = "usage"
_PARTIAL = ".partial"
_ABANDONED_AFTER_S = 600
_LOCK_TIMEOUT_S = 10.0  # its holder may be a stopped process
_LOCK_RETRY_S = 0.001

_File = tuple[int, int, str]


class CappedFolder:
    """A size-capped folder. A sweep removes the oldest files, except those that `is_needed` names.

    It then gives `on_count` the paths that are left. Methods raise `OSError`.
    """

    def __init__(
        self, parent: Path, max_bytes: int, is_needed: Callable[[str], bool], on_count: Callable[[list[str]], None]
    ) -> None:
        self.root = parent.absolute() / f"farspan-kv-{os.geteuid()}"
        self.max_bytes = max_bytes
        self.used_bytes = 0  # when last seen
        self.progressed_at = -math.inf  # when it last got the lock, or dealt with a file in a sweep
        self._is_needed = is_needed
        self._on_count = on_count

    def prepare(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        status = self.root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it is a link, or belongs to another user", str(self.root))
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.root.chmod(0o700)

    def count(self) -> None:
        """Count the files, and sweep if they pass the cap."""
        with self._locked() as usage:
            self._record(usage, self._sweep(0, self.max_bytes))

    def write(self, path: str, pieces: Iterable[bytes | memoryview], size: int) -> None:
        """Write a file atomically. `path` lies two folders below the root."""
        partial = f"{path}.{secrets.token_hex(8)}{_PARTIAL}"
        try:
            with open(partial, "xb", opener=lambda name, flags: self._create(name, flags, size)) as file:
                file.writelines(pieces)
            with self._locked():  # or a count could miss the file under both of its names
                os.replace(partial, path)
        except OSError:
            with suppress(OSError):
                os.unlink(partial)
            raise

    def _create(self, path: str, flags: int, size: int) -> int:
        with self._locked() as usage:
            text = os.pread(usage, 32, 0).strip()
            used = int(text) if text.isdigit() else self.max_bytes
            if used + size > self.max_bytes:
                used = self._sweep(size, int(FILL * self.max_bytes))
            if used + size > self.max_bytes:
                raise OSError(errno.ENOSPC, "blocks that are in use fill --kv-offload-dir-size")
            self._record(usage, used + size)
            for folder in (Path(path).parents[1], Path(path).parent):
                folder.mkdir(0o700, exist_ok=True)
            descriptor = os.open(path, flags, 0o600)
            try:
                os.ftruncate(descriptor, size)  # so that a count finds its whole claim
            except OSError:
                os.close(descriptor)
                raise
            return descriptor

    def _record(self, usage: int, used_bytes: int) -> None:
        self.used_bytes = used_bytes
        os.pwrite(usage, b"%20d\n" % used_bytes, 0)

    def _sweep(self, wanted_bytes: int, limit_bytes: int) -> int:
        files = sorted(self._with_progress(_files(str(self.root))))
        used, kept, abandoned_ns = sum(size for _, size, _ in files), [], time.time_ns() - _ABANDONED_AFTER_S * 10**9
        for modified_ns, size, path in self._with_progress(files):
            if path.endswith(_PARTIAL):
                is_removed = modified_ns < abandoned_ns
            else:
                is_removed = used + wanted_bytes > limit_bytes and not self._is_needed(path)
            if is_removed:
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
            else:
                kept.append(path)
        self._on_count(kept)
        return used

    def _with_progress(self, files: Iterable[_File]) -> Iterator[_File]:
        for file in files:
            self.progressed_at = time.monotonic()
            yield file

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self.prepare()  # the folder may have been removed
        usage = os.open(self.root / _USAGE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            deadline = time.monotonic() + _LOCK_TIMEOUT_S
            while not _try_lock(usage):
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "another process holds the folder's lock")
                time.sleep(_LOCK_RETRY_S)
            self.progressed_at = time.monotonic()
            yield usage
        finally:
            os.close(usage)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _files(folder: str) -> Iterator[_File]:
    """The modification time, size and path of each file below `folder`. No link is followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    yield from _files(entry.path)
                elif entry.name != _USAGE:
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime_ns, status.st_size, entry.path
