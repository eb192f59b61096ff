"""Reads the user's text and JSON files. Every failure is a `StartupError` that names the file, and the line if any."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farspan.common.errors import StartupError
from farspan.common.json_text import without_lone_surrogates

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined end to end keep their byte-order marks
_OTHER_FORMATS = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip"}


def bad_line(path: Path, line: int, cause: object) -> StartupError:
    return StartupError(f"{path}, line {line}: {cause}")


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with every kind of line end as a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        for magic, name in _OTHER_FORMATS.items():
            if data.startswith(magic):
                raise StartupError(f"{path} is a {name} file; only plain text and JSON are read") from None
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise bad_line(path, line, f"not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8") from None


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """The values of a JSON Lines file, or the items of a JSON array, each after the line on which it starts."""
    cursor = _Cursor(path, without_lone_surrogates(read_text(path)))
    while not cursor.is_at_end:
        if not cursor.take("["):
            yield cursor.line, cursor.value()
            continue
        while not cursor.take("]"):
            yield cursor.line, cursor.value()
            if not cursor.take(",") and not cursor.is_at("]"):
                cause = "the file ends inside its array" if cursor.is_at_end else "expected ',' or ']'"
                raise bad_line(path, cursor.line, f"not valid JSON: {cause}")


class _Cursor:
    """A place in a text, which never rests on white space."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text, self._offset, self.line = path, text, 0, 1
        self._decoder = json.JSONDecoder()
        self._move_to(0)

    @property
    def is_at_end(self) -> bool:
        return self._offset == len(self._text)

    def is_at(self, mark: str) -> bool:
        return self._text.startswith(mark, self._offset)

    def take(self, mark: str) -> bool:
        if found := self.is_at(mark):
            self._move_to(self._offset + len(mark))
        return found

    def value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" + (f" of line {error.lineno}" if error.lineno != self.line else "")
            cause = f"not valid JSON: {error.msg.removesuffix(' at')} at {place}"
            raise bad_line(self._path, self.line, cause) from None
        except (ValueError, RecursionError):
            raise bad_line(self._path, self.line, "a number is too long, or the nesting too deep") from None
        self._move_to(end)
        return value

    def _move_to(self, offset: int) -> None:
        space = _SPACE.match(self._text, offset)
        assert space
        self.line += self._text.count("\n", self._offset, space.end())
        self._offset = space.end()
