"""The file of a batch's results, which is also the record from which an interrupted run resumes.

A result's id is `farspan-MODEL-REQUEST`, with a digest of each, so the file itself says what it answers.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import orjson

from farspan.common.errors import StartupError
from farspan.services.offline.batch_input import BadLine, BatchRequest

_ID = re.compile(r"farspan-([0-9a-f]{8})-(\w+)")
_LINE_START = b'{"id":"farspan-'


class BatchOutput:
    """A context manager that locks the file, and keeps only its successful results. Raises `StartupError`.

    A file that has anything but results for `entries` from `model` is refused, and left as it is.
    """

    def __init__(self, path: Path, entries: Sequence[BatchRequest | BadLine], model: str) -> None:
        self._name, self._path, self._entries = path, path.resolve(), entries
        self._model = hashlib.sha256(os.fsencode(model)).hexdigest()[:8]
        self._offsets: dict[int, int] = {}  # of each result in the file, by its entry's index

    def __enter__(self) -> Self:
        with self._reporting_errors():
            if self._name.exists() and not self._name.is_file():
                raise StartupError(f"{self._name} is not a regular file, which the output must be")
            self._file: BinaryIO = self._path.open("a+b")
            try:
                self._lock()
                if not self._read_results():
                    self._rewrite()
            except BaseException:
                self._file.close()
                raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(OSError):  # a write that failed has been reported
            self._file.close()

    def has_result(self, index: int) -> bool:
        return index in self._offsets

    def add(self, index: int, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        entry = self._entries[index]
        digest = entry.digest if isinstance(entry, BatchRequest) else f"line{entry.line}"
        ids = {"id": f"farspan-{self._model}-{digest}", "custom_id": entry.custom_id}
        with self._reporting_errors():
            self._offsets[index] = self._file.seek(0, os.SEEK_END)
            self._file.write(orjson.dumps(ids | {"response": response, "error": error}) + b"\n")
            self._file.flush()

    def finish(self) -> None:
        """Puts the results in the input's order, and on the disk."""
        offsets = [self._offsets[index] for index in sorted(self._offsets)]
        with self._reporting_errors():
            if offsets != sorted(offsets):
                self._rewrite()
            os.fsync(self._file.fileno())

    def _lock(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):  # or another run has replaced it
                return
        raise StartupError(f"another run is writing {self._name}")

    def _read_results(self) -> bool:
        """Finds the successful results, and returns whether the file has nothing else."""
        indices = {it.digest: index for index, it in enumerate(self._entries) if isinstance(it, BatchRequest)}
        is_clean, end = True, self._file.seek(0)
        for line, data in enumerate(self._file, 1):
            offset, end = end, end + len(data)
            index = self._answered_by(line, data, indices)
            is_clean &= index is not None and index not in self._offsets and data.endswith(b"\n")
            if index is not None:
                self._offsets.setdefault(index, offset)
        return is_clean

    def _answered_by(self, line: int, data: bytes, indices: dict[str, int]) -> int | None:
        """The index of the entry that a line answers. None for a failure, a blank line or one that was cut off."""
        try:
            result = json.loads(data)
        except (ValueError, RecursionError):
            start = data.rstrip(b"\0")[: len(_LINE_START)]  # a power cut can leave zeros
            if not data.strip() or (not data.endswith(b"\n") and _LINE_START.startswith(start)):
                return None
            result = None
        if not isinstance(result, dict) or not (found := _ID.fullmatch(str(result.get("id")))):
            raise self._foreign(line, "is not a result of run-batch")
        if result.get("error"):
            return None
        if found[1] != self._model:
            raise self._foreign(line, "is a result from another model")
        if found[2] not in indices:
            raise self._foreign(
                line, f"answers a request that the input lacks or has changed ({result.get('custom_id')!r})"
            )
        return indices[found[2]]

    def _foreign(self, line: int, problem: str) -> StartupError:
        return StartupError(f"{self._name}, line {line}, {problem}. Remove it, or name another output file")

    def _rewrite(self) -> None:
        """Replaces the file, atomically, with one that has the known results in the input's order."""
        draft_path = self._path.with_name(f".{self._path.name}.tmp")
        draft_path.unlink(missing_ok=True)
        draft, offsets = draft_path.open("x+b"), {}
        try:
            fcntl.flock(draft, fcntl.LOCK_EX)
            shutil.copymode(self._path, draft_path)
            for index in sorted(self._offsets):
                self._file.seek(self._offsets[index])
                offsets[index] = draft.tell()
                draft.write(self._file.readline().rstrip() + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            draft_path.replace(self._path)
        except BaseException:
            draft_path.unlink(missing_ok=True)
            draft.close()
            raise
        self._file.close()
        self._file, self._offsets = draft, offsets

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"cannot write {self._name}: {error.strerror}") from None
