"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence

from farspan.common import limits


def check_stops(stops: Sequence[str]) -> None:
    """Raises `ValueError` for too many, too long or empty stop strings, worded to follow the field's name."""
    if len(stops) > limits.STOP_STRINGS.maximum:
        raise limits.OverLimit(limits.STOP_STRINGS)
    if any(len(stop) > limits.STOP_CHARS.maximum for stop in stops):
        raise limits.OverLimit(limits.STOP_CHARS)
    if not all(stops):
        raise ValueError("strings must not be empty")


class StopMatcher:
    """Passes text through, holding back only an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(set(stops))
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str, armed: bool = True) -> str:
        """The text that is now safe to show. If `armed`, a stop string that ends in `piece` sets `matched`."""
        text = self._held + piece
        if armed and (found := self._earliest_match(text)):
            start, self.matched = found
            self._held = ""
            return text[:start]
        # A position that fails here leaves for good, so the scan is linear over the whole stream.
        safe = next((start for start in range(len(text)) if self._could_begin_stop(text, start)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _earliest_match(self, text: str) -> tuple[int, str] | None:
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        return min((found for found in starts if found[0] >= 0), default=None)

    def _could_begin_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_chars:
            return False
        ending = text[start:]
        index = bisect_left(self._stops, ending + "\0")  # the first stop after `ending` itself
        return index < len(self._stops) and self._stops[index].startswith(ending)
