"""The Parser gRPC service."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import grpc

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.parser_service.server.session import ParseSession, marker_ids
from farspan.parser_service.server.toolboxes import Toolboxes
from farspan.protos.v1 import parser_pb2_grpc
from farspan.protos.v1.parser_pb2 import GetParserInfoRequest, ParseRequest, ParseResponse, ParserInfo
from farspan.rpc import server
from farspan.rpc.contract import CONTRACT_VERSION
from farspan.rpc.errors import report_errors

SERVICE_NAME = "farspan.v1.Parser"
MAX_BACKLOG_CHARS = 64 << 20  # of one call; past it, nothing more is read until some has been parsed


class ParserServicer(parser_pb2_grpc.ParserServicer):
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._markers = marker_ids(vocabulary) if vocabulary else None
        self._toolboxes = Toolboxes()

    async def GetInfo(self, request: GetParserInfoRequest, context: object) -> ParserInfo:
        vocabulary_id = self._vocabulary.id if self._vocabulary else ""
        return ParserInfo(vocabulary_id=vocabulary_id, contract_version=CONTRACT_VERSION)

    async def Parse(  # type: ignore[override]  # the stubs know only handlers that yield
        self,
        request_iterator: AsyncIterator[ParseRequest],
        context: "grpc.aio.ServicerContext[ParseRequest, ParseResponse]",
    ) -> None:
        has_input, has_room = asyncio.Event(), asyncio.Event()

        def resume() -> None:
            session.resume()
            has_input.set()

        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, resume)
        session = ParseSession(self._vocabulary, self._markers, self._toolboxes, wake)

        async def read() -> None:
            try:
                async for request in request_iterator:
                    session.accept(request)
                    has_input.set()
                    while session.is_backlogged(MAX_BACKLOG_CHARS):
                        has_room.clear()
                        await has_room.wait()
            finally:
                has_input.set()

        reader = asyncio.create_task(read())
        async with report_errors(context):
            try:
                while session.has_work or session.is_waiting or not reader.done():
                    if session.has_work:
                        await context.write(session.next_response())  # other calls, and the reader, run meanwhile
                        has_room.set()
                    else:
                        has_input.clear()
                        await has_input.wait()
                reader.result()
            finally:
                reader.cancel()
                session.close()


def run_parser(model: str | None, listen_address: str, revision: str | None = None) -> None:
    """Serve until the process is told to stop. With the tokenizer of `model`, streams can be token ids."""
    folder = resolve_checkpoint(model, weights=False, revision=revision) if model else None
    servicer = ParserServicer(Vocabulary.load(folder) if folder else None)
    register = partial(parser_pb2_grpc.add_ParserServicer_to_server, servicer)
    server.run(server.serve(listen_address, SERVICE_NAME, register))
