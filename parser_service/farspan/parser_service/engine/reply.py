"""Gathers what readers write into events."""

import secrets

from farspan.parser_service.events import (
    ContentDelta,
    Event,
    ReasoningDelta,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)


class Reply:
    """The events of one reply. `write` adds to the open call's arguments, else to reasoning, else to content."""

    def __init__(self, in_reasoning: bool) -> None:
        self.in_reasoning = in_reasoning
        self._in_call = False
        self._index = -1
        self._events: list[Event] = []
        self._pieces: list[str] = []
        self.write = self._pieces.append

    def set_reasoning(self, in_reasoning: bool) -> None:
        self._flush()
        self.in_reasoning = in_reasoning

    def start_call(self, name: str) -> None:
        self.set_reasoning(False)
        self._in_call = True
        self._index += 1
        self._events.append(ToolCallStart(self._index, f"call_{secrets.token_hex(12)}", name))

    def end_call(self, complete: bool) -> None:
        """Ends the open call, if there is one."""
        if self._in_call:
            self._flush()
            self._in_call = False
            self._events.append(ToolCallEnd(self._index, complete))

    def take_events(self) -> list[Event]:
        pieces = self._pieces
        if self._in_call and not self._events and (text := "".join(pieces)):  # nearly every delta of a long call
            pieces.clear()
            return [ToolCallArguments(self._index, text)]
        if pieces:
            self._flush()
        events, self._events = self._events, []
        return events

    def _flush(self) -> None:
        text = "".join(self._pieces)
        self._pieces.clear()
        if not text:
            return
        if self._in_call:
            self._events.append(ToolCallArguments(self._index, text))
        else:
            self._events.append(ReasoningDelta(text) if self.in_reasoning else ContentDelta(text))
