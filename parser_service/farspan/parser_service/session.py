"""The streams of one Parse call, which take turns."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import grpc

from farspan.parser_service.dialects import DIALECTS, get_dialect
from farspan.parser_service.output_stream import CHARS_PER_TURN, OutputStream
from farspan.parser_service.stop_strings import stop_problem
from farspan.parser_service.stream_parser import StreamParser
from farspan.parser_service.token_stream import TokenStream
from farspan.protos.v1.common_pb2 import Tool
from farspan.protos.v1.parser_pb2 import ParseDelta, ParseRequest, ParseResponse, ParseStream
from farspan.rpc import request_context, tracing
from farspan.rpc.errors import failure, invalid
from farspan.rpc.request_context import RequestContext
from farspan.rpc.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MAX_STREAMS_PER_CALL = 65_536
_CHARS_PER_RESPONSE = 8 * CHARS_PER_TURN


def marker_ids(vocabulary: Vocabulary) -> dict[str, frozenset[int]]:
    """By dialect, the special tokens that it needs to see."""
    texts = {index: vocabulary.token_bytes[index].decode(errors="replace") for index in vocabulary.special_ids}
    return {
        name: frozenset(index for index, text in texts.items() if dialect.keeps_token(text))
        for name, dialect in DIALECTS.items()
    }


class ParseSession:
    def __init__(self, vocabulary: Vocabulary | None, markers: dict[str, frozenset[int]]) -> None:
        """With no vocabulary, it reads only text."""
        self._takes_tokens = vocabulary is not None
        self._vocabulary = vocabulary or Vocabulary([], frozenset())
        self._markers = markers
        self._streams: dict[int, OutputStream] = {}
        self._spans: dict[int, tracing.Span] = {}
        self._turns: dict[int, None] = {}  # the streams with work, next first
        self._refusals = ParseResponse()
        self.backlog_chars = 0

    @property
    def has_work(self) -> bool:
        return bool(self._turns or self._refusals.deltas)

    def is_over(self, max_backlog_chars: int) -> bool:
        """Whether so much waits to be parsed or sent that no more should be accepted."""
        return self.backlog_chars > max_backlog_chars or len(self._refusals.deltas) > MAX_STREAMS_PER_CALL

    def accept(self, request: ParseRequest) -> None:
        token_ids, counts = request.token_ids[:], request.token_counts[:]
        if len(counts) != len(request.stream_ids) or sum(counts) != len(token_ids):
            raise invalid("token_counts", "must have an entry for each of stream_ids, and add up to all of token_ids")
        for settings in request.open:
            self._open(settings)
        end = 0
        for stream_id, count in zip(request.stream_ids, counts, strict=True):
            end += count
            if self._takes_tokens:
                self._add(stream_id, token_ids[end - count : end])
            elif self._forget(stream_id):
                self._refuse(stream_id, "token_ids need a tokenizer: start the parser with a model, or send text")
        for piece in request.texts:
            self._add(piece.stream_id, piece.text)
        for stream_id in request.finish:
            if stream := self._streams.get(stream_id):
                stream.has_all_input = True
                self._turns[stream_id] = None
        for stream_id in request.cancel:
            self._forget(stream_id)

    def next_response(self) -> ParseResponse:
        """A turn for each stream with work, or for as many as a bounded amount of work allows."""
        response, self._refusals = self._refusals, ParseResponse()
        enough = self.backlog_chars - _CHARS_PER_RESPONSE
        for stream_id in list(self._turns):
            del self._turns[stream_id]
            stream, delta = self._streams[stream_id], response.deltas.add(stream_id=stream_id)
            self.backlog_chars -= stream.backlog_chars
            try:
                stream.take_turn(delta)
            except Exception:  # Ending the call would have the caller replay this very stream, and hold up the others.
                self._fail(delta)
            self.backlog_chars += stream.backlog_chars
            if delta.finished:
                self._forget(stream_id)
            elif stream.has_work:
                self._turns[stream_id] = None
            if self.backlog_chars <= enough:
                break
        return response

    def close(self) -> None:
        for stream_id in list(self._streams):
            self._forget(stream_id)

    def _fail(self, delta: ParseDelta) -> None:
        span = self._spans.get(delta.stream_id)
        with request_context.bound(RequestContext.checked("", span.traceparent if span else "")):
            logger.exception("parsing a stream failed")
        if span:
            span.fail("INTERNAL")
        reason = failure(grpc.StatusCode.INTERNAL, "internal error; the parser's log has the details")
        delta.CopyFrom(ParseDelta(stream_id=delta.stream_id, finished=True, failure=reason))

    def _open(self, settings: ParseStream) -> None:
        if settings.id in self._streams:
            raise invalid("open.id", f"{settings.id} is already open")
        if problem := stop_problem(settings.stop):
            return self._refuse(settings.id, f"stop {problem}")
        if len(self._streams) >= MAX_STREAMS_PER_CALL:
            reason = f"a call can carry {MAX_STREAMS_PER_CALL} streams"
            return self._refuse(settings.id, reason, grpc.StatusCode.RESOURCE_EXHAUSTED)
        parser, markers, parsing = None, frozenset[int](), settings.parsing
        if settings.HasField("parsing"):
            try:
                dialect, tools = get_dialect(parsing.dialect).name, openai_tools(parsing.tools)
                parser = StreamParser(dialect, tools, parsing.starts_in_reasoning, calls=not parsing.reasoning_only)
            except ValueError as error:
                return self._refuse(settings.id, str(error))
            markers = self._markers.get(dialect, markers)
        text = TokenStream(self._vocabulary, settings.stop, settings.min_tokens, settings.hidden_token_ids, markers)
        self._streams[settings.id] = OutputStream(text, parser, settings.num_replayed_tokens)
        if tracing.is_sampled(settings.traceparent):
            attributes: tracing.Attributes = {
                "farspan.dialect": parsing.dialect,
                "farspan.replayed_tokens": settings.num_replayed_tokens,
            }
            self._spans[settings.id] = tracing.start("parse", settings.traceparent, attributes)
        return None

    def _add(self, stream_id: int, piece: str | list[int]) -> None:
        if (stream := self._streams.get(stream_id)) and not stream.has_all_input:
            self.backlog_chars -= stream.backlog_chars
            stream.add(piece)
            self.backlog_chars += stream.backlog_chars
            self._turns[stream_id] = None

    def _forget(self, stream_id: int) -> bool:
        if (stream := self._streams.pop(stream_id, None)) is None:
            return False
        self._turns.pop(stream_id, None)
        if span := self._spans.pop(stream_id, None):
            span.set({"farspan.parsed_tokens": stream.num_tokens})
            span.end()
        self.backlog_chars -= stream.backlog_chars
        return True

    def _refuse(self, stream_id: int, reason: str, status: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        reason = reason.encode(errors="replace").decode()
        self._refusals.deltas.add(stream_id=stream_id, finished=True, failure=failure(status, reason))


def openai_tools(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    functions = []
    for tool in tools:
        try:
            parameters = json.loads(tool.parameters_json) if tool.parameters_json.strip() else None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"tool {tool.name[:200]!r} has parameters that are not JSON: {error}") from None
        functions.append({"type": "function", "function": {"name": tool.name, "parameters": parameters}})
    return functions
