"""One stream of a Parse call: its unread input, its detokenizer and its parser."""

from collections import deque
from collections.abc import Iterable

from farspan.parser_service.events import (
    ContentDelta,
    Event,
    ReasoningDelta,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from farspan.parser_service.server.detokenizer import TokenStream
from farspan.parser_service.stream_parser import StreamParser
from farspan.protos.v1.parser_pb2 import ParseDelta

# What a stream reads in one turn.
CHARS_PER_TURN = 4096
CHARS_PER_TOKEN = 16  # what reading a token costs, in characters of text


class OutputStream:
    def __init__(self, text: TokenStream, parser: StreamParser | None, num_replayed_tokens: int = 0) -> None:
        """The first `num_replayed_tokens` only restore the state that an earlier stream had reached."""
        self._text = text
        self.parser = parser
        self._num_to_replay = num_replayed_tokens
        self._unread: deque[str | list[int]] = deque()
        self.backlog_chars = 0
        self.has_all_input = False

    @property
    def num_tokens(self) -> int:
        return self._text.num_tokens

    @property
    def has_work(self) -> bool:
        return bool(self._unread) or self.has_all_input

    def add(self, piece: str | list[int]) -> None:
        step = CHARS_PER_TURN if isinstance(piece, str) else CHARS_PER_TURN // CHARS_PER_TOKEN
        self._unread += (piece[start : start + step] for start in range(0, len(piece), step))
        self.backlog_chars += _cost(piece)

    def take_turn(self, delta: ParseDelta) -> None:
        events: list[Event] = []
        budget = CHARS_PER_TURN
        while self._unread and budget > 0 and self._text.matched_stop is None:
            piece = self._unread.popleft()
            budget -= _cost(piece)
            if isinstance(piece, str):
                events += self._parse(self._text.feed_text(piece))
                continue
            if self._num_to_replay:
                replayed, piece = piece[: self._num_to_replay], piece[self._num_to_replay :]
                self._num_to_replay -= len(replayed)
                self._read_tokens(replayed, [])
            if piece and self._text.matched_stop is None:
                num_read = self._text.num_tokens
                delta.num_reasoning_tokens += self._read_tokens(piece, events)
                delta.num_tokens += self._text.num_tokens - num_read
        self.backlog_chars -= CHARS_PER_TURN - budget
        if self._text.matched_stop is not None:
            delta.finished, delta.matched_stop = True, self._text.matched_stop
        elif self.has_all_input and not self._unread:
            delta.finished = True
            events += self._parse(self._text.finish())
        if delta.finished and self.parser:
            events += self.parser.finish()
        _write(events, delta)

    def _read_tokens(self, token_ids: list[int], events: list[Event]) -> int:
        """Parses tokens into `events`. Returns how many begin or end inside reasoning."""
        if self.parser is None:
            events.append(ContentDelta(self._text.feed(token_ids)))
            return 0
        count = 0
        for token in token_ids:
            was_reasoning = self.parser.in_reasoning
            events += self.parser.feed(self._text.feed((token,)))
            count += was_reasoning or self.parser.in_reasoning
            if self._text.matched_stop is not None:
                break
        return count

    def _parse(self, text: str) -> list[Event]:
        return self.parser.feed(text) if self.parser else [ContentDelta(text)]


def _cost(piece: str | list[int]) -> int:
    return len(piece) if isinstance(piece, str) else len(piece) * CHARS_PER_TOKEN


def _write(events: Iterable[Event], delta: ParseDelta) -> None:
    content, reasoning, calls = [], [], delta.tool_calls
    for event in events:
        if isinstance(event, ContentDelta):
            content.append(event.text)
        elif isinstance(event, ReasoningDelta):
            reasoning.append(event.text)
        elif isinstance(event, ToolCallStart):
            calls.add(index=event.index, id=event.id, name=event.name)
        else:
            call = calls[-1] if calls else calls.add(index=event.index)
            if isinstance(event, ToolCallArguments):
                call.arguments_json += event.text  # bounded by the turn
            elif isinstance(event, ToolCallEnd):
                call.complete = event.complete
    delta.content, delta.reasoning = "".join(content), "".join(reasoning)
