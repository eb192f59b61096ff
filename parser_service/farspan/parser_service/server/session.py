"""The streams of one Parse call, served round-robin."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache

import grpc

from farspan import tracing
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common import limits, request_context
from farspan.common.request_context import RequestContext
from farspan.parser_service.checks.checker import shared_checker
from farspan.parser_service.checks.collector import Collector, Finished
from farspan.parser_service.engine.dialects import get_dialect
from farspan.parser_service.engine.schema import Toolbox
from farspan.parser_service.server.detokenizer import TokenStream
from farspan.parser_service.server.output_stream import CHARS_PER_TURN, OutputStream
from farspan.parser_service.server.stop_strings import check_stops
from farspan.parser_service.server.toolboxes import Toolboxes
from farspan.protos.v1.common_pb2 import Failure
from farspan.protos.v1.parser_pb2 import ParseDelta, ParseFork, ParseRequest, ParseResponse, ParseSettings, ParseStream
from farspan.rpc.errors import RequestError, failure, invalid, refusal, too_large

logger = logging.getLogger(__name__)

_CHARS_PER_RESPONSE = 8 * CHARS_PER_TURN


def marker_ids(vocabulary: Vocabulary) -> Callable[[str], frozenset[int]]:
    """Gives the special tokens that a dialect needs to see, by its name."""
    texts = {index: vocabulary.token_bytes[index].decode(errors="replace") for index in vocabulary.special_ids}

    @lru_cache(64)
    def find(name: str) -> frozenset[int]:
        dialect = get_dialect(name)
        return frozenset(index for index, text in texts.items() if dialect.keeps_token(text))

    return find


class ParseSession:
    def __init__(
        self,
        vocabulary: Vocabulary | None,
        markers: Callable[[str], frozenset[int]] | None,
        toolboxes: Toolboxes | None = None,
        wake: Callable[[], object] = lambda: None,
    ) -> None:
        """With no vocabulary, it reads only text. `wake` is called, on any thread, when `resume` has work."""
        self._toolboxes = toolboxes or Toolboxes()
        self._wake = wake
        self._takes_tokens = vocabulary is not None
        self._vocabulary = vocabulary or Vocabulary([], frozenset())
        self._markers = markers
        self._streams: dict[int, OutputStream] = {}
        self._spans: dict[int, tracing.Span] = {}
        self._turns: dict[int, None] = {}  # the streams with work, next first
        self._tools: dict[int, Future[Toolbox]] = {}  # holding one keeps it shared
        self._waiting: dict[int, ParseSettings] = {}  # the streams whose tools are being read
        self._checking: dict[int, tuple[Future[Failure | None], ParseDelta]] = {}  # each with the delta that waits
        self._ready = ParseResponse()  # refusals, and deltas that have been checked
        self.backlog_chars = 0

    @property
    def has_work(self) -> bool:
        return bool(self._turns or self._ready.deltas)

    def is_backlogged(self, max_backlog_chars: int) -> bool:
        """Whether so much waits to be parsed or sent that no more should be accepted."""
        return self.backlog_chars > max_backlog_chars or len(self._ready.deltas) > limits.PARSER_STREAMS.maximum

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting or self._checking)

    def resume(self) -> None:
        """Begin the streams whose tools have been read, and go on with those whose output has been checked."""
        for stream_id in [it for it in self._waiting if self._tools[it].done()]:
            self._begin(stream_id, self._waiting.pop(stream_id))
        for stream_id in [it for it, (verdict, _) in self._checking.items() if verdict.done()]:
            verdict, delta = self._checking.pop(stream_id)
            if problem := verdict.result():
                delta = ParseDelta(stream_id=stream_id, finished=True, failure=problem)
            self._ready.deltas.append(delta)
            self._after_turn(delta)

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
            elif self._remove(stream_id):
                problem = "need a tokenizer: start the parser with a model, or send text"
                self._refuse(stream_id, invalid("token_ids", problem))
        for piece in request.texts:
            self._add(piece.stream_id, piece.text)
        for stream_id in request.finish:
            if stream := self._streams.get(stream_id):
                stream.has_all_input = True
                self._schedule(stream_id)
        for stream_id in request.cancel:
            self._remove(stream_id)

    def next_response(self) -> ParseResponse:
        """The next delta of each stream with work, or of as many as a bounded amount of work allows."""
        response, self._ready = self._ready, ParseResponse()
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
            if stream.collector and not delta.HasField("failure") and (values := stream.collector.take()):
                self._check(values, response.deltas.pop())
            else:
                self._after_turn(delta)
            if self.backlog_chars <= enough:
                break
        return response

    def close(self) -> None:
        for stream_id in list(self._streams):
            self._remove(stream_id)

    def _after_turn(self, delta: ParseDelta) -> None:
        if delta.finished:
            self._remove(delta.stream_id)
        elif self._streams[delta.stream_id].has_work:
            self._turns[delta.stream_id] = None

    def _check(self, values: list[Finished], delta: ParseDelta) -> None:
        """Hold `delta` back, so that no client acts on a value that has yet to pass."""
        verdict = shared_checker().check(values)
        self._checking[delta.stream_id] = verdict, delta
        verdict.add_done_callback(lambda done: done.cancelled() or self._wake())

    def _fail(self, delta: ParseDelta) -> None:
        span = self._spans.get(delta.stream_id)
        with request_context.bound(RequestContext.checked("", span.traceparent if span else "")):
            logger.exception("parsing a stream failed")
        if span:
            span.fail("INTERNAL")
        reason = failure(grpc.StatusCode.INTERNAL, "internal error; the parser's log has the details")
        delta.CopyFrom(ParseDelta(stream_id=delta.stream_id, finished=True, failure=reason))

    def _open(self, settings: ParseStream) -> None:
        """Open a stream and its forks, which share the work of reading the settings."""
        streams = [ParseFork(id=settings.id, num_replayed_tokens=settings.num_replayed_tokens), *settings.forks]
        if reused := [it for it, count in Counter(it.id for it in streams).items() if count > 1 or it in self._streams]:
            raise invalid("open.id", f"{reused[0]} is already open")
        try:
            markers = self._check_settings(settings, len(streams))
        except RequestError as error:
            for stream in streams:
                self._refuse(stream.id, error)
            return
        parsing, checks = settings.parsing, {check.tool: check for check in settings.checks}
        tools = self._toolboxes.read(parsing) if settings.HasField("parsing") else None
        if checks:
            shared_checker()  # its process starts while the output is generated
        for stream in streams:
            text = TokenStream(self._vocabulary, settings.stop, settings.min_tokens, settings.hidden_token_ids, markers)
            collector = Collector(checks, settings.hidden_token_ids) if checks else None
            self._streams[stream.id] = OutputStream(text, stream.num_replayed_tokens, collector)
            if tracing.is_sampled(settings.traceparent):
                attributes: tracing.Attributes = {
                    "farspan.dialect": parsing.dialect,
                    "farspan.replayed_tokens": stream.num_replayed_tokens,
                }
                self._spans[stream.id] = tracing.start("parse", settings.traceparent, attributes)
            if tools:
                self._tools[stream.id] = tools
                if tools.done():
                    self._begin(stream.id, parsing)
                else:
                    self._waiting[stream.id] = parsing
        if tools and settings.id in self._waiting:
            tools.add_done_callback(lambda _: self._wake())

    def _check_settings(self, settings: ParseStream, num_streams: int) -> frozenset[int]:
        """Returns the special tokens that the dialect needs to see."""
        if len(self._streams) + num_streams > limits.PARSER_STREAMS.maximum:
            raise too_large("open", limits.PARSER_STREAMS)
        try:
            check_stops(settings.stop)
        except ValueError as error:
            raise refusal("stop", error) from None
        if not settings.HasField("parsing"):
            return frozenset()
        try:
            name = get_dialect(settings.parsing.dialect).name
        except ValueError as error:
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
        return self._markers(name) if self._markers else frozenset()

    def _begin(self, stream_id: int, parsing: ParseSettings) -> None:
        stream, tools = self._streams[stream_id], self._tools[stream_id]
        if isinstance(error := tools.exception(), RequestError):
            self._remove(stream_id)
            self._refuse(stream_id, error)
            return
        stream.parse_with(parsing, tools.result())
        if stream.has_work:
            self._schedule(stream_id)

    def _add(self, stream_id: int, piece: str | list[int]) -> None:
        if (stream := self._streams.get(stream_id)) and not stream.has_all_input:
            self.backlog_chars -= stream.backlog_chars
            stream.add(piece)
            self.backlog_chars += stream.backlog_chars
            self._schedule(stream_id)

    def _schedule(self, stream_id: int) -> None:
        if stream_id not in self._waiting and stream_id not in self._checking:
            self._turns[stream_id] = None

    def _remove(self, stream_id: int) -> bool:
        if (stream := self._streams.pop(stream_id, None)) is None:
            return False
        self._turns.pop(stream_id, None)
        self._tools.pop(stream_id, None)
        self._waiting.pop(stream_id, None)
        if checking := self._checking.pop(stream_id, None):
            checking[0].cancel()
        if span := self._spans.pop(stream_id, None):
            span.set({"farspan.parsed_tokens": stream.num_tokens})
            span.end()
        self.backlog_chars -= stream.backlog_chars
        return True

    def _refuse(self, stream_id: int, error: RequestError) -> None:
        self._ready.deltas.add(stream_id=stream_id, finished=True, failure=failure(error.status, error.message))
