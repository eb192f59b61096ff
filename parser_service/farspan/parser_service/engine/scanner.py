"""The one engine that walks over a model's output.

A *reader* is a generator that describes a grammar. It never sees the input: it yields a request (`scan`, `match`,
`look`), and is resumed with the marker that ended it. Between chunks the scanner keeps only the start of a marker, and
it passes over no character more than twice. So no reader can reread the output, or tell where it was cut into chunks.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from farspan.parser_service.engine.limits import MAX_HELD_CHARS

_Result = TypeVar("_Result")
Sink: TypeAlias = Callable[[str], object]
Request: TypeAlias = tuple[int, "Markers", Sink, int]  # operation, what ends it, where passed text goes, limit
Reader: TypeAlias = Generator[Request, str, _Result]

_SCAN, _MATCH, _BOUNDED_SCAN, _LOOK = range(4)


class EndOfOutput(Exception):
    """Raised in a reader whose request the output ends in. `partial` is the start of a marker, if it ends with one."""

    def __init__(self, partial: str) -> None:
        self.partial = partial


class Markers:
    """Strings that end a request; the longest wins. Those in `before` are reported but left for the next request."""

    def __init__(self, *consumed: str, before: Iterable[str] = ()) -> None:
        self.left = frozenset(before) - {""}
        self.whole = self.left | frozenset(consumed) - {""}
        self.prefixes = frozenset(marker[:size] for marker in self.whole for size in range(1, len(marker)))
        self.longest = max(map(len, self.whole), default=1)
        pattern = re.compile(self._pattern())
        self.search = pattern.search
        self.match = pattern.match

    def _pattern(self) -> str:
        return "|".join(_branches(self.whole)) or "(?!)"


class Boundary(Markers):
    """Ends a request before the first character of a regular expression's character class, and reports no marker."""

    def __init__(self, characters: str) -> None:
        self._characters = characters
        super().__init__()

    def _pattern(self) -> str:
        return f"(?={self._characters})"


def _branches(markers: frozenset[str]) -> list[str]:
    """The markers as a trie, which also matches any start of one at the end of the text."""
    branches = []
    for first in sorted({marker[0] for marker in markers if marker}):
        tails = frozenset(marker[1:] for marker in markers if marker.startswith(first))
        ways_on = [*_branches(tails), "" if "" in tails else r"\Z"]
        branches.append(f"{re.escape(first)}(?:{'|'.join(ways_on)})")
    return branches


NOTHING = Markers()
_NOT_BLANK = Boundary(r"\S")


def discard(text: str) -> None:
    """The sink for markup."""


SKIP_BLANK: Request = (_SCAN, _NOT_BLANK, discard, 0)


def scan(markers: Markers, sink: Sink) -> Request:
    """Sends text to `sink` as it arrives, up to the next marker."""
    return (_SCAN, markers, sink, 0)


def hold(markers: Markers, held: list[str], limit: int = MAX_HELD_CHARS) -> Request:
    """Appends text to `held` up to the next marker. Gives up, answering "", if none comes within `limit` characters."""
    return (_BOUNDED_SCAN, markers, held.append, limit)


def hold_blank(held: list[str]) -> Request:
    return hold(_NOT_BLANK, held)


def match(markers: Markers) -> Request:
    """Answers with the marker that comes next, or with "" if something else does."""
    return (_MATCH, markers, discard, 0)


def look(markers: Markers, seen: list[str]) -> Request:
    """As `hold`, but consumes nothing. Answers "" at the end of the output, and in text already looked at."""
    return (_LOOK, markers, seen.append, MAX_HELD_CHARS)


class Scanner:
    """Runs a reader over chunks of text. The reader goes on until it is sent `EndOfOutput`."""

    def __init__(self, reader: Reader[None]) -> None:
        self._reader = reader
        self._request = next(reader)
        self._partial = ""  # the start of a marker that the last chunk ended with
        self._passed = 0  # characters that the current bounded request has passed
        self._seen: list[str] = []  # the text of the current look
        self._looked_at = 0  # characters ahead of `_partial`'s start that an earlier look has covered

    def feed(self, text: str) -> None:
        operation, markers, sink, _ = self._request
        if operation == _SCAN and not self._partial and markers.search(text) is None:
            if text:
                sink(text)
        else:
            self._run(self._partial + text, False)

    def finish(self) -> None:
        self._run(self._partial, True)
        try:
            self._reader.throw(EndOfOutput(self._partial))
        except (EndOfOutput, StopIteration):
            return
        raise AssertionError("the reader went on after the end of the output")

    def _run(self, text: str, is_last: bool) -> None:
        request = self._request
        resume = self._reader.send
        position, end = 0, len(text)
        looked_to = self._looked_at
        while position < end or (is_last and request[0] == _LOOK):
            operation, markers, sink, limit = request
            if operation == _MATCH:
                found = markers.match(text, position)
                marker = found[0] if found else ""
            elif operation == _SCAN:
                found = markers.search(text, position)
                start = found.start() if found else end
                if start > position:
                    sink(text[position:start])
                    position = start
                if not found:
                    break
                marker = found[0]
            elif operation == _LOOK and position < looked_to:
                marker = ""
            else:
                last = position + limit - self._passed
                found = markers.search(text, position, last + markers.longest)
                start = found.start() if found else end
                marker = found[0] if found and start <= last else ""
                stop = start if start <= last else last
                if stop > position:
                    (self._seen.append if operation == _LOOK else sink)(text[position:stop])
                    self._passed += stop - position
                    position = stop
                if position == end and not (is_last and operation == _LOOK):
                    break

            if marker in markers.prefixes and position + len(marker) == end:
                if not is_last:
                    break
                marker = max(filter(marker.startswith, markers.whole), key=len, default="")
                if not marker and operation != _LOOK:
                    break

            if operation == _LOOK:
                seen = "".join(self._seen)
                self._seen.clear()
                sink(seen)
                if len(seen) > position:  # at most once a chunk: the look began in an earlier one
                    text, position = seen + text[position:], len(seen)
                    end = len(text)
                looked_to = max(looked_to, position)
                position -= len(seen)
            elif marker not in markers.left:
                position += len(marker)
            self._passed = 0
            request = resume(marker)
        self._request = request
        self._partial = text[position:]
        self._looked_at = looked_to - position
