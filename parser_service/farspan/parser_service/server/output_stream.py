"""One stream of a Parse call: its unread input, its detokenizer and its parser."""

from collections import deque

from farspan.parser_service.checks.collector import Collector
from farspan.parser_service.engine.dialects import get_dialect
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.events import (
    ContentDelta,
    Event,
    ReasoningDelta,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from farspan.parser_service.server.detokenizer import TokenStream
from farspan.parser_service.server.lead import Lead
from farspan.parser_service.stream_parser import StreamParser
from farspan.protos.v1.parser_pb2 import ParseDelta, ParseSettings

# What a stream reads in one turn.
CHARS_PER_TURN = 4096
CHARS_PER_TOKEN = 16  # what reading a token costs, in characters of text


class OutputStream:
    def __init__(self, text: TokenStream, num_replayed_tokens: int = 0, collector: Collector | None = None) -> None:
        """The first `num_replayed_tokens` only restore the state that an earlier stream had reached."""
        self._text = text
        self.collector = collector
        self._parser: StreamParser | None = None
        self._lead: Lead | None = None
        self._num_marker_chars = 0  # of the think marker that starts the output, which the parser has yet to read
        self._stops_apply = False  # the answer has begun
        self._num_content_chars = 0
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

    def parse_with(self, settings: ParseSettings, tools: Toolbox) -> None:
        """Sets how the output is parsed, before the first turn. Without this, it is all content."""
        self._parser = StreamParser(
            settings.dialect,
            tools,
            settings.starts_in_reasoning,
            calls=not settings.reasoning_only,
            starts_in_content=settings.starts_in_content,
            verbatim_content=settings.verbatim_content,
        )
        dialect = get_dialect(settings.dialect)
        start_is_known = settings.starts_in_reasoning or settings.starts_in_content or not dialect.think_opener
        if self._text.has_stops and not (start_is_known or self._parser.in_header):
            self._lead = Lead(dialect, self._text.for_lookahead())

    def add(self, piece: str | list[int]) -> None:
        step = CHARS_PER_TURN if isinstance(piece, str) else CHARS_PER_TURN // CHARS_PER_TOKEN
        self._unread += (piece[start : start + step] for start in range(0, len(piece), step))
        self.backlog_chars += _cost(piece)
        if self.collector and piece and isinstance(piece, list):
            self.collector.last_token = piece[-1]

    def take_turn(self, delta: ParseDelta) -> None:
        if self._lead and not self._settle(self._lead):
            # These tokens give no events, so they are counted now and replayed later.
            delta.num_tokens = max(0, self._lead.num_sure_tokens - self._num_to_replay)
            self._num_to_replay += delta.num_tokens
            return
        events: list[Event] = []
        budget = CHARS_PER_TURN
        while self._unread and budget > 0 and self._text.matched_stop is None:
            piece = self._unread.popleft()
            budget -= _cost(piece)
            if isinstance(piece, str):
                rest = self._pass_reasoning(piece, events)
                events += self._parse(self._text.feed_text(rest))
                continue
            if self._num_to_replay:
                replayed, piece = piece[: self._num_to_replay], piece[self._num_to_replay :]
                self._num_to_replay -= len(replayed)
                reported: list[Event] = []
                self._read_tokens(replayed, reported)
                self._write(reported, ParseDelta())
                if self.collector:
                    self.collector.take()  # a call that was reported has passed its check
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
        if delta.finished and self._parser:
            events += self._parser.finish()
        self._write(events, delta)
        if self.collector and delta.finished and not delta.matched_stop:
            self.collector.finish()

    def _settle(self, lead: Lead) -> bool:
        """Shows the lead the unread input. Once it is settled, that input is unread again, and this returns true."""
        is_settled = False
        while self._unread and not is_settled:
            self.backlog_chars -= _cost(self._unread[0])
            is_settled = lead.add(self._unread.popleft())
        if not (is_settled or self.has_all_input):
            return False
        self._unread.extendleft(reversed(lead.pieces))
        self.backlog_chars += sum(map(_cost, lead.pieces))
        self._lead, self._num_marker_chars = None, lead.num_marker_chars
        return True

    def _read_tokens(self, token_ids: list[int], events: list[Event]) -> int:
        """Parses tokens into `events`. Returns how many begin or end inside reasoning."""
        if self._parser is None:
            events.append(ContentDelta(self._text.feed(token_ids)))
            return 0
        count = 0
        for token in token_ids:
            was_reasoning = self._parser.in_reasoning
            text = self._pass_reasoning(self._text.decode(token), events)
            events += self._parser.feed(self._text.watch(text))
            count += was_reasoning or self._parser.in_reasoning
            if self._text.matched_stop is not None:
                break
        return count

    def _pass_reasoning(self, text: str, events: list[Event]) -> str:
        """Parses the part of `text` that is reasoning into `events`, and returns the rest, where stop strings apply."""
        if self._parser is None or self._stops_apply or not self._text.has_stops:
            return text
        for index, char in enumerate(text):  # one at a time, to find exactly where the reasoning ends
            if self._num_marker_chars:
                self._num_marker_chars -= 1
            elif not (self._parser.in_reasoning or self._parser.in_header):
                self._stops_apply = True
                return text[index:]
            events += self._parser.feed(char)
        return ""

    def _parse(self, text: str) -> list[Event]:
        return self._parser.feed(text) if self._parser else [ContentDelta(text)]

    def _write(self, events: list[Event], delta: ParseDelta) -> None:
        if self.collector:
            self.collector.add(events)
        content, reasoning, calls = [], [], delta.tool_calls
        for event in events:
            if isinstance(event, ContentDelta):
                content.append(event.text)
                self._num_content_chars += len(event.text)
            elif isinstance(event, ReasoningDelta):
                reasoning.append(event.text)
            elif isinstance(event, ToolCallStart):
                calls.add(index=event.index, id=event.id, name=event.name, content_offset=self._num_content_chars)
            else:
                call = calls[-1] if calls else calls.add(index=event.index)
                if isinstance(event, ToolCallArguments):
                    call.arguments_json += event.text  # bounded by the turn
                elif isinstance(event, ToolCallEnd):
                    call.complete = event.complete
        delta.content, delta.reasoning = "".join(content), "".join(reasoning)


def _cost(piece: str | list[int]) -> int:
    return len(piece) if isinstance(piece, str) else len(piece) * CHARS_PER_TOKEN
