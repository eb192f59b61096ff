"""Gathers what readers write into events."""

import secrets

from farspan.parser_service.engine.limits import MAX_HELD_CHARS
from farspan.parser_service.events import (
    ContentDelta,
    Event,
    ReasoningDelta,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)


class Reply:
    """The events of one reply. `write` adds to the open call's arguments, else to reasoning, else to content.

    Whitespace that starts the content or follows a call is held until text comes, since it may only lay out calls.
    """

    def __init__(self, in_reasoning: bool, has_calls: bool = True) -> None:
        self.in_reasoning = in_reasoning
        self.in_header = False  # all the text so far is reasoning, or headers of messages
        self._in_call = False
        self._index = -1
        self._events: list[Event] = []
        self._pieces: list[str] = []
        self.write = self._pieces.append
        self._holds_blank = has_calls
        self._has_content = False
        self._blank: list[str] = []
        self._blank_chars = 0

    def set_reasoning(self, in_reasoning: bool) -> None:
        self._flush()
        self.in_reasoning = in_reasoning

    def start_call(self, name: str) -> None:
        self.set_reasoning(False)
        if not self._has_content:
            self._take_blank()
        self._in_call = self._holds_blank = True
        self._index += 1
        self._events.append(ToolCallStart(self._index, f"call_{secrets.token_hex(12)}", name))

    def end_call(self, complete: bool) -> None:
        """Ends the open call, if there is one."""
        if self._in_call:
            self._flush()
            self._in_call = False
            self._events.append(ToolCallEnd(self._index, complete))

    def finish(self) -> None:
        """Ends the reply. An open call is incomplete, and held whitespace is content only if there was no call."""
        self.end_call(complete=False)
        self._flush()
        if self._blank and self._index < 0:
            self._events.append(ContentDelta(self._take_blank()))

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
        elif self.in_reasoning:
            self._events.append(ReasoningDelta(text))
        elif not self._holds_blank:
            self._events.append(ContentDelta(text))
        elif text.isspace() and self._blank_chars + len(text) <= MAX_HELD_CHARS:
            self._blank.append(text)
            self._blank_chars += len(text)
        else:
            self._holds_blank, self._has_content = False, True
            self._events.append(ContentDelta(self._take_blank() + text))

    def _take_blank(self) -> str:
        blank, self._blank, self._blank_chars = "".join(self._blank), [], 0
        return blank
