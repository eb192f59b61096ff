"""The Parser gRPC service."""

from collections.abc import AsyncIterator
from functools import partial

import grpc

from farspan.parser_service.stop_strings import stop_problem
from farspan.parser_service.token_stream import TokenStream
from farspan.protos.v1 import parser_pb2_grpc
from farspan.protos.v1.parser_pb2 import ParseRequest, ParseResponse, ParseStream
from farspan.rpc import serving
from farspan.rpc.checkpoint import resolve_checkpoint
from farspan.rpc.errors import failure, invalid, report_errors
from farspan.rpc.vocabulary import Vocabulary

SERVICE_NAME = "farspan.v1.Parser"
MAX_STREAMS_PER_CALL = 65_536


class ParseSession:
    """The streams of one call."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._streams: dict[int, TokenStream] = {}

    def handle(self, request: ParseRequest) -> ParseResponse:
        response = ParseResponse()
        for settings in request.open:
            self._open(settings, response)
        self._feed(request, response)
        for stream_id in request.finish:
            if stream := self._streams.pop(stream_id, None):
                response.deltas.add(stream_id=stream_id, content=stream.finish(), finished=True)
        for stream_id in request.cancel:
            self._streams.pop(stream_id, None)
        return response

    def _open(self, settings: ParseStream, response: ParseResponse) -> None:
        if settings.id in self._streams:
            raise invalid("open.id", f"{settings.id} is already open")
        if problem := stop_problem(settings.stop):
            refusal = failure(grpc.StatusCode.INVALID_ARGUMENT, f"stop {problem}")
        elif len(self._streams) >= MAX_STREAMS_PER_CALL:
            refusal = failure(grpc.StatusCode.RESOURCE_EXHAUSTED, f"a call can carry {MAX_STREAMS_PER_CALL} streams")
        else:
            stream = TokenStream(self._vocabulary, settings.stop, settings.min_tokens, settings.hidden_token_ids)
            self._streams[settings.id] = stream
            return
        response.deltas.add(stream_id=settings.id, finished=True, failure=refusal)

    def _feed(self, request: ParseRequest, response: ParseResponse) -> None:
        token_ids, counts = request.token_ids[:], request.token_counts[:]
        if len(counts) != len(request.stream_ids) or sum(counts) != len(token_ids):
            raise invalid("token_counts", "must have an entry for each of stream_ids, and add up to all of token_ids")
        end = 0
        for stream_id, count in zip(request.stream_ids, counts, strict=True):
            end += count
            if (stream := self._streams.get(stream_id)) is None:
                continue
            before = stream.num_tokens
            content = stream.feed(token_ids[end - count : end])
            delta = response.deltas.add(stream_id=stream_id, num_tokens=stream.num_tokens - before, content=content)
            if stream.matched_stop is not None:
                delta.finished, delta.matched_stop = True, stream.matched_stop
                del self._streams[stream_id]


class ParserServicer(parser_pb2_grpc.ParserServicer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    async def Parse(  # type: ignore[override]  # the stubs know only handlers that yield
        self,
        request_iterator: AsyncIterator[ParseRequest],
        context: "grpc.aio.ServicerContext[ParseRequest, ParseResponse]",
    ) -> None:
        session = ParseSession(self._vocabulary)
        async with report_errors(context):
            async for request in request_iterator:
                await context.write(session.handle(request))


def run_parser(model: str, listen_address: str) -> None:
    """Serve with the tokenizer of `model` until the process is told to stop."""
    servicer = ParserServicer(Vocabulary.load(resolve_checkpoint(model, weights=False)))
    register = partial(parser_pb2_grpc.add_ParserServicer_to_server, servicer)
    serving.run(serving.serve(listen_address, SERVICE_NAME, register))
