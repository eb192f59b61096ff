"""Gathers the values of one stream that have a check."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from farspan.parser_service.events import ContentDelta, Event, ToolCallArguments, ToolCallEnd, ToolCallStart
from farspan.protos.v1.parser_pb2 import OutputCheck


@dataclass(frozen=True, slots=True)
class Finished:
    """A call's arguments or the content, with its check."""

    check: OutputCheck
    text: str


class Collector:
    def __init__(self, checks: Mapping[str, OutputCheck], stop_token_ids: Iterable[int]) -> None:
        """`checks` are by tool."""
        self._checks = checks
        self._stop_ids = frozenset(stop_token_ids)
        self._open = self._checks.get("")  # the check of the text that is being written
        self._pieces: list[str] = []
        self._finished: list[Finished] = []
        self.last_token: int | None = None

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, ToolCallStart):
                self._open, self._pieces = self._checks.get(event.name), []
            elif self._open and isinstance(event, ContentDelta | ToolCallArguments):
                self._pieces.append(event.text)
            elif isinstance(event, ToolCallEnd):
                self._close(event.complete)

    def finish(self) -> None:
        """Ends the output. Content that `max_tokens` has cut off is not checked."""
        self._close(self.last_token in self._stop_ids)

    def take(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        return finished

    def _close(self, is_complete: bool) -> None:
        if self._open and is_complete:
            self._finished.append(Finished(self._open, "".join(self._pieces)))
        self._open, self._pieces = None, []
